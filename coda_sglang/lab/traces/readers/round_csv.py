"""The round CSV: one row for each round, in any order."""

import contextlib
import csv
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from coda_sglang.lab.traces.readers.notes import Notes
from coda_sglang.lab.traces.readers.numbers import AmbiguousNumberError, NumberReader
from coda_sglang.lab.traces.readers.text import numbered_lines
from coda_sglang.lab.traces.trace import (
    HEAD_LINES,
    HUMAN,
    MAX_GAP_S,
    MAX_LINE_CHARS,
    MAX_TOKENS,
    UNNAMED_TOOL,
    Round,
    Session,
    TraceError,
)
from coda_sglang.lab.traces.tree import Link, linked
from coda_sglang.lab.traces.writer import LINK_COLUMNS
from coda_sglang.recording.columns import unguarded

_WAIT = "tool_wait_after_ms"
_TOOL, _ARRIVAL = "tool_name", "arrival_time"
_PARENT, _PARENT_ROUND, _START_AFTER, _RESUME_AFTER = LINK_COLUMNS
_MAX_ARRIVAL_MS = 1e14
_LIMITS = {
    "round_idx": 10**15,
    "input_len": MAX_TOKENS,
    "output_len": MAX_TOKENS,
    "prefix_len": MAX_TOKENS,
    _WAIT: MAX_GAP_S * 1000,
}
_LINK_LIMITS = {
    _PARENT_ROUND: _LIMITS["round_idx"],
    **dict.fromkeys((_START_AFTER, _RESUME_AFTER), _LIMITS[_WAIT]),
}
REQUIRED_COLUMNS = ("session_id", *_LIMITS)
_DELIMITERS = ",;\t|"
_SUMMARY_LABELS = ("total", "totals", "subtotal", "grand total", "sum", "average", "mean")


def _fold(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


_COLUMN_BY_FOLDED_NAME = {
    _fold(name): name for name in (*REQUIRED_COLUMNS, _TOOL, _ARRIVAL, *LINK_COLUMNS)
}
_COLUMN_BY_FOLDED_NAME[_fold("arrival_time_ms")] = _ARRIVAL


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    columns: list[str | None]
    """The name at each position, or None for a column that Coda does not read."""


def _name_columns(cells: Iterable[str]) -> list[str | None]:
    return [_COLUMN_BY_FOLDED_NAME.get(_fold(cell)) for cell in cells]


def _checked_lines(path: Path, pieces: Iterable[str], notes: Notes) -> Iterator[str]:
    for number, line in numbered_lines(pieces, MAX_LINE_CHARS):
        if line.startswith("PK\3\4"):
            cause = "this is a workbook or a zip archive; save it as CSV, or unpack it"
            raise TraceError(path, None, cause)
        if "\0" in line:
            raise TraceError(path, number, "binary data where text was expected")
        if len(line.removesuffix("\n")) > MAX_LINE_CHARS:
            cause = f"the line is longer than the limit of {MAX_LINE_CHARS:,} characters"
            raise TraceError(path, number, cause)
        if "\ufffd" in line:
            why = "in another encoding than the start of the file; save it as UTF-8"
            notes.add("Lines with characters replaced", why, f"{path}, line {number}")
        yield line


def _find_header(path: Path, head: Sequence[str]) -> Header:
    candidates = [
        Header(number, delimiter, _name_columns(_split(line, delimiter)))
        for number, line in enumerate(head, start=1)
        for delimiter in _DELIMITERS
    ]
    header = max(candidates, key=lambda candidate: len(set(candidate.columns) - {None}))
    found = [name for name in header.columns if name]
    if len(set(found) - {_ARRIVAL, *LINK_COLUMNS}) < 2:
        cause = f"it is not JSON, and a round CSV has a header with {', '.join(REQUIRED_COLUMNS)}"
        raise TraceError(path, 1, f"not a known trace format; {cause}")
    if missing := [name for name in REQUIRED_COLUMNS if name not in found]:
        raise TraceError(path, header.line, f"the header lacks {', '.join(missing)}")
    if repeated := [name for name in found if found.count(name) > 1]:
        raise TraceError(path, header.line, f"the header has {repeated[0]} twice")
    for number, line in enumerate(head[: header.line - 1], start=1):
        # Text above the header is a title, but a sort can leave rounds there too.
        if sum(cell.strip().isdigit() for cell in _split(line, header.delimiter)) >= 4:
            raise TraceError(path, number, f"a round above the header on line {header.line}")
    return header


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def read(path: Path, pieces: Iterable[str], notes: Notes) -> list[Session]:
    """Returns the sessions, sorted by id."""
    lines = _checked_lines(path, pieces, notes)
    header = _find_header(path, head := list(islice(lines, HEAD_LINES)))
    table, postponed = _Table(path, header), []
    for line, cells in _read_rows(path, header, chain(head[header.line :], lines)):
        try:
            table.add(line, cells)
        except AmbiguousNumberError:
            postponed.append((line, cells))
        except ValueError as error:
            # Concatenated files repeat their header.
            if _name_columns(cells) != header.columns:
                raise TraceError(path, line, str(error)) from None
    table.numbers.settle()
    for line, cells in postponed:
        try:
            table.add(line, cells)
        except ValueError as error:
            raise TraceError(path, line, str(error)) from None
    return table.sessions()


def _read_rows(path: Path, header: Header, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, each with the line it starts on."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    line = header.line + 1
    try:
        for row in reader:
            next_line = header.line + reader.line_num + 1
            # A stray quote would otherwise swallow the rounds below it into one cell.
            if next_line > line + 1 and any(_holds_rows(cell, header) for cell in row):
                raise TraceError(path, line, "a quote is opened and not closed on this line")
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = next_line
    except csv.Error as error:
        raise TraceError(path, line, f"{error}; is a quote left open?") from None


def _holds_rows(cell: str, header: Header) -> bool:
    below = cell.partition("\n")[2]
    return below.count(header.delimiter) >= len(REQUIRED_COLUMNS) - 1


def _read_tool(text: str) -> str | None:
    text = unicodedata.normalize("NFC", text)
    keyword = text.lower()
    return sys.intern(keyword if keyword in (HUMAN, UNNAMED_TOOL) else text) or None


class _Table:
    """The rounds read so far."""

    def __init__(self, path: Path, header: Header) -> None:
        # Where the comma is the decimal mark, spreadsheets use another delimiter.
        self.numbers = NumberReader(usual_mark="." if header.delimiter == "," else None)
        self._arrival_numbers = NumberReader(usual_mark="," if header.delimiter == ";" else ".")
        self._arrival_numbers.settle()
        self._path = path
        self._header = header
        self._positions = {name: at for at, name in enumerate(header.columns) if name}
        self._min_cells = max(self._positions[name] for name in REQUIRED_COLUMNS) + 1
        self._rounds: defaultdict[str, dict[int, tuple[int, Round]]] = defaultdict(dict)
        self._arrivals_ms: dict[str, float] = {}
        # Each sub-agent's line, parent, parent's round_idx and two times.
        self._links: dict[str, tuple[int, str, int, float, float | None]] = {}
        self._without_wait: list[tuple[str, int, int]] = []

    def add(self, line: int, cells: list[str]) -> None:
        width = len(self._header.columns)
        if len(cells) < self._min_cells or any(cells[width:]):
            raise ValueError(f"the row has {len(cells)} cells and the header has {width}")
        row = {name: cells[at] for name, at in self._positions.items() if at < len(cells)}
        # macOS may save an accent as a character of its own.
        session_id = unicodedata.normalize("NFC", row["session_id"])
        if not session_id:
            raise ValueError("session_id is empty")
        if session_id.lower().rstrip(":") in _SUMMARY_LABELS:
            raise ValueError(f"{session_id!r} looks like a summary row, not a round; remove it")
        index, input_len, output_len, prefix_len, wait_ms = self._read_numbers(row, _LIMITS)
        if prefix_len + input_len > MAX_TOKENS:
            raise ValueError(f"prefix_len + input_len is over the limit of {MAX_TOKENS:,}")

        # Other programs write a parent_id too, but without parent_round it gives no start time.
        if row.get(_PARENT) and _PARENT_ROUND in self._positions:
            self._links[session_id] = line, *self._read_link(row)

        rounds = self._rounds[session_id]
        index = int(index)
        if index in rounds:
            earlier = rounds[index][0]
            raise ValueError(f"round {index} of session {session_id!r} is also on line {earlier}")
        # Only Coda's files with an arrival_time column guard names against spreadsheets.
        name = row.get(_TOOL, "")
        tool = _read_tool(unguarded(name) if _ARRIVAL in self._positions else name)
        self._note_arrival(session_id, row.get(_ARRIVAL, ""))
        round_ = Round(int(prefix_len), int(input_len), int(output_len), wait_ms / 1000, tool)
        rounds[index] = (line, round_)
        if not row[_WAIT]:
            self._without_wait.append((session_id, index, line))

    def _note_arrival(self, session_id: str, text: str) -> None:
        """Ignores a bad arrival time. Only --as-recorded needs it, and reports a missing one."""
        with contextlib.suppress(ValueError):
            if 0 <= (at_ms := self._arrival_numbers.read(text, whole=False)) <= _MAX_ARRIVAL_MS:
                self._arrivals_ms[session_id] = min(at_ms, self._arrivals_ms.get(session_id, at_ms))

    def _read_link(self, row: dict[str, str]) -> tuple[str, int, float, float | None]:
        index, start_ms, resume_ms = self._read_numbers(row, _LINK_LIMITS)
        resume_s = resume_ms / 1000 if row.get(_RESUME_AFTER) else None
        return unicodedata.normalize("NFC", row[_PARENT]), int(index), start_ms / 1000, resume_s

    def _read_numbers(self, row: dict[str, str], limits: Mapping[str, int]) -> list[float]:
        values = []
        ambiguous = None
        for column, limit in limits.items():
            text, is_time = row.get(column, ""), column.endswith("_ms")
            if not (text or is_time):
                raise ValueError(f"{column} is empty")
            try:
                value = self.numbers.read(text or "0", whole=not is_time)
            except AmbiguousNumberError as error:
                # A later cell of this row may show which decimal mark the file uses.
                ambiguous = ambiguous or AmbiguousNumberError(f"{column} {text!r} {error}")
                continue
            except ValueError as error:
                raise ValueError(f"{column} {text[:40]!r} {error}") from None
            if not 0 <= value <= limit:
                raise ValueError(f"{column} {text[:40]!r} is outside the limits, 0 to {limit:,}")
            values.append(value)
        if ambiguous:
            raise ambiguous
        return values

    def sessions(self) -> list[Session]:
        if not self._rounds:
            raise TraceError(self._path, self._header.line, "there are no rounds below the header")
        last_index = {session_id: max(rounds) for session_id, rounds in self._rounds.items()}
        for session_id, index, line in self._without_wait:
            if index != last_index[session_id]:
                cause = f"{_WAIT} is empty, which only a session's last round may be"
                raise TraceError(self._path, line, cause)
        starts_s = {session_id: ms / 1000 for session_id, ms in self._arrivals_ms.items()}
        sessions = [
            Session(name, tuple(rounds[index][1] for index in sorted(rounds)), starts_s.get(name))
            for name, rounds in sorted(self._rounds.items())
        ]
        return linked(sessions, self._links_among(sessions))

    def _links_among(self, sessions: Sequence[Session]) -> dict[int, Link]:
        places, links = {session.id: place for place, session in enumerate(sessions)}, {}
        for child, (line, parent, index, start_s, resume_s) in self._links.items():
            if index not in (rounds := self._rounds.get(parent, {})):
                cause = f"{_PARENT} and {_PARENT_ROUND} name round {index} of session {parent!r}"
                raise TraceError(self._path, line, f"{cause}, which the file does not have")
            position = sum(earlier < index for earlier in rounds)
            links[places[child]] = Link(places[parent], position, start_s, resume_s)
        return links
