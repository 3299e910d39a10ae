"""Reads trace files, telling their format from their content."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import msgspec

from coda_sglang.lab.traces.readers import (
    claude_code,
    codex,
    mooncake,
    opencode,
    qwen_code,
    round_csv,
    tracelab,
    weka,
)
from coda_sglang.lab.traces.readers.agent_logs import Conversation, sessions_of
from coda_sglang.lab.traces.readers.json_objects import JsonObject, split_objects
from coda_sglang.lab.traces.readers.notes import Notes
from coda_sglang.lab.traces.readers.text import open_text, table_lines
from coda_sglang.lab.traces.trace import Session, TraceError

_FOLDER_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_HEAD_LINES = 100
# A bracket alone is not enough: a CSV may have a title such as "[draft]".
_JSON_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*(\{|\[\s*[\[\]{"])')
_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_FILES = "Files left out"


def read_traces(paths: Iterable[Path]) -> list[Session]:
    """The sessions of these files and folders. A session id is local to its file."""
    sessions: list[Session] = []
    conversations: list[Conversation] = []
    notes, done = Notes(), set[str]()
    for path in (paths := list(paths)):
        errors, has_logs = [], False
        for file in _list_files(path):
            if (real := os.path.realpath(file)) in done:
                continue
            done.add(real)
            try:
                traced, logged = _read_file(file, notes)
            except TraceError as error:
                errors.append(error)
                continue
            sessions += traced
            conversations += logged
            has_logs |= not traced
            if not (traced or any(each.replies for each in logged)):
                notes.add(_FILES, "with no reply", file)
        # Agents keep other files beside their logs.
        if errors and not has_logs:
            raise errors[0]
        for stranger in errors:
            notes.add(_FILES, "not a log or trace that can be read", stranger)
    sessions += sessions_of(conversations, notes)
    notes.tell()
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
            if _has_known_name(file)
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
            and not file.is_dir()
        )
    except OSError as error:
        raise TraceError(path, None, error.strerror or str(error)) from None
    if not files:
        raise TraceError(path, None, f"the folder has no {', '.join(_FOLDER_SUFFIXES)} file")
    return files


def _has_known_name(file: Path) -> bool:
    name = file.name.lower().removesuffix(".gz")
    return name.endswith(_FOLDER_SUFFIXES) or opencode.is_database(file)


def _read_file(path: Path, notes: Notes) -> tuple[list[Session], list[Conversation]]:
    if opencode.is_database(path):
        return [], opencode.read(path, notes)
    text = open_text(path)
    # A log's first lines may be damaged, or of a type that is new.
    keys = [*_keys_of(islice(text, _HEAD_LINES))]
    text.seek(0)
    for log in (qwen_code, claude_code, codex):
        if any(map(log.has_line, keys)):
            return [], log.read(path, text, notes)
    content = text.read().encode()
    if not _JSON_START.match(content):
        text.seek(0)
        return _read_csv(path, table_lines(path, text)), []
    text.close()
    try:
        return _read_json(path, split_objects(path, content)), []
    except RecursionError:
        raise TraceError(path, None, "the JSON is nested too deep") from None


def _keys_of(lines: Iterable[str]) -> Iterator[set[str]]:
    for line in lines:
        # Agents cut text inside a character, which msgspec refuses. Only the keys matter here.
        harmless = line.rpartition("\0")[2].removeprefix("\ufeff").replace("\\u", "\\n")
        with suppress(msgspec.DecodeError, RecursionError):
            yield set(_KEYS.decode(harmless))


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
    if "hash_ids" in keys or "input_length" in keys:
        return mooncake.read(chain([first], objects))
    raise first.error(
        "not a known trace format; a TraceLab row has round_index and input_tokens_total, "
        "a kv-cache-tester session has requests, and a Mooncake row has hash_ids"
    )
