"""What a request waits for, and its account of that."""

from __future__ import annotations

from dataclasses import dataclass, field

from coda_sglang.policy.admission.candidate import Candidate
from coda_sglang.policy.admission.plan import RECHECK_MS, Situation, has_memory

REASONS = "parked", "memory", "fetch", "prefill", "batch", "queue"
PARKED, MEMORY, FETCH, PREFILL, BATCH, QUEUE = REASONS


def why_waiting(situation: Situation, candidate: Candidate, has_slot: bool) -> str:
    """For a request that this pass does not admit."""
    if candidate.is_parked and not candidate.is_due:
        return PARKED
    if candidate.awaits_fetch or candidate.is_loading:
        return FETCH
    was_refused = situation.now_ms - candidate.refused_ms <= 2 * RECHECK_MS
    if was_refused or not (has_memory(candidate, situation.room) and candidate.has_adapter):
        return MEMORY
    return PREFILL if has_slot and situation.affords(candidate, ()) else BATCH


@dataclass(slots=True)
class Waits:
    since_ms: float
    # None while the request is not waiting.
    reason: str | None = None
    _ended_ms: dict[str, float] = field(default_factory=dict)

    def switch(self, reason: str | None, now_ms: float) -> None:
        if reason != self.reason:
            self._ended_ms, self.reason, self.since_ms = self.by_reason(now_ms), reason, now_ms

    def by_reason(self, now_ms: float) -> dict[str, float]:
        if self.reason is None:
            return self._ended_ms
        so_far_ms = self._ended_ms.get(self.reason, 0.0) + now_ms - self.since_ms
        return self._ended_ms | {self.reason: so_far_ms}
