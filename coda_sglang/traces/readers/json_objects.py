"""Cuts a stream of JSON into its objects: one a line, pretty-printed, or inside an array.

JSON parsers want a whole document in memory and do not count lines, so this finds where each
object ends and leaves the parsing to msgspec.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from coda_sglang.traces.trace import MAX_JSON_DEPTH, MAX_OBJECT_BYTES, MAX_TOKENS, TraceError

T = TypeVar("T")
TokenCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]

_SEPARATORS = re.compile(r"[\s,]*+")
_UP_TO_BRACKET = re.compile(r'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+')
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


def split_objects(path: Path, pieces: Iterable[str]) -> Iterator[JsonObject]:
    """`pieces` are lines, or parts of long ones."""
    splitter = _Splitter(path)
    for piece in pieces:
        yield from splitter.feed(piece)
    splitter.finish()


def _is_one_object(piece: str) -> bool:
    """Recognises a row of JSONL several times faster than matching its brackets would."""
    if not (piece.startswith("{") and piece.endswith("}\n")):
        return False
    if piece.count("{") + piece.count("[") > MAX_JSON_DEPTH:
        return False
    try:
        _SYNTAX.decode(piece)
    except msgspec.DecodeError:
        return False
    return True


class _Splitter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._line = 1
        self._array_line: int | None = None
        self._object_line = 0
        self._object = bytearray()
        self._depth = 0
        self._open_string = ""
        """Put before the next piece, this resumes a string that the last one ended in."""

    def feed(self, piece: str) -> Iterator[JsonObject]:
        if not self._depth and _is_one_object(piece):
            yield JsonObject(self._path, self._line, piece.encode())
        else:
            yield from self._scan(piece)
        self._line += piece.endswith("\n")

    def finish(self) -> None:
        if self._depth:
            cause = "the object that starts here is not closed; is it cut short?"
            raise TraceError(self._path, self._object_line, cause)
        if self._array_line is not None:
            cause = "the array that starts here is not closed; is the file cut short?"
            raise TraceError(self._path, self._array_line, cause)

    def _scan(self, piece: str) -> Iterator[JsonObject]:
        text, start, at = self._open_string + piece, len(self._open_string), 0
        self._open_string = ""
        while True:
            if not self._depth:
                start = at = self._find_start(text, at)
                if start == len(text):
                    return
                self._object_line = self._line
            at = self._find_end(text, at)
            self._object += text[start:at].encode()
            if len(self._object) > MAX_OBJECT_BYTES:
                limit = f"{MAX_OBJECT_BYTES / 2**20:g} MiB"
                cause = f"the object that starts here is not closed within the limit of {limit}"
                raise TraceError(self._path, self._object_line, cause)
            if self._depth:
                return
            whole = JsonObject(self._path, self._object_line, bytes(self._object))
            self._object.clear()
            yield whole

    def _find_start(self, text: str, at: int) -> int:
        while (at := _skip(_SEPARATORS, text, at)) < len(text) and text[at] != "{":
            if text[at] != ("[" if self._array_line is None else "]"):
                cause = f"expected a JSON object, not {text[at : at + 20].strip()!r}"
                raise TraceError(self._path, self._line, cause)
            self._array_line = self._line if self._array_line is None else None
            at += 1
        return at

    def _find_end(self, text: str, at: int) -> int:
        """Where the open object ends, or the length of `text` if it goes on."""
        while (at := _skip(_UP_TO_BRACKET, text, at)) < len(text):
            if text[at] == '"':
                if text.endswith("\n"):
                    cause = "a quote is opened and not closed on this line"
                    raise TraceError(self._path, self._line, cause)
                backslashes = len(text) - len(text.rstrip("\\"))
                self._open_string = '"' + "\\" * (backslashes % 2)
                break
            self._depth += 1 if text[at] in "[{" else -1
            at += 1
            if not self._depth:
                return at
            if self._depth > MAX_JSON_DEPTH:
                cause = f"the JSON is nested deeper than the limit of {MAX_JSON_DEPTH}"
                raise TraceError(self._path, self._line, cause)
        return len(text)


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at
