"""Whether one more request would make the running batch too slow, or too large."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from coda_sglang.policy.admission.candidate import Candidate
from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.admission.traffic import Demand, Traffic


class ProjectedBatch:
    """The running requests plus those about to start. Checks ignore lower-priority requests."""

    def __init__(
        self, order: TieredAging, traffic: Traffic, limit_ms: float, running: Iterable[Candidate]
    ) -> None:
        self._order, self._traffic, self._limit_ms = order, traffic, limit_ms
        self._demand_by_key = defaultdict[tuple[int, float], Demand](Demand)
        for request in running:
            self.add(request)

    def add(self, request: Candidate) -> None:
        priority, task = self._order.task_key(request)
        # The bound takes precedence over the target, so due requests are outside the step limit.
        key = priority, math.inf if request.progress.is_due else task
        self._demand_by_key[key] = self._demand_by_key[key].plus(request.facts.context_tokens)

    def is_too_slow_with(self, request: Candidate) -> bool:
        """Ignores the requests of longer tasks, or a short task would wait for one to end."""
        grown = self._demand_with(request, self._order.task_key(request))
        is_limited = grown.requests > 1 and not request.progress.is_due
        return is_limited and self._traffic.token_ms(grown) > self._limit_ms

    def is_too_large_with(self, request: Candidate) -> bool:
        grown = self._demand_with(request, (-request.facts.priority, math.inf))
        return grown.requests > 1 and self._traffic.fullness(grown) > 1

    def _demand_with(self, request: Candidate, last_key: tuple[int, float]) -> Demand:
        counted = [demand for key, demand in self._demand_by_key.items() if key <= last_key]
        total = Demand(
            sum(demand.requests for demand in counted),
            sum(demand.tokens for demand in counted),
            max((demand.longest_tokens for demand in counted), default=0),
        )
        return total.plus(request.facts.context_tokens)
