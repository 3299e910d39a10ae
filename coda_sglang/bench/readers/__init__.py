"""Reads trace files, telling their format from their content."""

from collections.abc import Iterable
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

from coda_sglang.bench.readers import round_csv
from coda_sglang.bench.readers.text import read_lines
from coda_sglang.bench.trace import Session, TraceError

_FOLDER_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
_HEAD_LINES = 100


def read_traces(paths: Iterable[Path]) -> list[Session]:
    """The sessions of these files and folders. A session id is local to its file."""
    files = {file.resolve(): file for path in paths for file in _list_files(path)}
    return [session for file in files.values() for session in _read_file(file)]


def _list_files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        files = sorted(
            file
            for file in path.rglob("*")
            if file.name.lower().removesuffix(".gz").endswith(_FOLDER_SUFFIXES)
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
            and not file.is_dir()
        )
    except OSError as error:
        raise TraceError(path, None, error.strerror or str(error)) from None
    if not files:
        raise TraceError(path, None, f"the folder has no {', '.join(_FOLDER_SUFFIXES)} file")
    return files


def _read_file(path: Path) -> list[Session]:
    with closing(read_lines(path)) as lines:
        head = list(islice(lines, _HEAD_LINES))
        if not any(line.strip() for line in head):
            raise TraceError(path, None, "the file is empty")
        if header := round_csv.find_header(path, head):
            return round_csv.read(path, header, chain(head[header.line :], lines))
    columns = ", ".join(round_csv.REQUIRED_COLUMNS)
    raise TraceError(path, 1, f"not a known trace format; a round CSV has a header with {columns}")
