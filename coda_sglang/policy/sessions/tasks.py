"""Finds a request's task: its agent's requests from one prompt of its person to the next."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from coda_sglang.policy.sessions.ids import ClientIds, Speaker
from coda_sglang.policy.sessions.session import Session, Task
from coda_sglang.policy.sessions.table import MAX_SESSIONS, Arrival
from coda_sglang.policy.sessions.tool_calls import PERSON, UNKNOWN


@dataclass
class Tasks:
    # Tasks by the id that their client sent, oldest first.
    _by_id: dict[int, Task] = field(default_factory=dict)

    def join(
        self, arrival: Arrival, ids: ClientIds, sessions: Iterable[Session], now_ms: float
    ) -> Task:
        """Assigns the request's session to the task that it continues, or to a new one."""
        session, last = arrival.session, arrival.last
        # If there is no `last` and the session already has a task, the request repeats its prompt.
        own, task = (last or session).task, self._by_id.get(ids.task or 0)
        if task is None and ids.speaker in (Speaker.AGENT, Speaker.OPENING):
            task = own or _latest_of_client(sessions, ids.session)
        elif task is None and ids.task is None and not (last and _has_ended(last, ids, now_ms)):
            task = own
        session.is_sub_agent = task is not None and (own is None or (last or session).is_sub_agent)
        session.task = task = task or Task(began_ms=now_ms)
        session.has_readable_calls |= ids.speaker is not None or bool(
            last and last.has_readable_calls
        )
        if ids.task is not None:
            self._by_id[ids.task] = task
            if len(self._by_id) > MAX_SESSIONS:
                del self._by_id[next(iter(self._by_id))]
        return task


def _has_ended(last: Session, ids: ClientIds, now_ms: float) -> bool:
    """Whether a person has spoken since the session's last reply."""
    if ids.speaker == Speaker.PERSON:
        return True
    if last.waits_on not in (PERSON, UNKNOWN) or last.task is None:
        return False
    # An agent may write tool calls in a form that no parser knows. Then the idle time decides: a
    # person takes longer to answer than a request's allowance, and most tools do not.
    is_sure = last.waits_on == PERSON and last.has_readable_calls
    mean_allowance_ms = last.task.allowed_ms / max(1, last.task.requests)
    return is_sure or now_ms - last.idle_since_ms > mean_allowance_ms


def _latest_of_client(sessions: Iterable[Session], client_id: int | None) -> Task | None:
    """Returns the latest task under a session id, for a sub-agent or a compacted history."""
    agents = [s for s in sessions if s.client_id == client_id and s.has_readable_calls and s.task]
    return agents[-1].task if agents and client_id is not None else None
