"""Holds cold requests back until the worker can take their sessions in.

A request is cold if its session is new, or has lost its KV. Bringing it into a full cache evicts a
session that then comes back cold, so a worker that lets everyone in does little but prefill.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from coda_sglang.policy.admission.candidate import Candidate, State
from coda_sglang.policy.admission.rules import Rules
from coda_sglang.policy.admission.traffic import Demand, Traffic, demand_of
from coda_sglang.policy.sessions.footprint import Footprint
from coda_sglang.policy.sessions.table import SessionTable

# Keeping KV for as long as it takes to compute the whole cache costs as much as losing it. It is
# kept for this many times that, since a session that has lost it must also wait here.
_HORIZON_REFILLS = 3
# The device goes on during a fetch, so only this share of its time draws on the budget. So the
# default budget runs out before the requests that are due take all of the store's time.
_FETCH_SHARE = 0.1


@dataclass
class Door:
    traffic: Traffic
    sessions: SessionTable
    # What the device and the host tier hold, in a hybrid's states and in tokens.
    capacity: Demand
    prefill_ms: Callable[[int], float]
    has_store: bool = False
    # The budget is a token bucket. This is what has been drawn from it and not yet refilled.
    _spent_ms: float = 0.0
    # The bucket's size: the time that it takes to compute the whole cache.
    _whole_cache_ms: float = math.inf
    _refilled_ms: float = 0.0
    _busy_ms: float = -math.inf
    # Those that have been let in and still wait, with what each has drawn.
    _let_in: dict[Candidate, float] = field(default_factory=dict)

    def is_cold(self, request: Candidate) -> bool:
        """One that has been let in, or has started before, counts as resident."""
        return (
            request.price.missing_tokens > self.traffic.light_tokens
            and request not in self._let_in
            and request.progress.admitted_ms is None
            and not request.fetch.is_called
        )

    def holds(self, request: Candidate) -> bool:
        """A store keeps what the cache evicts, so with one all pass while the budget lasts.

        After that a fetch still passes, since the store's own line limits those.
        """
        has_budget = self._spent_ms < self._whole_cache_ms
        is_open = self.has_store and (has_budget or request.price.fetch_ms > 0)
        return not is_open and self.capacity.tokens > 0 and self.is_cold(request)

    def refill(
        self, rules: Rules, batch: Demand, waiting: Iterable[Candidate], now_ms: float
    ) -> None:
        traffic, share = self.traffic, rules.budget
        context = max(1, round(traffic.context_tokens))
        sessions = min(self.capacity.requests, self.capacity.tokens / context)
        self._whole_cache_ms = max(1.0, sessions * self.prefill_ms(context))
        line_ms = sum(now_ms - c.facts.ready_ms for c in waiting if self.is_cold(c))
        if rules.target.token_ms and line_ms < self._whole_cache_ms:
            # While the line clears, the worker copes. It may use all the time that replies spare.
            share = max(share, 1 - traffic.token_ms(batch) / rules.target.token_ms)
        self._spent_ms = max(0.0, self._spent_ms - share * (now_ms - self._refilled_ms))
        self._refilled_ms, self._busy_ms = now_ms, now_ms if batch.requests else self._busy_ms
        for request, drawn_ms in list(self._let_in.items()):
            if not (request.state.is_parked or request.state is State.QUEUED):
                del self._let_in[request]
            elif _draw_ms(request) > drawn_ms:
                # Its fetch has failed, so it pays for its prefill too.
                self._spent_ms += _draw_ms(request) - drawn_ms
                self._let_in[request] = _draw_ms(request)

    def charge(self, request: Candidate, budget: float) -> bool:
        """Lets a request in on the budget, if any is left. Any balance pays for one request."""
        if budget >= 1:
            self._let_in[request] = math.inf
        elif self._spent_ms < self._whole_cache_ms:
            self._let_in[request] = _draw_ms(request)
            self._spent_ms += _draw_ms(request)
        return request in self._let_in

    def admits(
        self,
        request: Candidate,
        rules: Rules,
        running: Collection[Candidate],
        waiting: Collection[Candidate],
        now_ms: float,
    ) -> bool:
        """Lets a request in if the worker is idle, or has room, or else on the budget."""
        has_rested = not running and now_ms - self._busy_ms >= rules.idle_after_ms
        is_idle = has_rested and all(map(self.is_cold, waiting))
        if is_idle or self._has_room(request, rules, (*running, *waiting), now_ms):
            self._let_in[request] = math.inf
            return True
        # A budget of 1 has no end, so it pays only for those that are due.
        return rules.minds_waits and rules.budget < 1 and self.charge(request, rules.budget)

    def _has_room(
        self, request: Candidate, rules: Rules, present: Iterable[Candidate], now_ms: float
    ) -> bool:
        """Whether it fits beside the requests that have their KV and the sessions due back soon.

        Those of a lower priority do not count, since they are evicted first.
        """
        priority, horizon_ms = request.facts.priority, _HORIZON_REFILLS * self._whole_cache_ms
        inside = [c for c in present if c.facts.priority >= priority and not self.is_cold(c)]
        # A worker that can already fill its batch would only pay for one more session's prefill.
        if self.traffic.token_ms(demand_of(inside)) > self.traffic.step_limit_ms(rules.target):
            return False
        residents: list[Sequence[int]] = [c.facts.blocks for c in inside]
        residents += (
            session.blocks
            for session, density in self.sessions.hit_densities(now_ms).items()
            if session.priority >= priority and density * horizon_ms > 1 and session.waits_on
        )
        taken = Footprint.of([*residents, request.facts.blocks])
        # Sessions grow, and in time push one out. Its place is left free for the rest to grow into.
        tokens = len(taken.blocks) * self.sessions.block_tokens + self.traffic.context_tokens
        return taken.prompts <= self.capacity.requests and tokens <= self.capacity.tokens


def _draw_ms(request: Candidate) -> float:
    return request.price.cost_ms - (1 - _FETCH_SHARE) * request.price.fetch_ms
