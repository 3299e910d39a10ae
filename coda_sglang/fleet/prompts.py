"""Finds a request's prefixes in its body, with no tokenizer.

Tokenizing a long prompt a second time would take far longer than routing it. So four bytes of
text stand for a token, and the replica reports the session under the same hashes.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from coda_sglang.policy.prefixes import prefix_hashes

# In the order in which chat templates put them.
_TEXT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt", "text")
# Clients move, add or drop these between turns, and the model never sees them.
_UNSEEN_KEYS = frozenset({"cache_control", "type", "id", "status", "signature"})
_LIST_OF_NUMBERS = re.compile(rb"\[[\[\s]*(?=\d)")

_Fields = dict[str, msgspec.Raw]
_Sequence = NDArray[np.uint64]


class Prompt(NamedTuple):
    length: int
    hashes: list[int]
    # The scheduler can hash tokens for itself.
    is_text: bool


def prompt_of(body: bytes) -> Prompt:
    """A body that cannot be read has an empty prompt, and gets SGLang's own error."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        tokens = _tokens(fields)
        sequence = _text(fields) if tokens is None else tokens
        # SGLang reads an empty salt or key as none.
        namespace = _value(fields, "extra_key") or None, _value(fields, "cache_salt") or None
    except (msgspec.DecodeError, ValueError, RecursionError):
        return Prompt(0, [], is_text=False)
    return Prompt(len(sequence), prefix_hashes(sequence, namespace), is_text=tokens is None)


def _value(fields: _Fields, name: str) -> Any:
    return msgspec.json.decode(fields[name]) if name in fields else None


def _tokens(fields: _Fields) -> _Sequence | None:
    """A batch goes where its first prompt would. NumPy reads it with no object for each token."""
    for name in ("input_ids", "prompt"):
        value = bytes(fields.get(name, b""))
        if opening := _LIST_OF_NUMBERS.match(value):
            return np.fromstring(value[opening.end() : value.index(b"]")], np.uint64, sep=",")
    return None


def _text(fields: _Fields) -> _Sequence:
    parts = [_value(fields, name) for name in _TEXT_FIELDS]
    # In /v1/responses, `text` is the reply's format.
    if isinstance(parts[-1], dict):
        parts.pop()
    data = "\0".join(_strings(parts)).encode()
    return np.frombuffer(data, "<u4", len(data) // 4).astype(np.uint64)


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
