"""Reads from a reply's text what its session now waits on.

SGLang's own parsers need the request's tool list, which the scheduler does not have. Only a
call's opening is read, so its arguments may be of any length, or cut off.
"""

from __future__ import annotations

import re

PERSON = "human"
UNKNOWN = "unknown"
UNNAMED_TOOL = "tool"
MAX_NAME_CHARS = 128

# SGLang's --tool-call-parser names whose formats are covered below.
RECOGNISED_PARSERS = frozenset(
    {"qwen", "qwen25", "qwen3_coder", "hermes", "llama3", "mistral", "gpt-oss", "kimi_k2"}
    | {"deepseekv3", "deepseekv31", "deepseekv32", "glm", "glm45", "glm47", "minimax-m2"}
)

_NAME = r"([\w.:-]{1,64})"
_JSON_NAME = rf'\{{\s*"name"\s*:\s*"{_NAME}"'
# DeepSeek's tags are written with a full-width bar and a low block.
_BAR, _LOW = "\uff5c", "\u2581"
_CALL = re.compile(
    "|".join(
        (
            rf"(?:<tool_call>|<\|python_tag\|>)\s*{_JSON_NAME}",
            rf"<function={_NAME}>",
            rf'invoke name="{_NAME}"',
            rf"<tool_call>{_NAME}\s*(?:<arg_key>|</tool_call>)",
            rf"\[TOOL_CALLS\]\s*{_NAME}\[ARGS\]",
            rf"<\|tool_call_begin\|>\s*(?:functions\.)?{_NAME}:\d",
            rf"\bto=functions\.{_NAME}",
            rf"call{_LOW}begin{_BAR}>(?:function<{_BAR}tool{_LOW}sep{_BAR}>)?{_NAME}[<\n]",
        )
    )
)
# Under tool_choice="required", some models write calls as JSON with no tags.
_BARE_START = re.compile(r"\s*(?:\[TOOL_CALLS\])?\s*\[?\s*\{")
_BARE_CALL = re.compile(rf'{_JSON_NAME}\s*,\s*"(?:parameters|arguments)"')
_OPENING = re.compile(
    r"<tool_call>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>|tool.calls?.(?:section.)?begin"
)


def waits_on(reply: str, *, silence_means_person: bool) -> str:
    """The called tools' names joined by `+`, or one of this module's three classes.

    `silence_means_person` is true if a call, had the model made one, would have been recognised.
    """
    # A call that the model only thought about was not made.
    answer = reply.rpartition("</think>")[2]
    names = {call[call.lastindex or 0] for call in _CALL.finditer(answer)}
    if not names and _BARE_START.match(answer):
        names = set(_BARE_CALL.findall(answer))
    if names:
        return "+".join(sorted(names))[:MAX_NAME_CHARS]
    if _OPENING.search(answer):
        return UNNAMED_TOOL
    return PERSON if silence_means_person else UNKNOWN
