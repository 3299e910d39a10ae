"""Streams a file's lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import json
import math
import os
import zlib
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from coda_sglang.traces.trace import MAX_BLANK_LINES, MAX_GZIP_RATIO, MAX_LINE_CHARS, TraceError

_GZIP_MAGIC, _ZIP_MAGIC = b"\x1f\x8b", b"PK\x03\x04"
_GZIP_GRACE_BYTES = 2**19
_BLANK = ' \t\n,;|"\ufeff'
_AS_WINDOWS = "coda_cp1252"


def _as_windows(error: Any) -> tuple[str, int]:
    """Excel saves a CSV in Windows-1252, which is UTF-8 but for its accents."""
    if error.encoding != "utf-8":
        raise error
    return error.object[error.start : error.end].decode("cp1252", "backslashreplace"), error.end


codecs.register_error(_AS_WINDOWS, _as_windows)


def read_pieces(path: Path) -> Generator[str, None, None]:
    """Yields lines with their line end; one over `MAX_LINE_CHARS` comes in several pieces."""
    line, chars, blanks = 1, 0, 0
    try:
        with path.open("rb") as file:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
            if (start := data.peek(4)[:4]) == _ZIP_MAGIC:
                cause = "this is a workbook or a zip archive; save it as CSV, or unpack it"
                raise TraceError(path, None, cause)
            # A pipe has no size.
            most_chars = MAX_GZIP_RATIO * (os.fstat(file.fileno()).st_size or math.inf)
            with io.TextIOWrapper(data, json.detect_encoding(start), _AS_WINDOWS) as text:
                while piece := text.readline(MAX_LINE_CHARS + 1):
                    if "\0" in piece:
                        raise TraceError(path, line, "binary data where text was expected")
                    if (chars := chars + len(piece)) > _GZIP_GRACE_BYTES + most_chars:
                        cause = f"gzip data expands past the limit of {MAX_GZIP_RATIO} times"
                        raise TraceError(path, line, f"{cause}; unpack it to read it")
                    if not piece.strip(_BLANK) and (blanks := blanks + 1) > MAX_BLANK_LINES:
                        cause = f"there are over {MAX_BLANK_LINES:,} blank lines; remove them"
                        raise TraceError(path, line, cause)
                    # Files joined end to end each bring a byte order mark.
                    yield piece.removeprefix("\ufeff")
                    line += piece[-1] == "\n"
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


def joined_lines(pieces: Iterable[str]) -> Iterator[str]:
    parts = []
    for piece in pieces:
        parts.append(piece)
        if piece.endswith("\n"):
            line, parts = "".join(parts), []
            yield line
    yield "".join(parts)
