"""Feeds the working set what a worker sees, and parks and seats requests as it says."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.cost import CostModel
from coda_sglang.policy.overload.working_set import Demand, Parked, WorkingSet
from coda_sglang.policy.sessions.table import SessionTable

_UPDATE_MS = 250.0
# With overlap scheduling, a prefill's time shows in the step after it.
_SETTLING_STEPS = 2


class _Tick(NamedTuple):
    at_ms: float
    # The scheduler's count of forward passes, and the length of each running reply.
    steps: int
    written: dict[Ticket, int]


def demand_of(tickets: Iterable[Ticket]) -> Demand:
    contexts = [ticket.context_tokens for ticket in tickets]
    return Demand(len(contexts), sum(contexts))


class OverloadControl:
    def __init__(
        self, working_set: WorkingSet, sessions: SessionTable, costs: CostModel, cache: CacheReader
    ) -> None:
        self.working_set = working_set
        self._sessions = sessions
        self._costs = costs
        self._cache = cache
        self._everyone = Demand()
        self._updated_ms = 0.0
        self._decoding_since = 0
        self._tick = _Tick(0.0, 0, {})

    def time_step(
        self, was_decode: bool, steps: int, running: Mapping[Ticket, Any], now_ms: float
    ) -> None:
        """The shared clock moves in ticks, so steps are timed from one tick to the next."""
        if not was_decode:
            self._decoding_since, self._tick = steps, _Tick(now_ms, steps, {})
        elif now_ms > (tick := self._tick).at_ms:
            written = {ticket: len(req.output_ids) for ticket, req in running.items()}
            gains = [written[t] - before for t, before in tick.written.items() if t in written]
            if tick.steps - self._decoding_since >= _SETTLING_STEPS and gains:
                taken = steps - tick.steps
                self.working_set.observe_step(
                    demand_of(running),
                    (now_ms - tick.at_ms) / taken,
                    self._cache.fingerprint().locked_tokens,
                    tokens_per_step=sum(gains) / len(gains) / taken,
                )
            self._tick = _Tick(now_ms, steps, written)

    def is_due(self, now_ms: float) -> bool:
        return now_ms - self._updated_ms >= _UPDATE_MS

    def rebalance(
        self, running: Collection[Ticket], waiting: Collection[Ticket], now_ms: float
    ) -> bool:
        """Returns whether anyone was seated."""
        working_set = self.working_set
        working_set.update(self._everyone, now_ms)
        self._everyone, self._updated_ms = demand_of((*running, *waiting)), now_ms
        parked = parked_in_order(waiting)
        queued = [ticket for ticket in waiting if not ticket.is_parked]
        count = working_set.seats(
            self._describe(parked),
            demand_of((*running, *queued)),
            self._returning(now_ms) if parked else Demand(),
            [ticket.cost_ms for ticket in queued],
            now_ms,
        )
        for ticket in parked[:count]:
            ticket.is_parked = False
        return count > 0

    def _describe(self, parked: list[Ticket]) -> list[Parked]:
        # A parked request is not matched again. What the tiers cannot hold is taken as lost.
        wanted_tokens = max(1.0, self.working_set.distinct_tokens(self._everyone))
        wanted_states = max(1.0, self._everyone.requests)
        cache = self._cache
        lost = 1 - min(
            1, cache.capacity_tokens / wanted_tokens, cache.capacity_states / wanted_states
        )
        return [
            Parked(
                ticket.ready_ms,
                ticket.context_tokens,
                max(ticket.cost_ms, lost * self._costs.prefill_ms(ticket.context_tokens, 0)),
            )
            for ticket in parked
        ]

    def _returning(self, now_ms: float) -> Demand:
        returning, within_ms = Demand(), self.working_set.reply_ms
        for session in self._sessions:
            if not session.open_requests:
                chance = self._sessions.return_chance(session, now_ms, within_ms)
                returning = returning.plus(chance * len(session.tokens), chance)
        return returning


def parked_in_order(waiting: Iterable[Ticket]) -> list[Ticket]:
    return sorted((t for t in waiting if t.is_parked), key=lambda t: (t.ready_ms, t.arrival))
