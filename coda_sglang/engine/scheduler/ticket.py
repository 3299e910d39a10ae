"""Coda's state for one request, kept on it as `req.coda`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from coda_sglang.policy.admission.order import Candidate
from coda_sglang.policy.cost import Residency
from coda_sglang.policy.sessions.table import Session


@dataclass(slots=True, eq=False, kw_only=True)
class Ticket(Candidate):
    issuer: object
    session: Session
    context_tokens: int
    residency: Residency = field(default_factory=Residency)
    # What SGLang reserves for the reply, unless it can plan around an exact length.
    decode_tokens: int = 0
    has_exact_length: bool = False
    # When SGLang last refused it for memory.
    refused_ms: float = -math.inf
    admitted_ms: float | None = None
    is_parked: bool = False

    @property
    def footprint_tokens(self) -> int:
        return self.context_tokens + self.decode_tokens

    def may_fit(self, room_total: float, room_now: float) -> bool:
        """A necessary condition only: SGLang's adder has the last word."""
        if self.has_exact_length:
            return self.kv_tokens < room_now
        return self.kv_tokens + self.decode_tokens < room_total
