"""Reads trace files and agents' logs, and detects each file's format from its content."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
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
from coda_sglang.lab.traces.readers.agent_logs import Conversation, Lines, sessions_of
from coda_sglang.lab.traces.readers.json_objects import JsonObject, split_objects
from coda_sglang.lab.traces.readers.notes import Notes
from coda_sglang.lab.traces.readers.text import numbered_lines, read_pieces
from coda_sglang.lab.traces.trace import HEAD_LINES, MAX_LOG_LINE_CHARS, Session, TraceError

_TRACE_NAME = re.compile(r".*\.(csv|tsv|json|jsonl|ndjson)(\.(gz|zst|bz2|xz))?", re.I | re.S)
# This many pieces reach past a first line of up to 33 million characters.
_HEAD_PIECES = 512
# A bracket alone is not enough: a CSV may have a title such as "[draft]".
_JSON_START = re.compile(r'\s*(\{|\[\s*[\[\]{"]|$)')
# Matches a JSON field or a column of token counts, and binary data, which cannot be searched.
_MAY_HOLD_COUNTS = re.compile(r'[\0-\10]|(?:oken|usage)\w*"\s*:\s*[{1-9]|_(?:tokens|len)"?[,;\t|]')
_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_FILES = "Files left out"

_Contents = tuple[list[Session], list[Conversation]]


def read_traces(paths: Iterable[Path]) -> list[Session]:
    """Returns the sessions in these files and folders. A session id is local to its file."""
    sessions: list[Session] = []
    conversations: list[Conversation] = []
    notes, done = Notes(), set[str]()
    named = set(map(os.path.realpath, list_trace_files(paths := list(paths))))
    for path in paths:
        errors, has_logs = [], False
        for file in _list_files(path):
            if (real := os.path.realpath(file)) in done:
                continue
            done.add(real)
            if real not in named:
                if _may_hold_counts(file):
                    why = f"of a type that is not read (*{file.suffix}) and may hold token counts"
                    notes.add(_FILES, why, file)
                continue
            try:
                traced, logged = _read_file(file, notes)
            except TraceError as error:
                errors.append(TraceError(*error.args))  # A traceback would hold the file's text.
                continue
            sessions += traced
            conversations += logged
            has_logs |= not traced
            if not (traced or any(each.replies for each in logged)):
                notes.add(_FILES, "with no reply", file)
        # Agents keep other files beside their logs, so a bad file does not fail a folder of logs.
        if errors and not has_logs:
            raise errors[0]
        for each in errors:
            notes.add(_FILES, each.cause, each.place)
    sessions += sessions_of(conversations, notes)
    notes.report()
    if paths and not sessions:
        raise TraceError(paths[0], None, "the logs hold no reply with token counts")
    return sessions


def list_trace_files(paths: Iterable[Path]) -> list[Path]:
    """Returns the files that `read_traces` reads for these paths, each once."""
    files: dict[str, Path] = {}
    for path in paths:
        found = [f for f in _list_files(path) if f == path or _has_known_name(f)]
        if not found:
            raise TraceError(
                path, None, "the folder has no .csv, .tsv, .json, .jsonl, .ndjson file"
            )
        files |= {os.path.realpath(file): file for file in found}
    return list(files.values())


def _list_files(path: Path) -> list[Path]:
    """Returns a folder's files at any depth, and the subfolders that could not be entered."""
    try:
        if not path.is_dir():
            return [path]
        return sorted(
            file
            for file in path.rglob("*")
            if not any(part.startswith(".") for part in file.relative_to(path).parts)
            and (file.is_symlink() or not file.is_dir() or not os.access(file, os.R_OK))
        )
    except OSError as error:
        raise TraceError(path, None, error.strerror or str(error)) from None


def _has_known_name(file: Path) -> bool:
    return (
        bool(_TRACE_NAME.fullmatch(file.name) or opencode.is_database(file)) and not file.is_dir()
    )


def _may_hold_counts(file: Path) -> bool:
    if file.match("opencode*.db-*"):  # SQLite reads a database's journal with the database.
        return False
    with suppress(TraceError), closing(read_pieces(file)) as pieces:
        return not file.is_file() or any(map(_MAY_HOLD_COUNTS.search, pieces))
    return True


def _read_file(path: Path, notes: Notes) -> _Contents:
    if opencode.is_database(path):
        return [], opencode.read(path, notes)
    with closing(read_pieces(path)) as rest:
        head = list(islice(rest, _HEAD_PIECES))
        read_log = _log_reader(numbered_lines(head, MAX_LOG_LINE_CHARS))
        is_json = _JSON_START.match("".join(piece.lstrip()[:100] for piece in head))
        pieces = chain(iter(head), rest)
        del head  # Its memory is freed as soon as the reader is past it.
        if read_log:
            return [], read_log(path, numbered_lines(pieces, MAX_LOG_LINE_CHARS), notes)
        if not is_json:
            return round_csv.read(path, pieces, notes), []
        try:
            return _read_json(path, split_objects(path, pieces), notes)
        except RecursionError:
            raise TraceError(path, None, "the JSON is nested too deep") from None


def _log_reader(head: Lines) -> Callable[[Path, Lines, Notes], list[Conversation]] | None:
    keys = [_keys_of(line) for _, line in islice(head, HEAD_LINES)]
    logs = qwen_code, claude_code, codex
    return next((log.read for log in logs if any(map(log.matches, keys))), None)


def _keys_of(line: str) -> set[str]:
    # msgspec refuses half a surrogate pair, which agents write. Only the keys matter here.
    with suppress(msgspec.DecodeError, RecursionError):
        return set(_KEYS.decode(line.rpartition("\0")[2].replace("\\u", "\\n")))
    return set()


def _read_json(path: Path, objects: Iterator[JsonObject], notes: Notes) -> _Contents:
    if (first := next(objects, None)) is None:
        raise TraceError(path, None, "the file is empty, or holds no rounds")
    keys, objects = _keys_of(first.text.decode()), chain([first], objects)
    if "requests" in keys:
        return weka.read(path, objects), []
    if "round_index" in keys or "input_tokens_total" in keys:
        return tracelab.read(objects), []
    if "hash_ids" in keys or "input_length" in keys:
        return mooncake.read(objects), []
    # The file may be a pretty-printed log. Its objects can be large, so only a few are held.
    lines = ((each.line, each.text.decode()) for each in objects)
    if read_log := _log_reader(head := list(islice(lines, 5))):
        return [], read_log(path, chain(head, lines), notes)
    first.decode(_KEYS)  # If msgspec refuses the object, its error names the cause better.
    raise first.error(
        "not a known trace format; a TraceLab row has round_index and input_tokens_total, "
        "a kv-cache-tester session has requests, and a Mooncake row has hash_ids"
    )
