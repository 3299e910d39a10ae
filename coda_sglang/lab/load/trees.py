"""Schedules the requests that follow a reply, in sessions that start and wait for sub-agents."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from coda_sglang.lab.load.workload import SessionInstance


class Due(NamedTuple):
    at_s: float
    session: SessionInstance
    round_index: int


@dataclass(slots=True)
class _Wait:
    """A parent's next request, which is sent once the sub-agents that it waits for have ended."""

    request: Due
    children: int


class _Running(NamedTuple):
    """A sub-agent that has been started and has not ended."""

    root: SessionInstance
    parent: SessionInstance
    resume_after_s: float | None


class Trees:
    def __init__(self) -> None:
        self._running: dict[SessionInstance, _Running] = {}
        self._waits: dict[SessionInstance, _Wait] = {}
        # By root: sub-agents started minus sessions ended. It reaches -1 when the whole tree ends.
        self._balance: Counter[SessionInstance] = Counter()

    def parent_number(self, session: SessionInstance) -> int | None:
        return self._running[session].parent.number if session in self._running else None

    def after_reply(self, session: SessionInstance, index: int, now_s: float) -> list[Due]:
        root = self._running[session].root if session in self._running else session
        due, awaited = [], 0
        for link, child in session.sub_agents.pop(index, ()):
            child.seat = session.seat
            self._running[child] = _Running(root, session, link.resume_after_s)
            self._balance[root] += 1
            awaited += link.resume_after_s is not None
            due.append(Due(now_s + link.start_after_s, child, 0))
        if index + 1 == len(session.rounds):
            return due
        if not awaited:
            return [*due, Due(now_s + session.rounds[index].gap_s, session, index + 1)]
        # The logged gap is ignored: it was the sub-agents' run time, which depends on the server.
        self._waits[session] = _Wait(Due(now_s, session, index + 1), awaited)
        return due

    def after_end(self, session: SessionInstance, now_s: float) -> tuple[list[Due], bool]:
        """Returns the parent's next request if it is ready, and whether the whole tree ended."""
        root, parent, resume_after_s = self._running.pop(session, (session, session, None))
        due = []
        if resume_after_s is not None and (wait := self._waits.get(parent)):
            at_s = max(wait.request.at_s, now_s + resume_after_s)
            wait.request, wait.children = wait.request._replace(at_s=at_s), wait.children - 1
            if not wait.children:
                due.append(self._waits.pop(parent).request)
        self._balance[root] -= 1
        if has_ended := self._balance[root] < 0:
            del self._balance[root]
        return due, has_ended
