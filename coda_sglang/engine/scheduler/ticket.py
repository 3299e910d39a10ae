"""Coda's state for one request, kept on it as `req.coda`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from coda_sglang.engine.scheduler.stories import Story
from coda_sglang.policy.admission.candidate import Candidate
from coda_sglang.policy.cost import Residency
from coda_sglang.policy.sessions.table import Session


@dataclass(slots=True, eq=False, kw_only=True)
class Ticket(Candidate):
    issuer: object
    session: Session
    story: Story
    # Of its prompt, what an earlier turn had KV for.
    repeated_tokens: int = 0
    # Of its prompt, what the cache would have if its session were resident.
    history_tokens: int = 0
    is_continuation: bool = False
    # How far its prefill had come when it was last set aside.
    set_aside_tokens: int = 0
    residency: Residency = field(default_factory=Residency)
    # Until the store is asked, what an earlier turn computed is taken to be in it.
    stored_tokens: int = 0
    fetches: int = 0
    fetch_began_ms: float | None = None
    # What the cache held of it when its last fetch began, and when that ended.
    held_before_fetch: int = 0
    fetched_tokens: float = math.inf
    was_parked: bool = False
