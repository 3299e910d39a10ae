"""Overload control by a working set: tells it who is here, and who is expected back."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from coda_sglang.policy.admission.candidate import C, Candidate, by_age
from coda_sglang.policy.cost import CostModel
from coda_sglang.policy.overload.traffic import Demand, demand_of
from coda_sglang.policy.overload.working_set import Parked, WorkingSet
from coda_sglang.policy.sessions.table import SessionTable

_UPDATE_MS = 250.0


@dataclass
class Rotation:
    working_set: WorkingSet
    sessions: SessionTable
    costs: CostModel
    # What the cache's tiers hold, in tokens and in a hybrid's states.
    capacity: Demand
    reason_off: None = None
    _everyone = Demand()
    _updated_ms = 0.0

    @property
    def engaged(self) -> bool:
        return self.working_set.engaged

    @property
    def average_load(self) -> float:
        return self.working_set.average_load

    def parks(self, arriving: Candidate, others: Iterable[Candidate]) -> bool:
        seated = (c for c in others if not c.is_parked)
        return self.engaged and self.working_set.parks(demand_of(seated), arriving.context_tokens)

    def releases(
        self, running: Collection[C], waiting: Collection[C], now_ms: float, anyone_left: bool
    ) -> list[C]:
        if not anyone_left and now_ms - self._updated_ms < _UPDATE_MS:
            return []
        self.working_set.update(self._everyone, now_ms)
        self._everyone, self._updated_ms = demand_of((*running, *waiting)), now_ms
        parked = sorted((c for c in waiting if c.is_parked), key=by_age)
        queued = [c for c in waiting if not c.is_parked]
        distinct = self.working_set.traffic.distinct_tokens(self._everyone)
        lost = lost_share(self._everyone._replace(tokens=distinct), self.capacity)
        count = self.working_set.seats(
            [as_parked(c, lost, self.costs) for c in parked],
            demand_of((*running, *queued)),
            returning(self.sessions, now_ms, self.working_set.reply_ms) if parked else Demand(),
            [c.cost_ms for c in queued],
            now_ms,
        )
        return parked[:count]


def lost_share(wanted: Demand, capacity: Demand) -> float:
    return 1 - min(
        1, *(held / max(1.0, asked) for held, asked in zip(capacity, wanted, strict=True))
    )


def as_parked(request: Candidate, lost: float, costs: CostModel) -> Parked:
    """A parked request is not matched again. What the tiers cannot hold is taken as lost."""
    again_ms = lost * costs.prefill_ms(request.context_tokens, 0)
    return Parked(request.ready_ms, request.context_tokens, max(request.cost_ms, again_ms))


def returning(sessions: SessionTable, now_ms: float, within_ms: float) -> Demand:
    expected = Demand()
    for session in sessions:
        if not session.open_requests:
            chance = sessions.return_chance(session, now_ms, within_ms)
            expected = expected.plus(chance * len(session.tokens), chance)
    return expected
