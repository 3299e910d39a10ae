"""Reads trace files, telling their format from their content."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

import msgspec

from coda_sglang.traces.readers import claude_code, codex, mooncake, round_csv, tracelab, weka
from coda_sglang.traces.readers.agent_logs import Conversation, sessions_of
from coda_sglang.traces.readers.json_objects import JsonObject, split_objects
from coda_sglang.traces.readers.text import joined_lines, read_pieces, whole_lines
from coda_sglang.traces.trace import Session, TraceError, UnknownFormatError

_FOLDER_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_HEAD_LINES = 100
# A bracket alone is not enough: a CSV may have a title such as "[draft]".
_JSON_START = re.compile(r'\s*(\{|\[\s*[\[\]{"])')
_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def read_traces(paths: Iterable[Path]) -> list[Session]:
    """The sessions of these files and folders. A session id is local to its file."""
    sessions: list[Session] = []
    conversations: list[Conversation] = []
    done: set[str] = set()
    for path in (paths := list(paths)):
        strangers, logs_before = [], len(conversations)
        for file in _list_files(path):
            if (real := os.path.realpath(file)) not in done:
                done.add(real)
                try:
                    found = _read_file(file)
                except UnknownFormatError as error:
                    strangers.append(error)
                else:
                    sessions += (one for one in found if isinstance(one, Session))
                    conversations += (one for one in found if isinstance(one, Conversation))
        # Agents keep other files beside their logs.
        if strangers and len(conversations) == logs_before:
            raise strangers[0]
    sessions += sessions_of(conversations)
    if paths and not sessions:
        raise TraceError(paths[0], None, "the logs hold no reply with token counts")
    return sessions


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


def _read_file(path: Path) -> Sequence[Session | Conversation]:
    with closing(read_pieces(path)) as pieces:
        try:
            read = _reader_of(path, pieces)
        except TraceError as error:
            raise UnknownFormatError(path, error.line, error.cause) from None
        try:
            return read()
        except RecursionError:
            raise TraceError(path, None, "the JSON is nested too deep") from None


def _reader_of(path: Path, pieces: Iterator[str]) -> Callable[[], Sequence[Session | Conversation]]:
    head = list(islice(pieces, _HEAD_LINES))
    start, pieces = "".join(head), chain(head, pieces)
    if len(head) < _HEAD_LINES and not start.strip():
        raise TraceError(path, None, "the file is empty")
    if not _JSON_START.match(start):
        return _csv_reader(path, whole_lines(path, pieces))
    first_line = None
    with suppress(ValueError, RecursionError):
        first_line = json.loads(start.lstrip().partition("\n")[0])
    for log in (claude_code, codex):
        if isinstance(first_line, dict) and log.is_first_line(first_line):
            return partial(log.read, path, joined_lines(pieces))
    try:
        return _json_reader(path, split_objects(path, pieces))
    except RecursionError:
        raise TraceError(path, None, "the JSON is nested too deep") from None


def _csv_reader(path: Path, lines: Iterator[str]) -> Callable[[], list[Session]]:
    head = list(islice(lines, _HEAD_LINES))
    if header := round_csv.find_header(path, head):
        return partial(round_csv.read, path, header, chain(head[header.line :], lines))
    columns = ", ".join(round_csv.REQUIRED_COLUMNS)
    cause = f"not a known trace format; it is not JSON, and a round CSV has a header with {columns}"
    raise TraceError(path, 1, cause)


def _json_reader(path: Path, objects: Iterator[JsonObject]) -> Callable[[], list[Session]]:
    first = next(objects, None)
    if first is None:
        raise TraceError(path, None, "the file holds no rounds")
    keys = first.decode(_KEYS)
    if "requests" in keys:
        return partial(weka.read, path, chain([first], objects))
    if "round_index" in keys or "input_tokens_total" in keys:
        return partial(tracelab.read, chain([first], objects))
    if "hash_ids" in keys or "input_length" in keys:
        return partial(mooncake.read, chain([first], objects))
    raise first.error(
        "not a known trace format; a TraceLab row has round_index and input_tokens_total, "
        "a kv-cache-tester session has requests, and a Mooncake row has hash_ids"
    )
