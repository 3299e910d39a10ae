"""Why a request is waiting, and how long it has waited for each reason."""

from __future__ import annotations

from dataclasses import dataclass, field

from coda_sglang.policy.admission.candidate import Candidate
from coda_sglang.policy.admission.fetch import Stage
from coda_sglang.policy.admission.plan import RECHECK_MS, Situation, has_memory

REASONS = "parked", "memory", "fetch", "prefill", "batch", "queue", "peer"
PARKED, MEMORY, FETCH, PREFILL, BATCH, QUEUE, PEER = REASONS
_BY_STAGE = {Stage.NO_ROOM: MEMORY, Stage.UNCALLED: PREFILL, Stage.CALLED: PEER}


def why_waiting(situation: Situation, candidate: Candidate) -> str:
    """Returns one of `REASONS` for a request that this pass does not admit."""
    if candidate.state.is_parked and not (candidate.progress.is_due or candidate.price.is_loading):
        return PARKED
    if candidate.fetch.stage in _BY_STAGE:
        return _BY_STAGE[candidate.fetch.stage]
    if candidate.fetch.is_awaited or candidate.price.is_loading:
        return FETCH
    was_refused = situation.now_ms - candidate.progress.refused_ms <= 2 * RECHECK_MS
    has_room = has_memory(candidate, situation.room) and candidate not in situation.without_adapter
    if was_refused or not has_room:
        return MEMORY
    return PREFILL if situation.has_slot and not candidate.state.is_parked else BATCH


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
