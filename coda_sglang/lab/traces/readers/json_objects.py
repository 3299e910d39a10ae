"""Splits a stream of JSON into its objects: one on each line, pretty-printed, or in an array."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from coda_sglang.lab.traces.trace import (
    MAX_LINE_CHARS,
    MAX_OBJECT_BYTES,
    MAX_OBJECT_PARTS,
    MAX_OBJECT_VALUES,
    MAX_TOKENS,
    TraceError,
)

T = TypeVar("T")
TokenCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]

_TOO_LONG = f"this object is over the limit of {MAX_OBJECT_BYTES // 2**20} MiB"
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]+")
# This decoder only finds where an object ends, so its hooks discard the values.
_SCANNER = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len)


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
        """Parses a part that `decode` left raw. `place` is the part's path in the object."""
        try:
            return decoder.decode(part)
        except msgspec.DecodeError as error:
            raise self.error(f"{place}: {error}", part) from None

    def error(self, cause: str, part: msgspec.Raw | None = None) -> TraceError:
        offset = 0 if part is None else self.text.find(bytes(part))
        return TraceError(self.path, self.line + self.text.count(b"\n", 0, offset), cause)


def split_objects(path: Path, pieces: Iterator[str]) -> Iterator[JsonObject]:
    line, open_arrays = 1, 0
    for text in pieces:
        at = 0
        while at < len(text):
            if between := _BETWEEN_OBJECTS.match(text, at):
                open_arrays += between[0].count("[") - between[0].count("]")
                start, at = between.span()
            elif text[at] == "{":
                text, start, at = _scan_object(path, line, text, at, pieces)
                yield _checked(JsonObject(path, line, text[start:at].encode()))
            else:
                found = text[at : at + 20].strip()
                raise TraceError(path, line, f"expected a JSON object, not {found!r}")
            line += text.count("\n", start, at)
    if open_arrays:
        raise TraceError(path, 1, "an array is not closed; is the file cut short?")


def _scan_object(
    path: Path, line: int, text: str, start: int, pieces: Iterator[str]
) -> tuple[str, int, int]:
    """Extends `text` to hold the object at `start`. Returns it, and the object's start and end."""
    while True:
        try:
            return text, start, _SCANNER.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:
            problem, position = error.msg, error.pos - start
        text, size, start = text[start:], len(text) - start, 0
        # No JSON token spans lines, so more text can only mend an error on the last line.
        if text.find("\n", position) < 0:
            if size > MAX_OBJECT_BYTES:
                raise TraceError(path, line, _TOO_LONG)
            wanted = min(2 * size + MAX_LINE_CHARS, MAX_OBJECT_BYTES)
            while len(text) <= wanted and (piece := next(pieces, "")):
                text += piece
        if len(text) == size:
            cause = f"malformed JSON ({problem}) in the object from line {line}; is it cut short?"
            raise TraceError(path, line + text.count("\n", 0, min(position, size - 1)), cause)


def _checked(found: JsonObject) -> JsonObject:
    if len(found.text) > MAX_OBJECT_BYTES:
        raise found.error(_TOO_LONG)
    if found.text.count(b",") > MAX_OBJECT_VALUES or found.text.count(b"{") > MAX_OBJECT_PARTS:
        raise found.error(
            f"this object is over the limit of {MAX_OBJECT_VALUES:,} values, or of "
            f"{MAX_OBJECT_PARTS:,} objects within it"
        )
    return found
