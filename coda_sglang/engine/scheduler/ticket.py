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
    """Each value is immutable, and only its owner replaces it. To `policy/` it is a `Candidate`."""

    # The ledger owns these.
    session: Session
    task: Task
    log: RequestLog
    sender: Sender
    facts: Facts
    # The mode clock's reading when it came, and what that clock said when its wait ended.
    mode_reading_ms: float
    waited_enabled: bool | None = None
    state: State = State.QUEUED
    progress: Progress = field(default_factory=Progress)
    # `Prices` owns these.
    match: Match | None = None
    price: Price = field(default_factory=Price)
    # The fetcher owns this.
    fetch: Fetch = field(default_factory=Fetch)
