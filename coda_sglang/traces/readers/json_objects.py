"""Cuts a stream of JSON into its objects: one a line, pretty-printed, or inside an array."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from coda_sglang.traces.readers.text import joined_lines
from coda_sglang.traces.trace import (
    MAX_OBJECT_BYTES,
    MAX_OBJECT_PARTS,
    MAX_OBJECT_VALUES,
    MAX_TOKENS,
    TraceError,
)

T = TypeVar("T")
TokenCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]

_BETWEEN = re.compile(r"[\s,\[\]]*")
# It only finds where an object ends, so it keeps none of its numbers.
_SCANNER = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len)
_BYTE_OFFSET = re.compile(r" \(byte (\d+)\)")
_SYNTAX = msgspec.json.Decoder(msgspec.Raw)


@dataclass(slots=True)
class JsonObject:
    """One object's text, not yet parsed, and the line that it starts on."""

    path: Path
    line: int
    text: bytes

    def decode(self, decoder: msgspec.json.Decoder[T]) -> T:
        try:
            return decoder.decode(self.text)
        except msgspec.ValidationError as error:
            raise self.error(str(error)) from None
        except msgspec.DecodeError as error:
            offset = _BYTE_OFFSET.search(str(error))
            line = self.line + (self.text.count(b"\n", 0, int(offset[1])) if offset else 0)
            raise TraceError(self.path, line, _BYTE_OFFSET.sub("", str(error))) from None

    def decode_part(self, part: msgspec.Raw, decoder: msgspec.json.Decoder[T], place: str) -> T:
        """Parses what `decode` left raw. `place` is its path from the object's top."""
        try:
            return decoder.decode(part)
        except msgspec.DecodeError as error:
            raise self.error(f"{place}: {error}", part) from None

    def error(self, cause: str, part: msgspec.Raw | None = None) -> TraceError:
        offset = 0 if part is None else self.text.find(bytes(part))
        return TraceError(self.path, self.line + self.text.count(b"\n", 0, offset), cause)


def split_objects(path: Path, pieces: Iterator[str]) -> Iterator[JsonObject]:
    """`pieces` are lines, or parts of long ones. JSONL is streamed; the rest is read whole."""
    for line, text in enumerate(joined_lines(pieces), start=1):
        if _is_one_object(text):
            yield _checked(JsonObject(path, line, text.encode()))
        elif text.strip():
            text += "".join(pieces)
            if _is_one_object(text):
                yield _checked(JsonObject(path, line, text.encode()))
            else:
                yield from _split_document(path, line, text)


def _is_one_object(text: str) -> bool:
    try:
        return text.lstrip().startswith("{") and bool(_SYNTAX.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return False


def _split_document(path: Path, first_line: int, text: str) -> Iterator[JsonObject]:
    line, counted, end, open_arrays = first_line, 0, 0, 0
    while between := _BETWEEN.match(text, end):
        open_arrays += between[0].count("[") - between[0].count("]")
        if (start := between.end()) == len(text):
            break
        line, counted = line + text.count("\n", counted, start), start
        if text[start] != "{":
            raise TraceError(
                path, line, f"expected a JSON object, not {text[start:][:20].strip()!r}"
            )
        try:
            _, end = _SCANNER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"malformed JSON ({error.msg}) in the object from line {line}; is it cut short?"
            raise TraceError(path, first_line + error.lineno - 1, cause) from None
        yield _checked(JsonObject(path, line, text[start:end].encode()))
    if open_arrays:
        raise TraceError(path, first_line, "an array is not closed; is the file cut short?")


def _checked(found: JsonObject) -> JsonObject:
    if len(found.text) > MAX_OBJECT_BYTES:
        raise found.error(f"this object is over the limit of {MAX_OBJECT_BYTES / 2**20:g} MiB")
    if found.text.count(b",") > MAX_OBJECT_VALUES or found.text.count(b"{") > MAX_OBJECT_PARTS:
        raise found.error(
            f"this object is over the limit of {MAX_OBJECT_VALUES:,} values, or of "
            f"{MAX_OBJECT_PARTS:,} objects within it"
        )
    return found
