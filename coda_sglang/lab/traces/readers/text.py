"""Opens a file as text, whatever its compression, encoding and line ends."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from bs4 import UnicodeDammit

from coda_sglang.lab.traces.trace import MAX_BLANK_LINES, MAX_GZIP_RATIO, MAX_LINE_CHARS, TraceError

_GZIP_MAGIC, _ZIP_MAGIC = b"\x1f\x8b", b"PK\x03\x04"
_PIECE_BYTES = 2**19
_BLANK = ' \t\n,;|"'
# A crash leaves blocks of zeros in a file. One is kept for the reader to deal with, after
# spaces, so that the file does not start like UTF-16.
_HOLE = re.compile(rb"\0{8,}")


def open_text(path: Path) -> io.TextIOWrapper:
    data = _read_bytes(path)
    if not data.removeprefix(BOM_UTF8).strip():
        raise TraceError(path, None, "the file is empty")
    if data.startswith(_ZIP_MAGIC):
        cause = "this is a workbook or a zip archive; save it as CSV, or unpack it"
        raise TraceError(path, None, cause)
    data = _HOLE.sub(b"  \0", data) if bytes(8) in data else data
    # The first that fits. Excel saves in the second, and the third fits a damaged log.
    encodings = [json.detect_encoding(data), "windows-1252", "latin-1"]
    encoding = UnicodeDammit(data, user_encodings=encodings).original_encoding
    return io.TextIOWrapper(io.BytesIO(data), encoding, "replace")


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if file.peek(2)[:2] != _GZIP_MAGIC:
                return file.read()
            # A pipe has no size.
            size = os.fstat(file.fileno()).st_size or sys.maxsize
            with gzip.GzipFile(fileobj=file) as unpacked:
                pieces = iter(partial(unpacked.read, _PIECE_BYTES), b"")
                data = b"".join(islice(pieces, 2 + MAX_GZIP_RATIO * size // _PIECE_BYTES))
                if next(pieces, None):
                    cause = f"gzip data expands past the limit of {MAX_GZIP_RATIO} times"
                    raise TraceError(path, None, f"{cause}; unpack it to read it")
                return data
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TraceError(path, None, f"damaged gzip data: {error}") from None
    except OSError as error:
        raise TraceError(path, None, error.strerror or str(error)) from None


def table_lines(path: Path, lines: Iterable[str]) -> Iterator[str]:
    blanks = 0
    for number, line in enumerate(lines, start=1):
        # Files joined end to end each bring a byte order mark.
        line = line.removeprefix("\ufeff")
        if "\0" in line:
            raise TraceError(path, number, "binary data where text was expected")
        if len(line.removesuffix("\n")) > MAX_LINE_CHARS:
            cause = f"the line is longer than the limit of {MAX_LINE_CHARS:,} characters"
            raise TraceError(path, number, cause)
        if not line.strip(_BLANK) and (blanks := blanks + 1) > MAX_BLANK_LINES:
            cause = f"there are over {MAX_BLANK_LINES:,} blank lines; remove them"
            raise TraceError(path, number, cause)
        yield line
