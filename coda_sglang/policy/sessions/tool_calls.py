"""Names what a session waits on, from the calls in its last reply."""

from __future__ import annotations

import re
from collections.abc import Collection

PERSON = "human"
UNKNOWN = "unknown"
UNNAMED_TOOL = "tool"
MAX_NAME_CHARS = 128

# Under tool_choice="required", some models write calls as JSON with no tags.
_BARE_START = re.compile(r"\s*\[?\s*\{")
_BARE_CALL = re.compile(r'\{\s*"name"\s*:\s*"([\w.:-]{1,64})"\s*,\s*"(?:parameters|arguments)"')


def bare_calls(answer: str) -> list[str]:
    return _BARE_CALL.findall(answer) if _BARE_START.match(answer) else []


def waits_on(names: Collection[str], *, has_call: bool, silence_means_person: bool) -> str:
    """Returns the called tools' names joined by `+`, or else UNNAMED_TOOL, PERSON or UNKNOWN.

    `silence_means_person` is true if a call, had the model made one, would have been recognised.
    """
    if names:
        return "+".join(sorted(set(names)))[:MAX_NAME_CHARS]
    if has_call:
        return UNNAMED_TOOL
    return PERSON if silence_means_person else UNKNOWN
