"""Cuts a stream of JSON into its objects: one a line, pretty-printed, or inside an array."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from coda_sglang.lab.traces.trace import (
    MAX_OBJECT_BYTES,
    MAX_OBJECT_PARTS,
    MAX_OBJECT_VALUES,
    MAX_TOKENS,
    TraceError,
)

T = TypeVar("T")
TokenCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]

# Files joined end to end each bring a byte order mark.
_BETWEEN = re.compile(rb"(?:[\s,\[\]]++|\xef\xbb\xbf)*+")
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
        except msgspec.DecodeError as error:
            raise self.error(str(error)) from None

    def decode_part(self, part: msgspec.Raw, decoder: msgspec.json.Decoder[T], place: str) -> T:
        """Parses what `decode` left raw. `place` is its path from the object's top."""
        try:
            return decoder.decode(part)
        except msgspec.DecodeError as error:
            raise self.error(f"{place}: {error}", part) from None

    def error(self, cause: str, part: msgspec.Raw | None = None) -> TraceError:
        offset = 0 if part is None else self.text.find(bytes(part))
        return TraceError(self.path, self.line + self.text.count(b"\n", 0, offset), cause)


def split_objects(path: Path, text: bytes) -> Iterator[JsonObject]:
    line, counted, end, open_arrays = 1, 0, 0, 0
    while between := _BETWEEN.match(text, end):
        open_arrays += between[0].count(b"[") - between[0].count(b"]")
        if (start := between.end()) == len(text):
            break
        line, counted = line + text.count(b"\n", counted, start), start
        if text[start] != ord("{"):
            found = text[start : start + 20].decode(errors="replace").strip()
            raise TraceError(path, line, f"expected a JSON object, not {found!r}")
        end = _end_of_object(path, line, text, start)
        yield _checked(JsonObject(path, line, text[start:end]))
    if open_arrays:
        raise TraceError(path, 1, "an array is not closed; is the file cut short?")


def _end_of_object(path: Path, line: int, text: bytes, start: int) -> int:
    """msgspec reads one value, and says at which byte it found more."""
    try:
        return start + len(_SYNTAX.decode(memoryview(text)[start:]))
    except msgspec.DecodeError as error:
        offset, problem = _BYTE_OFFSET.search(str(error)), _BYTE_OFFSET.sub("", str(error))
        end = start + int(offset[1]) if offset else len(text.rstrip())
        if problem.endswith("trailing characters"):
            return end - 1
        cause = f"{problem}, in the object from line {line}; is it cut short?"
        raise TraceError(path, line + text.count(b"\n", start, end), cause) from None


def _checked(found: JsonObject) -> JsonObject:
    if len(found.text) > MAX_OBJECT_BYTES:
        raise found.error(f"this object is over the limit of {MAX_OBJECT_BYTES / 2**20:g} MiB")
    if found.text.count(b",") > MAX_OBJECT_VALUES or found.text.count(b"{") > MAX_OBJECT_PARTS:
        raise found.error(
            f"this object is over the limit of {MAX_OBJECT_VALUES:,} values, or of "
            f"{MAX_OBJECT_PARTS:,} objects within it"
        )
    return found
