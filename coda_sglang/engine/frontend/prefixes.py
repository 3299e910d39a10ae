"""`--coda-keep-prefixes`: edits prompts so that a session's requests keep a common prefix.

Every chat route ends in one method of SGLang's, with messages in OpenAI's form.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import reduce
from itertools import takewhile
from typing import Any

from sglang.srt.entrypoints.openai import protocol
from sglang.srt.entrypoints.openai.protocol import ChatCompletionMessageParam as Message

from coda_sglang.engine import patches
from coda_sglang.engine.contract import Chat

_INSTRUCTING_ROLES = "system", "developer"
# A late instruction can be merged into a message with one of these roles.
_MERGEABLE_ROLES = "user", "tool"
# The fields look like `cc_version=2.1.0;`. A gateway may join the system prompt to the same line.
_BILLING_FIELDS = re.compile(r"\Ax-anthropic-billing-header:(?: *cc\w*=[^;\s]*(?:;|$))+\n?", re.M)
Content = str | list[Any]


def without_billing_line(messages: list[Message]) -> list[Message]:
    """Claude Code's first line differs between sessions, or even between requests."""
    if not (messages and _is_instruction(messages[0])):
        return messages
    first, *others = _parts(content := messages[0].content or "")
    if first.type != "text" or not _BILLING_FIELDS.match(first.text):
        return messages
    text = _BILLING_FIELDS.sub("", first.text)
    kept = [*_parts(text)[: bool(text)], *others] if isinstance(content, list) and others else text
    return [_with(messages[0], kept), *messages[1:]]


def with_late_instructions_in_place(messages: list[Message]) -> list[Message]:
    """Merges later system messages into their neighbours, for a template that allows only one.

    Only between two replies does one become a user message: some templates refuse two in a row.
    """
    leading = list(takewhile(_is_instruction, messages))
    # `is_synthetic` means that the last placed message is a user message made of instructions.
    placed, is_synthetic = leading, False
    if len(leading) > 1:
        placed = [_with(leading[0], reduce(_joined, map(_instruction, leading)), role="system")]
    for message in messages[len(leading) :]:
        if not _is_instruction(message):
            if is_synthetic and message.role in _MERGEABLE_ROLES:
                placed[-1] = _with(message, _joined(placed[-1].content, message.content or ""))
            else:
                placed.append(message)
            is_synthetic = False
        elif placed[-1].role in _MERGEABLE_ROLES:
            placed[-1] = _with(placed[-1], _joined(placed[-1].content or "", _marked(message)))
        else:
            note, is_synthetic = _marked(message), True
            placed.append(protocol.ChatCompletionMessageUserParam(role="user", content=note))
    return placed


def _is_instruction(message: Message) -> bool:
    """A message that carries tools is left for SGLang to place."""
    return message.role in _INSTRUCTING_ROLES and not message.tools


def _instruction(message: Message) -> Content:
    """Returns the content as one string, unless some part is not text."""
    parts = _parts(message.content or "")
    is_text = all(part.type == "text" for part in parts)
    return "\n\n".join(part.text for part in parts) if is_text else parts


def _marked(message: Message) -> Content:
    """SGLang marks a late instruction like this on /v1/messages."""
    if isinstance(content := _instruction(message), str):
        return f"<system>{content}</system>"
    return [*_parts("<system>"), *content, *_parts("</system>")]


def _joined(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return "\n\n".join(filter(None, (first, second)))
    return [*_parts(first), *_parts(second)]


def _parts(content: Content) -> list[Any]:
    if isinstance(content, list):
        return content
    return [protocol.ChatCompletionMessageContentTextPart(type="text", text=content)]


def _with(message: Message, content: object, **more: str) -> Message:
    return message.model_copy(update={"content": content, **more})


def _keep_prefix(chat: Chat, request: Any, *_: object, **__: object) -> None:
    request.messages = without_billing_line(request.messages)
    if not chat.supports_inline_system:
        request.messages = with_late_instructions_in_place(request.messages)


def _leave_in_order(
    construct: Callable[..., object], chat: Chat, *args: object, **more: object
) -> object:
    """Claims inline system messages, so that SGLang does not move instructions to the top."""
    supports, chat.supports_inline_system = chat.supports_inline_system, True
    try:
        return construct(chat, *args, **more)
    finally:
        chat.supports_inline_system = supports


def _keep_tools(
    render: Callable[..., object], chat: Chat, request: Any, tools: object, *more: object
) -> object:
    """SGLang drops the tools from the prompt under `tool_choice="none"`, as in a compaction."""
    if request.tool_choice == "none" and request.tools:
        tools = [tool.model_dump() for tool in request.tools]
    return render(chat, request, tools, *more)


def install() -> None:
    patches.install(
        {
            patches.MESSAGES: _keep_prefix,
            patches.HOISTING: _leave_in_order,
            patches.TOOLS: _keep_tools,
        }
    )
