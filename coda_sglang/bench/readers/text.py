"""Streams a file's lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path

from coda_sglang.bench.trace import MAX_LINE_CHARS, TraceError

_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"


def read_lines(path: Path, max_chars: int = MAX_LINE_CHARS) -> Generator[str, None, None]:
    """Yields lines with their line end. One that is too long is refused before it is all read."""
    lines_read = 0
    try:
        with ExitStack() as stack:
            text = _open_text(path, stack)
            while line := text.readline(max_chars + 1):
                lines_read += 1
                if "\0" in line:
                    raise TraceError(path, lines_read, "binary data where text was expected")
                if len(line) > max_chars and not line.endswith("\n"):
                    cause = f"the line is longer than the limit of {max_chars:,} characters"
                    raise TraceError(path, lines_read, cause)
                yield line if line.isascii() else _repair(line)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TraceError(path, lines_read + 1, f"damaged gzip data: {error}") from None
    except UnicodeError as error:
        raise TraceError(path, lines_read + 1, f"damaged text: {error}") from None
    except OSError as error:
        raise TraceError(path, None, error.strerror or str(error)) from None


def _open_text(path: Path, stack: ExitStack) -> io.TextIOWrapper:
    binary: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
    if binary.peek(2).startswith(_GZIP_MAGIC):
        binary = stack.enter_context(gzip.GzipFile(fileobj=binary))
    start = binary.peek(4)[:4]
    if start == _ZIP_MAGIC:
        raise TraceError(path, None, "this is a workbook or a zip archive; save it as CSV")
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
