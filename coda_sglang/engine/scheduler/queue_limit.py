"""Makes `--max-queued-requests` turn new sessions away, and nobody who is being served."""

from __future__ import annotations

from collections.abc import Callable

from coda_sglang.engine.contract import Request, Scheduler


def refuses(stock: Callable[..., bool], scheduler: Scheduler, req: Request) -> bool:
    limit = scheduler.max_queued_requests
    if limit is None or _has_started(req):
        return False
    allowance = scheduler.coda.call(scheduler.coda.worker.ledger.queue_allowance, req)
    scheduler.max_queued_requests = limit + (allowance or 0)
    # At the limit, SGLang aborts a queued request of a lower priority than the newcomer's.
    priorities = {other: other.priority for other in filter(_has_started, scheduler.waiting_queue)}
    for other in priorities:
        other.priority = req.priority
    try:
        return stock(scheduler, req)
    finally:
        scheduler.max_queued_requests = limit
        for other, priority in priorities.items():
            other.priority = priority


def _has_started(req: Request) -> bool:
    return hasattr(req, "coda") and req.coda.admitted_ms is not None
