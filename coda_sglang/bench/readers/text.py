"""Streams a file's lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from coda_sglang.bench.trace import MAX_GZIP_RATIO, MAX_LINE_CHARS, TraceError

_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_GZIP_GRACE_BYTES = 2**19
_READ_BYTES = 2048
"""Small, because what gzip has read ahead counts as packed data and delays a refusal."""


def read_pieces(path: Path) -> Generator[str, None, None]:
    """Yields lines with their line end; one over `MAX_LINE_CHARS` comes in several pieces."""
    line = 1
    try:
        with ExitStack() as stack:
            text = _open_text(path, stack)
            while piece := text.readline(MAX_LINE_CHARS + 1):
                if "\0" in piece:
                    raise TraceError(path, line, "binary data where text was expected")
                yield piece if piece.isascii() else _repair(piece)
                line += piece[-1] == "\n"
    except _ExpansionError:
        cause = f"gzip data expands past the limit of {MAX_GZIP_RATIO} times; unpack it to read it"
        raise TraceError(path, line, cause) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TraceError(path, line, f"damaged gzip data: {error}") from None
    except UnicodeError as error:
        raise TraceError(path, line, f"damaged text: {error}") from None
    except OSError as error:
        raise TraceError(path, None, error.strerror or str(error)) from None


def whole_lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """Refuses a line that came in several pieces, before it is all read."""
    previous = "\n"
    for line, piece in enumerate(pieces, start=1):
        if previous[-1:] != "\n" or (len(piece) > MAX_LINE_CHARS and piece[-1] != "\n"):
            cause = f"the line is longer than the limit of {MAX_LINE_CHARS:,} characters"
            raise TraceError(path, line - (previous[-1:] != "\n"), cause)
        yield piece
        previous = piece


class _ExpansionError(Exception):
    pass


class _CountedFile(io.RawIOBase):
    """Counts the bytes read, which `tell` cannot do for a pipe."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto1(memoryview(buffer)[:_READ_BYTES])
        self.count += size
        return size


class _LimitedGzip(_CountedFile):
    """Stops a small file from costing as much time and memory as a huge one."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._packed = _CountedFile(file)
        super().__init__(gzip.GzipFile(fileobj=self._packed, mode="rb"))

    def readinto(self, buffer: Any) -> int:
        if self.count > max(_GZIP_GRACE_BYTES, MAX_GZIP_RATIO * self._packed.count):
            raise _ExpansionError
        return super().readinto(buffer)


def _open_text(path: Path, stack: ExitStack) -> io.TextIOWrapper:
    binary: io.BufferedReader[Any] = stack.enter_context(path.open("rb"))
    if binary.peek(2).startswith(_GZIP_MAGIC):
        binary = stack.enter_context(io.BufferedReader(_LimitedGzip(binary)))
    start = binary.peek(4)[:4]
    if start == _ZIP_MAGIC:
        cause = "this is a workbook or a zip archive; save it as CSV, or unpack it"
        raise TraceError(path, None, cause)
    encoding = _detect_encoding(start)
    errors = "surrogateescape" if encoding == "utf-8" else "strict"
    return stack.enter_context(io.TextIOWrapper(binary, encoding, errors))


def _detect_encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start[1::2] == b"\0\0":
        return "utf-16-le"
    if start[0::2] == b"\0\0":
        return "utf-16-be"
    return "utf-8"


def _repair(line: str) -> str:
    """Drops a byte order mark, and reads what is not UTF-8 as Windows would have written it."""
    raw = line.removeprefix("\ufeff").encode("utf-8", "surrogateescape")
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "backslashreplace")
