"""Finds a request's prefixes in its body, with no tokenizer.

Tokenizing a long prompt a second time would take far longer than routing it. So four bytes of
text stand for a token, and the replica reports the session under the same hashes.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from coda_sglang.policy.prefixes import prefix_hashes

# In the order in which chat templates put them.
_TEXT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt", "text")
# Clients move, add or drop these between turns, and the model never sees them.
_UNSEEN_KEYS = frozenset({"cache_control", "type", "id", "status", "signature"})


class Prompt(NamedTuple):
    length: int
    hashes: list[int]
    # The scheduler can hash tokens for itself.
    is_text: bool


def prompt_of(body: bytes) -> Prompt:
    """A body that cannot be read has an empty prompt, and gets SGLang's own error."""
    try:
        request = msgspec.json.decode(body, type=dict[str, Any])
        tokens = _tokens(request)
        sequence = _text(request) if tokens is None else tokens
    except (msgspec.DecodeError, UnicodeError, TypeError, OverflowError, RecursionError):
        return Prompt(0, [], is_text=False)
    # SGLang reads an empty salt or key as none.
    namespace = request.get("extra_key") or None, request.get("cache_salt") or None
    return Prompt(len(sequence), prefix_hashes(sequence, namespace), is_text=tokens is None)


def _tokens(request: dict[str, Any]) -> array[int] | None:
    """A batch goes where its first prompt would."""
    for value in (request.get("input_ids"), request.get("prompt")):
        if value and isinstance(value, list) and not isinstance(value[0], str):
            return array("q", value[0] if isinstance(value[0], list) else value)
    return None


def _text(request: dict[str, Any]) -> array[int]:
    parts = [request.get(field) for field in _TEXT_FIELDS]
    # In /v1/responses, `text` is the reply's format.
    if isinstance(parts[-1], dict):
        parts.pop()
    data = "\0".join(_strings(parts)).encode()
    words = np.frombuffer(data, "<u4", len(data) // 4)
    return array("q", words.astype(np.int64).tobytes())


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _UNSEEN_KEYS:
                yield from _strings(item)
