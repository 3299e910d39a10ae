"""Finds a request's prefixes in its body, with no tokenizer.

Tokenizing a long prompt a second time would take far longer than routing it. So four bytes of
text stand for a token, and the replica reports the session under the same hashes.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from zlib import crc32

import msgspec
import numpy as np
from numpy.typing import NDArray

from coda_sglang.policy.routing.prefixes import prefix_hashes

# The fields that hold prompt text, in the order in which chat templates put them.
_TEXT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt", "text")
# Clients move, add or drop these keys between requests, and the model never sees them.
_IGNORED_KEYS = frozenset({"cache_control", "type", "id", "status", "signature"})
_MEDIA_FIELDS = ("image_data", "video_data", "audio_data")
# An image's tokens have little to do with its file's size. This is about a screenshot's.
_IMAGE_TOKENS = 1024
_LIST_OF_NUMBERS = re.compile(rb"\[[\[\s]*(?=\d)")
_DATA_URL = re.compile(r"data:\w+/[\w.+-]+;base64,")

_Fields = dict[str, msgspec.Raw]
_Sequence = NDArray[np.uint64]


class Prompt(NamedTuple):
    length: int
    hashes: list[int]
    # Whether the scheduler gets exactly these tokens and this namespace, and so can hash them.
    is_exact: bool


def prompt_of(body: bytes) -> Prompt:
    """A body that cannot be read has an empty prompt, and gets SGLang's own error."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        tokens = _tokens(fields)
        sequence = _text(fields) if tokens is None else tokens
        # SGLang reads an empty salt or key as none.
        namespace = _value(fields, "extra_key") or None, _value(fields, "cache_salt") or None
        adapter = _adapter(fields)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return Prompt(0, [], is_exact=False)
    hashes = prefix_hashes(sequence, (*namespace, adapter) if adapter else namespace)
    has_media = any(_value(fields, name) for name in _MEDIA_FIELDS)
    return Prompt(len(sequence), hashes, tokens is not None and not (adapter or has_media))


def _adapter(fields: _Fields) -> Any:
    """A LoRA adapter is named in a field of its own, or after the model and a colon."""
    return str(_value(fields, "model")).partition(":")[2] or _value(fields, "lora_path")


def _value(fields: _Fields, name: str) -> Any:
    return msgspec.json.decode(fields[name]) if name in fields else None


def _tokens(fields: _Fields) -> _Sequence | None:
    """Returns the token ids of the first prompt. NumPy parses them with no object per token."""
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
        yield _as_image(value) if _DATA_URL.match(value) else value
    elif isinstance(value, dict) and value.get("type") == "base64":
        yield _as_image(str(value.get("data")))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _IGNORED_KEYS:
                yield from _strings(item)


def _as_image(data: str) -> str:
    return f"{crc32(data.encode()):08x}" * (_IMAGE_TOKENS // 2)
