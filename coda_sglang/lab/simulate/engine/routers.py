"""The routing policies of a simulated run."""

from __future__ import annotations

import itertools
from array import array
from collections import Counter
from math import isfinite

import msgspec
from sglang.srt.managers.data_parallel_controller import DPBudget, LoadBalanceMethod

from coda_sglang.engine.routing.dispatch import routing_rule
from coda_sglang.lab.simulate.engine.worker import Step
from coda_sglang.lab.simulate.hardware.setup import Setup
from coda_sglang.policy.routing.router import Router
from coda_sglang.policy.routing.rule import COMPATIBILITY, Decision, context_distance


class RoundRobin:
    def __init__(self, setup: Setup) -> None:
        self._workers = itertools.cycle(range(setup.workers))
        self.decisions: dict[str, float] = {}

    def observe(self, worker: int, step: Step, now_s: float) -> None:
        """Round-robin routing uses no load reports."""

    def route(self, rid: str, prompt: array[int], client_id: int | None, now_s: float) -> int:
        return next(self._workers)


class TotalTokens:
    """SGLang's own rule and load figures, refreshed on every step."""

    def __init__(self, setup: Setup) -> None:
        self._budget = DPBudget(setup.workers)
        self._stamps = itertools.count(1)
        self.decisions: dict[str, float] = {}

    def observe(self, worker: int, step: Step, now_s: float) -> None:
        fresh = {"dp_rank": worker, "timestamp": next(self._stamps)}
        self._budget.update_budget([msgspec.structs.replace(step.stock_load, **fresh)])

    def route(self, rid: str, prompt: array[int], client_id: int | None, now_s: float) -> int:
        return int(self._budget.dispatch(LoadBalanceMethod.TOTAL_TOKENS, len(prompt)))


class ByTelemetry:
    """Coda's router, or for `smetric` the same router with only the rule that Coda extends."""

    def __init__(self, setup: Setup) -> None:
        rule = routing_rule(setup.coda_config)
        self._router = Router(rule if setup.routing == "coda" else rule.parent, setup.block_tokens)
        self._workers = range(setup.workers)
        self._warmup_s = setup.warmup_s
        self._sums: Counter[str] = Counter()

    @property
    def decisions(self) -> dict[str, float]:
        return dict(self._sums)

    def observe(self, worker: int, step: Step, now_s: float) -> None:
        if step.snapshot is not None:
            self._router.update(step.snapshot, now_s * 1e3)

    def route(self, rid: str, prompt: array[int], client_id: int | None, now_s: float) -> int:
        decision = self._router.route(
            rid, prompt, (None, None), self._workers, now_s * 1e3, client_id=client_id
        )
        if now_s >= self._warmup_s:
            self._count(decision, len(prompt))
        return decision.worker

    def _count(self, decision: Decision, length: int) -> None:
        self._sums[decision.reason] += 1
        if decision.reason != COMPATIBILITY or decision.worker == decision.parent:
            return
        chosen, parents = (
            context_distance(self._router.workers[worker].decode_lengths, length)
            for worker in (decision.worker, decision.parent)
        )
        self._sums["changed"] += 1
        if isfinite(parents):
            self._sums.update(compared=1, distance_sum=chosen, parent_distance_sum=parents)  # type: ignore[call-overload]


ROUTERS: dict[str, type[RoundRobin | TotalTokens | ByTelemetry]] = {
    "round_robin": RoundRobin,
    "total_tokens": TotalTokens,
    "smetric": ByTelemetry,
    "coda": ByTelemetry,
}
