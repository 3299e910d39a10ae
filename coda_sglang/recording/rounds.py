"""Turns finished requests into a round CSV: lengths, gaps and tool names, and no text."""

from __future__ import annotations

import contextlib
import csv
import fcntl
import io
import itertools
import os
import secrets
from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from coda_sglang.config import StartupError
from coda_sglang.policy.sessions.session import Session
from coda_sglang.policy.sessions.table import SessionTable
from coda_sglang.policy.sessions.tool_calls import UNKNOWN
from coda_sglang.recording.columns import COLUMNS, guarded

_HEADER = f"{','.join(COLUMNS)}\n".encode()
# An older recording has no `arrival_time` column, and rows are appended to it without one.
_HEADER_WITHOUT_ARRIVALS = f"{','.join(COLUMNS[:-1])}\n".encode()
_GAP_WIDTH = 9
# 128 MiB of token ids.
_REMEMBERED_TOKENS = 16 * 2**20


class RoundFile:
    """Appends rows with a blank gap, which is filled in place when the session comes back.

    So the file is valid at every moment, and a server that is killed loses no round.
    """

    def __init__(self, path: str) -> None:
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o666)
        except OSError as error:
            raise _cannot_append(path, error.strerror) from None
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._end = os.fstat(self._file).st_size
            start = os.pread(self._file, len(_HEADER), 0)
            self._has_arrivals = not start.startswith(_HEADER_WITHOUT_ARRIVALS)
            if not self._end:
                self._append(_HEADER)
            elif not start.startswith((_HEADER, _HEADER_WITHOUT_ARRIVALS)):
                raise FileExistsError(0, "it holds something other than a recording")
            elif os.pread(self._file, 1, self._end - 1) != b"\n":
                self._append(b"\n")
        except OSError as error:
            self.close()
            is_locked = isinstance(error, BlockingIOError)
            cause = "another server is using it" if is_locked else error.strerror
            raise _cannot_append(path, cause) from None

    def add_round(self, cells: tuple[object, ...], tool: str, arrived_ms: float) -> int:
        """Appends a row, and returns the file offset of its gap."""
        start, line = f"{','.join(map(str, cells))},".encode(), io.StringIO()
        rest = [" " * _GAP_WIDTH, guarded(tool), *[round(arrived_ms)] * self._has_arrivals]
        csv.writer(line, lineterminator="\n").writerow(rest)
        gap_at = self._end + len(start)
        self._append(start + line.getvalue().encode())
        return gap_at

    def set_gap(self, gap_at: int, gap_ms: float) -> None:
        gap = min(max(0, round(gap_ms)), 10**_GAP_WIDTH - 1)
        os.pwrite(self._file, f"{gap:>{_GAP_WIDTH}}".encode(), gap_at)

    def close(self) -> None:
        os.close(self._file)

    def _append(self, data: bytes) -> None:
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(self._file, data[written:], self._end + written)
        except OSError:
            # Half a row would make the whole file unreadable.
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, self._end)
            raise
        self._end += written


def _cannot_append(path: str, cause: str | None) -> StartupError:
    return StartupError(f"--coda-record cannot append to {path}: {cause}. Name another file.")


class Round(NamedTuple):
    prompt: array[int]
    reply: array[int]
    namespace: Hashable
    arrived_ms: float
    ended_ms: float
    waits_on: str
    client_id: int | None = None


@dataclass
class _RecordedSession:
    name: str
    rounds: int = 0
    gap_at: int = 0


class RoundLog:
    def __init__(self, file: RoundFile, epoch_ms: float = 0.0) -> None:
        """`epoch_ms` is the Unix time at which the rounds' clock read 0."""
        self._file, self._epoch_ms = file, epoch_ms
        self._sessions = SessionTable(max_tokens=_REMEMBERED_TOKENS)
        self._recorded: WeakKeyDictionary[Session, _RecordedSession] = WeakKeyDictionary()
        # A later server may append to the same file.
        run = secrets.token_hex(4)
        self._names = (f"{run}-{number}" for number in itertools.count())

    def add(self, round_: Round) -> None:
        """Records a round. Rounds must be added in the order in which they ended."""
        prompt, sessions = round_.prompt, self._sessions
        arrival = sessions.arrive(prompt, round_.namespace, round_.arrived_ms, round_.client_id)
        session, found, earlier, prefix = arrival.session, arrival.found, None, 0
        if found and found.is_same_session:
            # At least one token is always computed.
            earlier, prefix = found.session, min(found.shared, len(prompt) - 1)
            gap_ms = round_.arrived_ms - earlier.idle_since_ms
            self._file.set_gap(self._recorded[earlier].gap_at, gap_ms)
        sessions.leave(session, round_.reply, round_.waits_on, round_.ended_ms)
        if session not in self._recorded:
            # A rewritten history has a new record in the table, and is the same session.
            recorded = self._recorded[earlier] if earlier else _RecordedSession(next(self._names))
            self._recorded[session] = recorded
        recorded = self._recorded[session]
        cells = recorded.name, recorded.rounds, len(prompt) - prefix, len(round_.reply), prefix
        tool = "" if round_.waits_on == UNKNOWN else round_.waits_on
        recorded.gap_at = self._file.add_round(cells, tool, round_.arrived_ms + self._epoch_ms)
        recorded.rounds += 1
