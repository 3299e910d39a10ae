"""Overload control: serve a working set at full speed and rotate it, and park the rest.

This is not in the paper. With long contexts a larger batch adds little throughput and slows
every token, so under overload it is better that a few requests wait long than that all run late.
A load of 1 is the most that the worker serves well.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from coda_sglang.policy.overload.traffic import Demand, Traffic

# The set is never so small that decoding falls under this share of a full device's rate.
# A bound on waits is kept with throughput, so without one the set may be smaller.
EFFICIENCY, UNBOUNDED_EFFICIENCY = 0.92, 0.9
# An arrival is parked if it would take the load above this. The slack saves needless swaps,
# so there is none when a parked request is about to need a seat anyway.
PARK_LOAD = 1.45
# Thresholds on the average load of everyone, parked or not. The cap on each reading keeps a
# short burst, however large, from engaging it.
ENGAGE_LOAD, RELEASE_LOAD, _LOAD_CAP = 1.9, 1.0, 3.0
# A smaller surplus of requests clears by itself sooner than parking would pay off.
_LEAST_SURPLUS = 5
_AVERAGING_MS = 60_000.0
# With no other reason to seat anyone, one is seated this often.
ROTATION_MS = 80_000.0
# The share of the bound on a parked wait that is kept for surprises.
_DEADLINE_MARGIN = 0.1


class Parked(NamedTuple):
    ready_ms: float
    context_tokens: int
    cost_ms: float


class WorkingSet:
    def __init__(self, traffic: Traffic, *, target_token_ms: float, max_park_ms: float) -> None:
        self.traffic = traffic
        self.target_token_ms = target_token_ms
        self.max_park_ms = max_park_ms or math.inf
        self._efficiency = EFFICIENCY if max_park_ms else UNBOUNDED_EFFICIENCY
        self.engaged = False
        self.average_load = 0.0
        # The step time that a load of 1 stands for.
        self.step_budget_ms = target_token_ms
        self._updated_ms: float | None = None
        self._seated_ms = 0.0
        self._is_pressed = False

    @property
    def reply_ms(self) -> float:
        """How long a typical reply takes to write at a load of 1."""
        return max(1.0, self.traffic.reply_tokens) * self.step_budget_ms

    def load(self, demand: Demand) -> float:
        return max(
            self.traffic.token_ms(*demand) / self.step_budget_ms if demand.requests else 0.0,
            self.traffic.distinct_tokens(demand) / self.traffic.device_tokens,
            demand.requests / self.traffic.request_slots,
        )

    def update(self, everyone: Demand, now_ms: float) -> None:
        """Size the set, and engage or let go. `everyone` has held since the last update."""
        self.step_budget_ms = max(self.target_token_ms, self._efficient_step_ms())
        elapsed_ms = 0.0 if self._updated_ms is None else now_ms - self._updated_ms
        self._updated_ms = now_ms
        load = min(self.load(everyone), everyone.requests, _LOAD_CAP)
        if load > 1 and everyone.requests * (1 - 1 / load) < _LEAST_SURPLUS:
            load = min(load, (ENGAGE_LOAD + RELEASE_LOAD) / 2)
        self.average_load += (load - self.average_load) * -math.expm1(-elapsed_ms / _AVERAGING_MS)
        self.engaged = self.average_load > (RELEASE_LOAD if self.engaged else ENGAGE_LOAD)

    def parks(self, seated: Demand, context_tokens: int) -> bool:
        """Whether an arriving request is parked, given those running or about to."""
        return (
            self.engaged
            and seated.requests > 0
            and context_tokens > self.traffic.light_tokens
            and self.load(seated.plus(context_tokens)) > (1 if self._is_pressed else PARK_LOAD)
        )

    def seats(
        self,
        parked: Sequence[Parked],
        seated: Demand,
        returning: Demand,
        backlog_ms: Sequence[float],
        now_ms: float,
    ) -> int:
        """How many of `parked`, which is oldest first, to seat now.

        `returning` is what idle sessions are expected to bring back soon, and `backlog_ms` the
        cost of each seated request that has not started.
        """
        if not self.engaged or not parked:
            self._seated_ms, self._is_pressed = now_ms, False
            return len(parked)
        self._is_pressed = self._is_due(parked, backlog_ms, now_ms + self.reply_ms)
        count, expected = 0, seated.plus(returning.tokens, returning.requests)
        for request in parked:
            expected = expected.plus(request.context_tokens)
            if self.load(expected) > 1:
                break
            count += 1
        if not seated.requests or self._is_due(parked, backlog_ms, now_ms):
            count = max(count, 1)
        if count:
            self._seated_ms = now_ms
        return count

    def _is_due(self, parked: Sequence[Parked], backlog_ms: Sequence[float], now_ms: float) -> bool:
        """Whether the oldest must be seated: by rotation, or for all to start within the bound."""
        if now_ms - self._seated_ms >= ROTATION_MS:
            return True
        turn_ms = self.traffic.turn_ms
        start_ms = now_ms + sum(backlog_ms) + len(backlog_ms) * turn_ms
        for request in parked:
            start_ms += request.cost_ms
            if start_ms - request.ready_ms >= self.max_park_ms * (1 - _DEADLINE_MARGIN):
                return True
            start_ms += turn_ms
        return False

    def _efficient_step_ms(self) -> float:
        full = self.traffic.full_batch()
        context = full.tokens / full.requests
        least_rate = self._efficiency * full.requests / self.traffic.token_ms(*full)
        low, high = 1.0, full.requests
        while high - low > 0.01 * high:
            middle = (low + high) / 2
            if middle / self.traffic.token_ms(middle, middle * context) >= least_rate:
                high = middle
            else:
                low = middle
        return self.traffic.token_ms(high, high * context)
