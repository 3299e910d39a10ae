"""Finds out at start-up whether the chat template rewrites a conversation's history."""

from __future__ import annotations

import contextlib
import json
import logging
from array import array
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

from jinja2 import Environment
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest

from coda_sglang.engine import patches
from coda_sglang.engine.contract import Chat
from coda_sglang.policy.sessions.session import common_length

logger = logging.getLogger(__name__)

Messages = list[dict[str, Any]]
Switch = dict[str, bool]
Render = Callable[[Messages, Switch], "array[int]"]

_TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]


def _tool_loop(number: int, reasoning: str, result: str = "Buy milk.") -> Messages:
    # Some templates insist on an id of nine letters and digits.
    call_id, function = f"call0000{number}", {"name": "read", "arguments": "{}"}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return [
        {"role": "assistant", "content": "", "reasoning_content": reasoning, "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


_ASKED = [
    {"role": "system", "content": "You are a coding agent."},
    {"role": "user", "content": "What do my notes say?"},
]
_REASONING = "I should read the notes first."
_EARLIER = [*_ASKED, *_tool_loop(1, _REASONING)]
# The conversation can continue in two ways: with another tool call, or with a user message.
_LATER = (
    [*_EARLIER, *_tool_loop(2, "There may be more.")],
    [
        *_EARLIER,
        {"role": "assistant", "content": "To buy milk.", "reasoning_content": "That is all."},
        {"role": "user", "content": "Thank you. What else?"},
    ],
)


def keeps_history(render: Render, switch: Switch) -> bool:
    """Whether later prompts repeat an earlier one, up to the end of its last message."""
    earlier = render(_EARLIER, switch)
    longer = render([*_ASKED, *_tool_loop(1, _REASONING, "Buy milk. And bread.")], switch)
    # The last token may merge with the text that follows it.
    history = common_length(earlier, longer) - 1
    return all(common_length(earlier, render(later, switch)) >= history for later in _LATER)


def find_switch(render: Render, names: Iterable[str]) -> Switch | None:
    """Finds a template argument that keeps the history, other than by hiding all reasoning."""
    without_reasoning = [*_ASKED, *_tool_loop(1, "")]
    for name, value in product(names, (True, False)):
        # Most names are not switches, and the template fails when they are given a value.
        with contextlib.suppress(Exception):
            switch = {name: value}
            if keeps_history(render, switch) and (
                render(_EARLIER, switch) != render(without_reasoning, switch)
            ):
                return switch
    return None


def names_in(template: object) -> list[str]:
    """A tokenizer has one template, several by name, or none if Python code renders its prompts."""
    sources = template.values() if isinstance(template, dict) else [template or ""]
    tokens = (token for source in sources for token in Environment().lex(str(source)))
    return sorted({text for _, kind, text in tokens if kind == "name"})


def examine(render: Render, template: object) -> dict[str, object]:
    if keeps_history(render, {}):
        return {"rewrites_history": False, "switch": None}
    switch = find_switch(render, names_in(template))
    logger.warning(
        "This model's chat template rewrites a conversation's history, so the cache loses an "
        "agent's last tool loop whenever that happens. %s",
        "No switch of the template stops it."
        if switch is None
        else f"--default-chat-template-kwargs '{json.dumps(switch)}' stops it, but changes what "
        "the model sees: its earlier reasoning stays in the prompt.",
    )
    return {"rewrites_history": True, "switch": switch}


def _check(_result: None, chat: Chat, *_: object, **__: object) -> None:
    manager = chat.tokenizer_manager
    # Several routes each create an `OpenAIServingChat`, and one check is enough.
    if hasattr(manager, "coda_template"):
        return

    def render(messages: Messages, switch: Switch) -> array[int]:
        request = ChatCompletionRequest(
            model="any", messages=messages, tools=_TOOLS, chat_template_kwargs=switch
        )
        return array("q", chat._process_messages(request, False).prompt_ids)

    manager.coda_template = None
    try:
        manager.coda_template = examine(render, manager.tokenizer.chat_template)
    except Exception as error:
        logger.info("Coda could not try the chat template on a tool conversation: %s", error)


def install() -> None:
    patches.install({patches.TEMPLATE: _check})
