"""Coda's state for one request, kept on it as `req.coda`."""

from __future__ import annotations

from dataclasses import dataclass, field

from coda_sglang.policy.admission.candidate import Candidate
from coda_sglang.policy.cost import Residency
from coda_sglang.policy.sessions.table import Session


@dataclass(slots=True, eq=False, kw_only=True)
class Ticket(Candidate):
    issuer: object
    session: Session
    residency: Residency = field(default_factory=Residency)
