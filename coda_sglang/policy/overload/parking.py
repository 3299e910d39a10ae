"""Overload control: park whoever has least to lose. This is not in the paper.

A cold request waits at the door. Under lasting overload, so does one that would be late whatever
happened. They wait up to a bound, as far as a budget allows, and the rest go on time.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from coda_sglang.policy.admission.candidate import C, Candidate, by_priority_and_age
from coda_sglang.policy.admission.plan import Affords
from coda_sglang.policy.admission.state import State
from coda_sglang.policy.admission.users import heavy_users
from coda_sglang.policy.overload.control import Moment
from coda_sglang.policy.overload.door import Door
from coda_sglang.policy.overload.gauge import Gauge
from coda_sglang.policy.overload.line import Refill, WaitForecast, due_in
from coda_sglang.policy.overload.pacing import Pace
from coda_sglang.policy.overload.rules import Rules
from coda_sglang.policy.overload.traffic import Traffic, demand_of


@dataclass
class Parking:
    rules: Rules
    door: Door
    # What it takes to get a whole context back from the store. With no store, nothing.
    refill_ms: Refill
    is_on = True
    _forecast: WaitForecast = field(default_factory=WaitForecast)
    _reviewed_ms: float | None = None
    _anyone_parked: bool = False
    # The share of the present requests' KV that the cache cannot hold.
    _lost_share: float = 0.0
    # Until then, heavy users take the long wait, because a light one has had to.
    _crowded_until_ms: float = -math.inf

    @property
    def gauge(self) -> Gauge:
        return self.door.gauge

    @property
    def traffic(self) -> Traffic:
        return self.door.gauge.traffic

    @property
    def engaged(self) -> bool:
        return self._parks_the_late or self._anyone_parked

    @property
    def _keeps_pace(self) -> bool:
        """A smaller batch costs output, so only if a full one would make a typical reply late."""
        traffic, target = self.traffic, self.rules.target
        is_too_slow = traffic.reply_ms > traffic.reply_tokens * target.token_ms + target.grace_ms
        return self._parks_the_late and self.gauge.can_keep_pace and is_too_slow

    @property
    def average_load(self) -> float:
        return self.gauge.average_load

    @property
    def expected_wait_ms(self) -> float:
        return self._forecast.wait_ms

    def review(
        self, running: Collection[C], waiting: Collection[C], now_ms: float
    ) -> dict[C, State]:
        elapsed_ms = 0.0 if self._reviewed_ms is None else now_ms - self._reviewed_ms
        self._reviewed_ms, rules = now_ms, self.rules
        self._measure(running, waiting, elapsed_ms)
        due_of = partial(
            due_in, traffic=self.traffic, refill_ms=self._lost_ms, rules=rules, now_ms=now_ms
        )
        cold = self.door.review(running, waiting, due_of, rules, now_ms)
        states = dict.fromkeys(waiting, State.QUEUED) | dict.fromkeys(cold, State.COLD)
        inside = [c for c in waiting if states[c] is State.QUEUED and not c.fetch.is_called]
        line = sorted(self._late(running, inside, now_ms), key=by_priority_and_age)
        states |= dict.fromkeys(line, State.LATE) | dict.fromkeys(due_of(line), State.DUE)
        if first := next((c for c in line if states[c] is State.LATE), None):
            states[first] = State.NEXT
        if not rules.is_firm:
            # A cold prefill is long. Once it has begun, it takes only what the replies can spare.
            states |= {
                c: State.YIELDING for c in running if c.state.is_due and self.door.is_cold(c)
            }
        self._anyone_parked = bool(cold or line)
        self._forecast.update([*cold, *line], sum(c.price.cost_ms for c in cold), rules, elapsed_ms)
        return states

    def affords(self, running: Collection[C], offered: Collection[C], moment: Moment) -> Affords:
        pace = Pace(
            running, offered, self.traffic, self.rules, moment, limits_batch=self._keeps_pace
        )

        def affords(request: Candidate, beside: Sequence[Candidate]) -> bool:
            # A fresh price may show that it has turned cold since the last review.
            return not self.door.holds(request) and (
                not self.rules.target.token_ms or pace.affords(request, beside)
            )

        return affords

    def spare_ms(self, running: Collection[C], moment: Moment) -> float:
        pace = Pace(running, (), self.traffic, self.rules, moment, limits_batch=False)
        return pace.spare_ms if self.rules.target.token_ms else math.inf

    def follow(self, rules: Rules) -> None:
        self.rules = rules

    def hit_densities(self, parked: Iterable[C], now_ms: float) -> dict[C, float]:
        """With a store, losing its KV costs a fetch, and it is needed by the bound.

        Without one, it goes before any session that the door counts as resident. It is late
        already, while that session's next request need not be.
        """
        if self.door.is_needed:
            return dict.fromkeys(parked, 1 / self.door.horizon_ms)
        bound_ms = self.rules.bound_ms
        return {c: 1 / max(1.0, c.facts.ready_ms + bound_ms - now_ms) for c in parked}

    @property
    def _parks_the_late(self) -> bool:
        helps = self.traffic.has_sessions and (self.gauge.can_keep_pace or self._lost_share > 0)
        return self.gauge.is_overloaded and helps

    def _measure(self, running: Collection[C], waiting: Collection[C], elapsed_ms: float) -> None:
        # Whoever waits at the door is no load on the worker.
        everyone = demand_of([*running, *(c for c in waiting if c.state is not State.COLD)])
        self.gauge.update(everyone, demand_of(running), self.rules.target.token_ms, elapsed_ms)
        self.door.earn(elapsed_ms, self.rules)
        wanted = everyone.requests, self.traffic.distinct_tokens(everyone)
        kept = (
            held / max(1.0, asked) for held, asked in zip(self.door.capacity, wanted, strict=True)
        )
        self._lost_share = 1 - min(1, *kept)

    def _lost_ms(self, context_tokens: int) -> tuple[float, float]:
        device_ms, store_ms = self.refill_ms(context_tokens) if self._lost_share else (0, 0)
        return self._lost_share * device_ms, self._lost_share * store_ms

    def _late(self, running: Collection[C], inside: Collection[C], now_ms: float) -> list[C]:
        """A request that has been parked stays in the line until it starts."""
        if not self._parks_the_late:
            return [request for request in inside if request.state.is_parked]
        heavy, target = heavy_users([*running, *inside]), self.rules.target
        crowding = heavy if now_ms < self._crowded_until_ms else set()
        late = [
            request
            for request in inside
            if request.state.is_parked
            or (
                not self.traffic.is_light(request)
                and (request.facts.user in crowding or target.is_out_of_reach(request, now_ms))
            )
        ]
        if any(request.facts.user not in heavy for request in late):
            self._crowded_until_ms = now_ms + self.rules.bound_ms
        return late
