"""Feeds the working set what a worker sees, and parks and seats requests as it says."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from coda_sglang.engine.cache import CacheReader
from coda_sglang.engine.ticket import Ticket
from coda_sglang.policy.cost import CostModel
from coda_sglang.policy.sessions import SessionTable
from coda_sglang.policy.working_set import Demand, Parked, WorkingSet

_UPDATE_MS = 250.0
# With overlap scheduling, a prefill's time shows in the step after it.
_SETTLING_STEPS = 2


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
        self._decode_streak = 0
        self._tick = (0.0, 0)

    def time_step(self, was_decode: bool, running: Collection[Ticket], now_ms: float) -> None:
        """The shared clock moves in ticks, so steps are timed from one tick to the next."""
        self._decode_streak = self._decode_streak + 1 if was_decode else 0
        tick_ms, streak_at_tick = self._tick
        if not was_decode:
            self._tick = now_ms, 0
        elif now_ms > tick_ms:
            if streak_at_tick >= _SETTLING_STEPS and running:
                step_ms = (now_ms - tick_ms) / (self._decode_streak - streak_at_tick)
                held_tokens = self._cache.fingerprint().locked_tokens
                self.working_set.observe_step(demand_of(running), step_ms, held_tokens)
            self._tick = now_ms, self._decode_streak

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
        lost = max(0.0, 1 - self._cache.capacity_tokens / wanted_tokens)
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
