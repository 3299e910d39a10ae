"""Streams a file's lines, whatever its compression, encoding and line ends."""

import codecs
import io
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from coda_sglang.traces.trace import MAX_GZIP_RATIO, MAX_LINE_CHARS, TraceError

_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_GZIP_GRACE_BYTES = 2**19
_GZIP_WBITS = 16 + zlib.MAX_WBITS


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
    except (EOFError, zlib.error) as error:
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


class _LimitedGzip(io.RawIOBase):
    """Stops a small file from costing as much time and memory as a huge one.

    It drives zlib itself because `GzipFile` reads ahead, which hides how much input it has used.
    """

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self._member = zlib.decompressobj(_GZIP_WBITS)
        self._pending = b""
        self._packed_bytes = 0
        self._unpacked_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        used_bytes = self._packed_bytes - len(self._pending)
        if self._unpacked_bytes > max(_GZIP_GRACE_BYTES, MAX_GZIP_RATIO * used_bytes):
            raise _ExpansionError
        data = b""
        while not data:
            if not self._pending:
                self._pending = self._file.read(io.DEFAULT_BUFFER_SIZE)
                self._packed_bytes += len(self._pending)
            at_end = not self._pending
            if self._member.eof:
                if at_end:
                    return 0
                # Files joined end to end are several members, with or without padding.
                self._pending = self._pending.lstrip(b"\0")
                if self._pending:
                    self._member = zlib.decompressobj(_GZIP_WBITS)
                continue
            data = self._member.decompress(self._pending, len(buffer))
            member = self._member
            self._pending = member.unused_data if member.eof else member.unconsumed_tail
            if at_end and not data and not member.eof:
                raise EOFError("the file is cut short")
        buffer[: len(data)] = data
        self._unpacked_bytes += len(data)
        return len(data)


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
