"""Overload control: serve a working set at full speed and rotate it, and park the rest.

This is not in the paper. With long contexts a larger batch adds little throughput and slows
every token, so under overload it is better that a few requests wait long than that all run late.
A load of 1 is the most that the worker serves well.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from coda_sglang.policy.cost import DecodeCost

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
# A request this many times smaller than the mean is light: parking it would free nothing.
_LIGHT_RATIO = 8
_FORGETTING = 0.02


class Demand(NamedTuple):
    requests: float = 0.0
    tokens: float = 0.0

    def plus(self, tokens: float, requests: float = 1.0) -> Demand:
        return Demand(self.requests + requests, self.tokens + tokens)


class Parked(NamedTuple):
    ready_ms: float
    context_tokens: int
    cost_ms: float


@dataclass
class _Mean:
    """A plain mean at first, and then one that forgets."""

    value: float = 0.0
    count: int = 0

    def add(self, sample: float) -> None:
        self.count += 1
        self.value += (sample - self.value) * max(1 / self.count, _FORGETTING)


class WorkingSet:
    def __init__(
        self,
        decode: DecodeCost,
        *,
        device_tokens: int,
        request_slots: int,
        target_token_ms: float,
        max_park_ms: float,
    ) -> None:
        self.decode = decode
        self.device_tokens = device_tokens
        self.request_slots = request_slots
        self.target_token_ms = target_token_ms
        self.max_park_ms = max_park_ms or math.inf
        self._efficiency = EFFICIENCY if max_park_ms else UNBOUNDED_EFFICIENCY
        self.engaged = False
        self.average_load = 0.0
        # The step time that a load of 1 stands for.
        self.step_budget_ms = target_token_ms
        self._context = _Mean()
        # The prefix that requests have in common, which the device holds once.
        self._preamble = _Mean()
        self._reply_tokens = _Mean()
        self._log_slowness = _Mean()
        self._tokens_per_step = _Mean(1.0)
        self._updated_ms: float | None = None
        self._seated_ms = 0.0
        self._is_pressed = False

    def observe_step(
        self, batch: Demand, step_ms: float, held_tokens: float, tokens_per_step: float = 1.0
    ) -> None:
        """The estimate gives a step time's shape, and the clock its scale."""
        self._tokens_per_step.add(tokens_per_step)
        self._log_slowness.add(math.log(step_ms / self.decode.step_ms(*batch)))
        if batch.requests > 1:
            self._preamble.add(max(0.0, batch.tokens - held_tokens) / (batch.requests - 1))

    def observe_arrival(self, context_tokens: int) -> None:
        self._context.add(context_tokens)

    def observe_reply(self, tokens: int) -> None:
        self._reply_tokens.add(tokens)

    @property
    def tokens_per_step(self) -> float:
        """What a decode step adds to each reply: more than one token under speculation."""
        return max(1.0, self._tokens_per_step.value)

    @property
    def reply_ms(self) -> float:
        """How long a typical reply takes to write at a load of 1."""
        return max(1.0, self._reply_tokens.value) * self.step_budget_ms

    @property
    def turn_ms(self) -> float:
        """The worker's time that a typical reply takes up, in a full batch."""
        full = self._full_batch()
        return self._reply_tokens.value * self._token_ms(*full) / full.requests

    def is_light(self, context_tokens: int) -> bool:
        return context_tokens * _LIGHT_RATIO <= self._context.value

    def distinct_tokens(self, demand: Demand) -> float:
        return max(0.0, demand.tokens - self._preamble.value * max(0.0, demand.requests - 1))

    def load(self, demand: Demand) -> float:
        return max(
            self._token_ms(*demand) / self.step_budget_ms if demand.requests else 0.0,
            self.distinct_tokens(demand) / self.device_tokens,
            demand.requests / self.request_slots,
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
            and not self.is_light(context_tokens)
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

    def backfill(self, held_tokens: int, sizes: Sequence[int]) -> int:
        """How many light requests may pass one for which room is being made.

        `held_tokens` is that request's size plus those that have passed it already. As long as
        all of them fit together, it waits only for what was running when it fell overdue.
        """
        room = self.device_tokens - held_tokens
        return sum(total < room for total in accumulate(sizes))

    def _is_due(self, parked: Sequence[Parked], backlog_ms: Sequence[float], now_ms: float) -> bool:
        """Whether the oldest must be seated: by rotation, or for all to start within the bound."""
        if now_ms - self._seated_ms >= ROTATION_MS:
            return True
        turn_ms = self.turn_ms
        start_ms = now_ms + sum(backlog_ms) + len(backlog_ms) * turn_ms
        for request in parked:
            start_ms += request.cost_ms
            if start_ms - request.ready_ms >= self.max_park_ms * (1 - _DEADLINE_MARGIN):
                return True
            start_ms += turn_ms
        return False

    def _token_ms(self, requests: float, tokens: float) -> float:
        """For one token of each reply."""
        step_ms = self.decode.step_ms(requests, tokens) * math.exp(self._log_slowness.value)
        return step_ms / self.tokens_per_step

    def _full_batch(self) -> Demand:
        context = max(1.0, self._context.value)
        others = (self.device_tokens - context) / max(1.0, context - self._preamble.value)
        requests = max(1.0, min(1 + others, self.request_slots))
        return Demand(requests, requests * context)

    def _efficient_step_ms(self) -> float:
        full = self._full_batch()
        context = full.tokens / full.requests
        least_rate = self._efficiency * full.requests / self._token_ms(*full)
        low, high = 1.0, full.requests
        while high - low > 0.01 * high:
            middle = (low + high) / 2
            if middle / self._token_ms(middle, middle * context) >= least_rate:
                high = middle
            else:
                low = middle
        return self._token_ms(high, high * context)
