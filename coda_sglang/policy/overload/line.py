"""The line of parked requests: who is due, and how long a newcomer would stay in it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from coda_sglang.policy.admission.candidate import C, Candidate
from coda_sglang.policy.overload.rules import Rules
from coda_sglang.policy.overload.traffic import Mean, Traffic

# The device's time and the store's to get back the part of a context that has left the cache.
Refill = Callable[[int], tuple[float, float]]


def due_in(
    line: Sequence[C], traffic: Traffic, refill_ms: Refill, rules: Rules, now_ms: float
) -> list[C]:
    """Those who must go now, for all to start within the bound if they then go in turn.

    `line` has the highest priority first, and the oldest first within each.
    """
    due: list[C] = []
    # Memory may not come free until a running reply has ended. Slow replies must not make everyone
    # due at once, so that counts for no more than a quarter of the bound.
    lead_ms = min(max(traffic.reply_ms, rules.target.base_ms), rules.bound_ms / 4)
    soonest_ms, turn_ms = now_ms + lead_ms, traffic.turn_ms
    for _, group in groupby(
        line if rules.bound_ms < math.inf else (), key=lambda c: c.facts.priority
    ):
        peers, count = list(group), 0
        start_ms = fetched_ms = soonest_ms
        for position, request in enumerate(peers, start=1):
            # A parked request is not matched again, so its price may be out of date.
            device_ms, store_ms = refill_ms(request.facts.context_tokens)
            # The store works while the device serves those before.
            fetched_ms += max(request.price.fetch_ms, store_ms)
            start_ms = max(start_ms, fetched_ms)
            start_ms += max(request.price.cost_ms - request.price.fetch_ms, device_ms)
            if start_ms - request.facts.ready_ms >= rules.bound_ms:
                count = position
            start_ms += turn_ms
        due += peers[:count]
    return due


@dataclass
class WaitForecast:
    """Little's law: the line's length, times the time that it takes to move up by one."""

    wait_ms: float = 0.0
    _line: Collection[Candidate] = ()
    _standing_still_ms: float = 0.0
    _per_start_ms: Mean = field(default_factory=Mean)

    def update(
        self, line: Collection[Candidate], cold_ms: float, rules: Rules, elapsed_ms: float
    ) -> None:
        """`cold_ms` is the prefill that the budget would have to pay for."""
        self._standing_still_ms += elapsed_ms if self._line else 0.0
        if started := sum(request.progress.admitted_ms is not None for request in self._line):
            for _ in range(started):
                self._per_start_ms.add(self._standing_still_ms / started)
            self._standing_still_ms = 0.0
        self._line = [request for request in line if request.progress.admitted_ms is None]
        per_start_ms = self._per_start_ms.value or self._standing_still_ms
        longest_ms = max(rules.bound_ms, 0.0 if rules.is_firm else cold_ms / rules.budget)
        self.wait_ms = min((len(line) + 1) * per_start_ms, longest_ms) if line else 0.0
