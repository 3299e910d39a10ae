"""Every call into a worker. After a fault in it, admission is SGLang's for a while."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from coda_sglang.engine import compat
from coda_sglang.engine.contract import Batch, Request, Scheduler
from coda_sglang.engine.faults import FAULTS
from coda_sglang.engine.scheduler.adder import PlannedAdder
from coda_sglang.engine.scheduler.assembly import configure
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.policy.admission.candidate import by_age

_SUSPENSION_MS = 60_000.0
_SUSPENDED = "a decision failed (see the log), so for a minute requests start in SGLang's order"

_SWITCHED_OFF = "enabled is false, so requests start in SGLang's order"

T = TypeVar("T")


class Supervisor:
    """A scheduler's `coda`."""

    def __init__(
        self, scheduler: Scheduler, new_worker: Callable[[], Worker], aside: str | None = None
    ) -> None:
        """`aside` is the reason, if there is one, to leave admission to SGLang for good."""
        self._scheduler, self._new_worker, self._aside = scheduler, new_worker, aside
        self.worker = new_worker()
        self._suspended_ms: float | None = None
        self._needs_reset = False
        self._changes: dict[str, Any] = {}

    @property
    def reason_off(self) -> str | None:
        return self._aside or (None if self._suspended_ms is None else _SUSPENDED)

    @property
    def why_not_ordering(self) -> str | None:
        """While it is only switched off, Coda still follows requests."""
        return self.reason_off or (None if self.worker.config.enabled else _SWITCHED_OFF)

    def change_settings(self, changes: Mapping[str, Any]) -> None:
        """It is called between passes."""
        self._changes |= changes
        configure(self.worker, changes)
        if self.why_not_ordering:
            self._restore_order(self._scheduler.running_batch)

    def call(self, function: Callable[..., T], *args: Any) -> T | None:
        """None if it raised, or was not called because an earlier one did."""
        if self.reason_off:
            return None
        faults = FAULTS.counts["admission"]
        result = FAULTS.call("admission", function, *args)
        if FAULTS.counts["admission"] > faults:
            self._suspended_ms, self._needs_reset = CLOCK.now_ms, True
        return result

    def adder_class(self, stock_class: type) -> type:
        # The pass that had the fault has not yet put the queue back in order.
        return stock_class if self.why_not_ordering and not self._needs_reset else PlannedAdder

    def run_pass(self, stock_pass: Callable[..., Any], running: Batch) -> Any:
        self._recover(running)
        build_batch = partial(stock_pass, self._scheduler, running)
        if self.reason_off:
            built = build_batch()
        else:
            built = self.worker.run_pass(build_batch, running, self.call)
        FAULTS.call("metrics", self.worker.metrics.refresh, CLOCK.now_ms)
        return built

    def _restore_order(self, running: Batch) -> None:
        queue, running.batch_is_full = self._scheduler.waiting_queue, False
        compat.reorder(queue, sorted(queue, key=_by_age))

    def _recover(self, running: Batch) -> None:
        """Between passes nobody is walking the queue, so it may be put in order."""
        queue = self._scheduler.waiting_queue
        if self._needs_reset:
            self._needs_reset = False
            self._restore_order(running)
            # The old worker's state may be what is at fault.
            self.worker = self._new_worker()
            configure(self.worker, self._changes)
        if self._suspended_ms is None or CLOCK.now_ms - self._suspended_ms < _SUSPENSION_MS:
            return
        # A half-done prefill that Coda did not admit has no price.
        if self._scheduler.chunked_req is None:
            self._suspended_ms = None
            for req in queue:
                self.call(self.worker.enqueue, req)


def _by_age(req: Request) -> tuple[float, int]:
    return by_age(req.coda) if hasattr(req, "coda") else (math.inf, 0)
