"""`--coda-keep-prefixes`: two changes to prompts, which keep their tops the same from turn to turn.

Every chat route ends in one method of SGLang's, with messages in OpenAI's form.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from sglang.srt.entrypoints.openai import protocol

from coda_sglang.engine import patches
from coda_sglang.engine.contract import Chat

if TYPE_CHECKING:
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionMessageParam as Message

_INSTRUCTING_ROLES = "system", "developer"
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


def without_billing_line(messages: list[Message]) -> list[Message]:
    """Claude Code puts it first, and it differs between sessions, or even between turns."""
    if not (messages and _is_instruction(messages[0]) and _BILLING_LINE.match(_text(messages[0]))):
        return messages
    return [_with(messages[0], _BILLING_LINE.sub("", _text(messages[0]))), *messages[1:]]


def with_late_instructions_in_place(messages: list[Message]) -> list[Message]:
    """For a template that allows one system message. A later one joins the message before it."""
    leading = list(takewhile(_is_instruction, messages))
    placed = leading
    if len(leading) > 1:
        placed = [_with(leading[0], "\n\n".join(map(_text, leading)), role="system")]
    for message in messages[len(leading) :]:
        # SGLang marks it like this on /v1/messages.
        note = f"<system>{_text(message)}</system>" if _is_instruction(message) else None
        if note is None:
            placed.append(message)
        elif placed[-1].role not in ("user", "tool"):
            placed.append(protocol.ChatCompletionMessageUserParam(role="user", content=note))
        elif isinstance(content := placed[-1].content, list):
            part = protocol.ChatCompletionMessageContentTextPart(type="text", text=note)
            placed[-1] = _with(placed[-1], [*content, part])
        else:
            placed[-1] = _with(placed[-1], "\n\n".join(filter(None, (content, note))))
    return placed


def _is_instruction(message: Message) -> bool:
    """One that brings tools is SGLang's to place."""
    return message.role in _INSTRUCTING_ROLES and not message.tools


def _text(message: Message) -> str:
    if isinstance(message.content, list):
        return "\n\n".join(part.text for part in message.content if part.type == "text")
    return message.content or ""


def _with(message: Message, content: object, **more: str) -> Message:
    return message.model_copy(update={"content": content, **more})


def _keep_prefix(chat: Chat, request: Any, *_: object, **__: object) -> None:
    request.messages = without_billing_line(request.messages)
    if not chat.supports_inline_system:
        request.messages = with_late_instructions_in_place(request.messages)


def _leave_in_order(
    construct: Callable[..., object], chat: Chat, *args: object, **more: object
) -> object:
    """SGLang moves nothing for a template that takes a system message anywhere."""
    supports, chat.supports_inline_system = chat.supports_inline_system, True
    try:
        return construct(chat, *args, **more)
    finally:
        chat.supports_inline_system = supports


def install() -> None:
    patches.install({patches.MESSAGES: _keep_prefix, patches.HOISTING: _leave_in_order})
