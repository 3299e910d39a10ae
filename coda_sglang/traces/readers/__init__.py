"""Reads trace files, telling their format from their content."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import msgspec

from coda_sglang.traces.readers import round_csv, tracelab, weka
from coda_sglang.traces.readers.json_objects import JsonObject, split_objects
from coda_sglang.traces.readers.text import read_pieces, whole_lines
from coda_sglang.traces.trace import Session, TraceError

_FOLDER_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_HEAD_LINES = 100
# A bracket alone is not enough: a CSV may have a title such as "[draft]".
_JSON_START = re.compile(r'\s*(\{|\[\s*[\[\]{"])')
_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def read_traces(paths: Iterable[Path]) -> list[Session]:
    """The sessions of these files and folders. A session id is local to its file."""
    return [session for file in list_trace_files(paths) for session in _read_file(file)]


def list_trace_files(paths: Iterable[Path]) -> list[Path]:
    """The files that these paths stand for, each once."""
    files = {os.path.realpath(file): file for path in paths for file in _list_files(path)}
    return list(files.values())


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
    with closing(read_pieces(path)) as pieces:
        head = list(islice(pieces, _HEAD_LINES))
        start = "".join(head)
        if len(head) < _HEAD_LINES and not start.strip():
            raise TraceError(path, None, "the file is empty")
        if _JSON_START.match(start):
            try:
                return _read_json(path, split_objects(path, chain(head, pieces)))
            except RecursionError:
                raise TraceError(path, None, "the JSON is nested too deep") from None
        return _read_csv(path, whole_lines(path, chain(head, pieces)))


def _read_csv(path: Path, lines: Iterator[str]) -> list[Session]:
    head = list(islice(lines, _HEAD_LINES))
    if header := round_csv.find_header(path, head):
        return round_csv.read(path, header, chain(head[header.line :], lines))
    columns = ", ".join(round_csv.REQUIRED_COLUMNS)
    cause = f"not a known trace format; it is not JSON, and a round CSV has a header with {columns}"
    raise TraceError(path, 1, cause)


def _read_json(path: Path, objects: Iterator[JsonObject]) -> list[Session]:
    first = next(objects, None)
    if first is None:
        raise TraceError(path, None, "the file holds no rounds")
    keys = first.decode(_KEYS)
    if "requests" in keys:
        return weka.read(path, chain([first], objects))
    if "round_index" in keys or "input_tokens_total" in keys:
        return tracelab.read(chain([first], objects))
    raise first.error(
        "not a known trace format; a TraceLab row has round_index and input_tokens_total, "
        "and a kv-cache-tester session has requests"
    )
