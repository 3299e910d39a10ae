"""Makes `--max-queued-requests` turn new sessions away, and nobody who is being served."""

from __future__ import annotations

from collections.abc import Callable

from coda_sglang.engine.contract import Request, Scheduler


def refuses(
    stock: Callable[[Scheduler, Request], bool], scheduler: Scheduler, req: Request
) -> bool:
    limit = scheduler.max_queued_requests
    if limit is None or len(scheduler.waiting_queue) < limit or req.is_retracted:
        return False
    scheduler.max_queued_requests = limit + scheduler.coda.queue_allowance(req)
    # At the limit, SGLang aborts a queued request of a lower priority than the newcomer's.
    priorities = {other: other.priority for other in scheduler.waiting_queue if other.is_retracted}
    for other in priorities:
        other.priority = req.priority
    try:
        return stock(scheduler, req)
    finally:
        scheduler.max_queued_requests = limit
        for other, priority in priorities.items():
            other.priority = priority
