"""Guards every call into a `Worker`. After a fault, SGLang's own admission runs for a minute.

A worker first decides, which changes none of SGLang's requests. The ranks then compare their
decisions, and carry them out only if all are equal. So a fault on one rank is a disagreement, and
all ranks fall back on the same step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import ParamSpec, TypeVar

from coda_sglang.engine import compat
from coda_sglang.engine.contract import Batch, BatchPlan, Request, Scheduler
from coda_sglang.engine.faults import FAULTS
from coda_sglang.engine.scheduler import ranks
from coda_sglang.engine.scheduler.adder import Attempt, PlannedAdder
from coda_sglang.engine.scheduler.assembly import configure
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.engine.scheduler.rankers import FIRST_COME, Rankers
from coda_sglang.engine.scheduler.worker import Worker

_SUSPENSION_MS = 60_000.0
_SUSPENDED = "a decision failed (see the log), so for a minute requests start in SGLang's order"

P = ParamSpec("P")
T = TypeVar("T")


class RanksDisagree(Exception):
    pass


class Supervisor:
    """The object that SGLang's hooks reach as `scheduler.coda`."""

    def __init__(
        self, scheduler: Scheduler, new_worker: Callable[[], Worker], reason_off: str | None = None
    ) -> None:
        """With a `reason_off`, admission is left to SGLang permanently."""
        self._scheduler, self._new_worker, self._reason_off = scheduler, new_worker, reason_off
        self.worker = new_worker()
        # Whether the worker tracks requests. It still does under `enabled=false`.
        self.is_tracking = reason_off is None
        self._resumes_ms = math.inf
        # This rank has had a fault that the others will learn of at the next decision.
        self._has_failed = False
        self._settings: dict[str, object] = {}
        self._arrivals = itertools.count()
        self._is_pipeline = ranks.pipeline_passes() > 1

    @property
    def is_ordering(self) -> bool:
        return self.is_tracking and self.worker.config.enabled

    @property
    def why_not_ordering(self) -> str | None:
        if self.is_ordering:
            return None
        switched_off = f"enabled is false, so SGLang's {self._stock_policy} orders the requests"
        return switched_off if self.is_tracking else self._reason_off or _SUSPENDED

    @property
    def _stock_policy(self) -> str:
        """The name of SGLang's policy that orders the queue when Coda does not."""
        rankers: Rankers = self._scheduler.coda_rankers
        return (
            rankers.usable(self.worker.config.fallback_policy) if self.is_tracking else FIRST_COME
        )

    def change_settings(self, changes: Mapping[str, object]) -> None:
        """Must be called between passes."""
        self._settings |= changes
        configure(self.worker, changes)
        if self.is_tracking and not self.is_ordering:
            self._restore_order(self._scheduler.running_batch)

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Returns None if the function raised, or was skipped because of an earlier fault."""
        return self._guard(partial(function, *args, **kwargs), in_step=False)

    def enqueue(self, req: Request) -> None:
        # Kept on the request, so that its age outlasts a fault.
        if not hasattr(req, "coda_arrival"):
            req.coda_arrival = CLOCK.now_ms, next(self._arrivals)
        self.worker.changes.decide_again()
        self.call(self.worker.ledger.enqueue, req, CLOCK.now_ms)

    def lets_sglang_fetch(self, req: Request) -> bool:
        return not self.is_tracking or self.worker.fetcher.lets_sglang_fetch(req)

    def extra_queue_slots(self, req: Request) -> int:
        slots = self.call(self.worker.ledger.extra_queue_slots, req)
        return (slots or 0) if self.is_tracking and self._all_agree(slots) else 0

    def adder_class(self, stock_class: type) -> type:
        return PlannedAdder if self.is_ordering else stock_class

    def plan_step(self, stock_plan: Callable[[], BatchPlan]) -> BatchPlan:
        """Wraps SGLang's choice of its next batch, of which the prefill pass is a part."""
        self.call(self.worker.begin_step)
        planned = stock_plan()
        batch, worker = planned.batch_to_run, self.worker
        self.call(worker.end_step, batch)
        if batch is not None and batch.is_extend_in_batch and ranks.steps_with_other_groups():
            slack_ms = self.call(worker.slack_ms)
            others_ms = ranks.least_of_other_groups(
                self._scheduler, math.inf if slack_ms is None else slack_ms
            )
            worker.steps.others_due_ms = CLOCK.now_ms + others_ms
        FAULTS.call("metrics", worker.metrics.refresh, CLOCK.now_ms)
        return planned

    def run_pass(
        self, stock_pass: Callable[[Scheduler, Batch], BatchPlan], running: Batch
    ) -> BatchPlan:
        """SGLang's own prefill pass builds the batch, through an adder that follows the plan."""
        scheduler = self._scheduler
        attempt, resumed = self.decide(running), scheduler.chunked_req
        scheduler.coda_rankers.use(None if self.is_ordering else self._stock_policy)
        if self.is_ordering:
            PlannedAdder.attempt, PlannedAdder.guarded = attempt, self._carry_out
            # SGLang skips its loop while this latch is set. Coda holds it for as long as nothing
            # changes, where SGLang would hold it until a running request ends.
            running.batch_is_full = attempt is None and bool(len(scheduler.waiting_queue))
        built = stock_pass(scheduler, running)
        if built.batch_to_run is not None or not (attempt is None or attempt.is_settled):
            self.worker.changes.decide_again()
        self.call(self.worker.record, attempt, built.batch_to_run, resumed)
        return built

    def decide(self, running: Batch) -> Attempt | None:
        worker = self.worker
        if CLOCK.now_ms >= self._resumes_ms:
            self.is_tracking, self._resumes_ms = True, math.inf
            self.call(worker.ledger.adopt, self._scheduler, running, CLOCK.now_ms)
        if not (self.is_tracking and worker.changes.should_decide(running, CLOCK.now_ms)):
            return None
        decision = self.call(worker.prepare, running)
        if self._all_agree(None if decision is None else decision.digest) and decision:
            return self._carry_out(worker.apply, decision, running)
        self._suspend(running)
        return None

    def _all_agree(self, digest: int | None) -> bool:
        is_agreed = ranks.all_agree(self._scheduler, digest)
        if not (is_agreed or self._has_failed):
            self.call(_raise_disagreement)
        return is_agreed

    def _carry_out(self, function: Callable[..., T], *args: object) -> T | None:
        """Calls a function that changes SGLang's state. With several ranks, a fault is fatal."""
        return self._guard(partial(function, *args), in_step=True)

    def _guard(self, function: Callable[[], T], *, in_step: bool) -> T | None:
        if self._has_failed or not self.is_tracking:
            return None
        faults = FAULTS.counts["admission"]
        # A pipeline's stages reach a step at different times, so they cannot fall back together.
        call = FAULTS.call_in_step if in_step or self._is_pipeline else FAULTS.call
        result: T | None = call("admission", function)
        self._has_failed = FAULTS.counts["admission"] > faults
        return result

    def _suspend(self, running: Batch) -> None:
        self.is_tracking, self._has_failed = False, False
        self._resumes_ms = CLOCK.now_ms + _SUSPENSION_MS
        self._restore_order(running)
        # Pricing marks KV as used, and a rank that failed may have priced fewer requests. So all
        # ranks match the whole queue, or they would later evict different KV. The first sweep may
        # split cached prefixes, and the second leaves what was split off older on every rank.
        for req in 2 * list(compat.waiting_in(self._scheduler)):
            self.worker.cache.match(req)
        self.worker.fetcher.hand_back(())
        # The old worker's state may be what is at fault.
        priorities, self.worker = self.worker.ledger.priorities, self._new_worker()
        self.worker.ledger.priorities = priorities
        configure(self.worker, self._settings)

    def _restore_order(self, running: Batch) -> None:
        queue, running.batch_is_full = self._scheduler.waiting_queue, False
        compat.reorder(queue, sorted(queue, key=lambda req: req.coda_arrival))


def _raise_disagreement() -> None:
    raise RanksDisagree("another rank had a fault, or decided differently")
