"""Streams a file or a pipe as text, whatever its compression, encoding and line ends."""

import io
import sys
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet
from xopen import xopen

from coda_sglang.lab.traces.trace import MAX_BLANK_LINES, MAX_EXPANSION, MAX_LINE_CHARS, TraceError

# The encoding is detected from this much of a file, and the limit on expansion starts after it.
_SAMPLE_BYTES = 16 * 2**20
_ENCODINGS = "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"


class _Snapshot(io.BufferedReader):
    """Ends a file at the size that it had when it was opened, and counts the bytes read.

    A server fills in a row's gap just before it appends the session's next row. Reading past
    that size could therefore find the next row after having read the gap as blank.
    """

    name = ""  # Without a name, xopen detects the compression from the content.

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self.bytes_read = 0
        self._size = path.stat().st_size if path.is_file() else sys.maxsize

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(memoryview(buffer)[: self._size - self.bytes_read])
        self.bytes_read += size
        return size


def read_pieces(path: Path) -> Generator[str, None, None]:
    """Yields each line with its line end. A line over `MAX_LINE_CHARS` comes in several pieces."""
    chars, blanks = 0, 0
    try:
        with _Snapshot(path) as file, _open_text(file) as text:
            while piece := text.readline(MAX_LINE_CHARS + 1):
                if (chars := chars + len(piece)) > _SAMPLE_BYTES + MAX_EXPANSION * file.bytes_read:
                    cause = f"the data expands past the limit of {MAX_EXPANSION} times"
                    raise TraceError(path, None, f"{cause}; unpack it to read it")
                if not piece.lstrip(' \t\n,;|"') and (blanks := blanks + 1) > MAX_BLANK_LINES:
                    cause = f"there are over {MAX_BLANK_LINES:,} blank lines; remove them"
                    raise TraceError(path, None, cause)
                # Concatenated files each start with a byte order mark.
                yield piece.removeprefix("\ufeff")
    except (TraceError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has an error class of its own.
        cause = getattr(error, "strerror", None) or f"the compressed data is damaged: {error}"
        raise TraceError(path, None, cause) from None


def _open_text(file: Any) -> io.TextIOWrapper:
    unpacked: Any = xopen(io.BufferedReader(file), "rb", threads=0)
    data = io.BufferedReader(unpacked, _SAMPLE_BYTES)
    found = chardet.detect(data.peek(), max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
    encoding = "utf-8" if found["encoding"] in ("ascii", None) else found["encoding"]
    return io.TextIOWrapper(data, encoding, "replace")


def numbered_lines(pieces: Iterable[str], max_chars: int) -> Iterator[tuple[int, str]]:
    """Joins pieces into lines. A line is cut off once it has more than `max_chars` characters."""
    for number, piece in enumerate(pieces := iter(pieces), start=1):
        line = piece
        while piece[-1:] != "\n" and len(line) <= max_chars and (piece := next(pieces, "")):
            line += piece
        yield number, line
        while piece and piece[-1] != "\n":
            piece = next(pieces, "")
