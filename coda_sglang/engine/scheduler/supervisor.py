"""Calls a scheduler's worker, and after a fault in it leaves admission to SGLang for a while."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from coda_sglang.engine import compat
from coda_sglang.engine.faults import FAULTS
from coda_sglang.engine.scheduler.clock import CLOCK

_SUSPENSION_MS = 60_000.0
_SUSPENDED = "a decision failed (see the log), so for a minute requests start in SGLang's order"

T = TypeVar("T")


class Supervisor:
    def __init__(self, scheduler: Any, new_worker: Callable[[], Any], aside: str | None) -> None:
        """`aside` is the reason, if there is one, to leave admission to SGLang for good."""
        self._scheduler, self._new_worker, self._aside = scheduler, new_worker, aside
        self._suspended_ms: float | None = None
        self._needs_reset = False

    @property
    def reason_off(self) -> str | None:
        return self._aside or (None if self._suspended_ms is None else _SUSPENDED)

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        """None if it raised, or was not called because an earlier one did."""
        if self.reason_off:
            return None
        faults = FAULTS.counts["admission"]
        result = FAULTS.call("admission", function, *args, **kwargs)
        if FAULTS.counts["admission"] > faults:
            self._suspended_ms, self._needs_reset = CLOCK.now_ms, True
        return result

    def before_pass(self, running_batch: Any) -> None:
        """Between passes nobody is walking the queue, so it may be put in order."""
        scheduler = self._scheduler
        if self._needs_reset:
            self._needs_reset, running_batch.batch_is_full = False, False
            queue = scheduler.waiting_queue
            compat.reorder(queue, sorted(queue, key=_arrival))
            # The old worker's state may be what is at fault. Only its counts are kept.
            old, scheduler.coda = scheduler.coda, self._new_worker()
            scheduler.coda.counters, scheduler.coda.metrics = old.counters, old.metrics
        is_over = (
            self._suspended_ms is not None and CLOCK.now_ms - self._suspended_ms >= _SUSPENSION_MS
        )
        # A half-done prefill that Coda did not admit has no price.
        if is_over and scheduler.chunked_req is None:
            self._suspended_ms = None
            for req in scheduler.waiting_queue:
                self.call(scheduler.coda.enqueue, req)


def _arrival(req: Any) -> float:
    return req.coda.arrival if hasattr(req, "coda") else float("inf")
