"""Coda's record of one request."""

from __future__ import annotations

from dataclasses import dataclass, field

from coda_sglang.engine.observe.request_log import RequestLog
from coda_sglang.engine.scheduler.cache import Match
from coda_sglang.http.client_ids import Sender
from coda_sglang.policy.admission.candidate import Facts, Price, Progress, State
from coda_sglang.policy.admission.fetch import Fetch
from coda_sglang.policy.sessions.session import Session, Task


@dataclass(slots=True, eq=False)
class Ticket:
    """Only a field's owner replaces it. `policy/` reads a ticket as a read-only `Candidate`."""

    # The ledger owns these.
    session: Session
    task: Task
    log: RequestLog
    sender: Sender
    facts: Facts
    # The `ModeClock` reading on arrival, and whether Coda was enabled for most of the wait.
    mode_reading_ms: float
    waited_enabled: bool | None = None
    state: State = State.QUEUED
    progress: Progress = field(default_factory=Progress)
    # `Prices` owns these.
    match: Match | None = None
    price: Price = field(default_factory=Price)
    # The fetcher owns this.
    fetch: Fetch = field(default_factory=Fetch)
