"""Adapts SGLang's `--max-queued-requests` to a queue that also holds parked requests."""

from __future__ import annotations

from collections.abc import Callable

from coda_sglang.engine.contract import Request, Scheduler


def past_queue_limit(
    stock: Callable[[Scheduler, Request], bool], scheduler: Scheduler, req: Request
) -> bool:
    """Refuses new sessions at the limit, but not retracted requests. Returns whether it refused."""
    limit, queued = scheduler.max_queued_requests, len(scheduler.waiting_queue)
    if limit is None or queued < limit or req.is_retracted:
        return False
    scheduler.max_queued_requests = limit + scheduler.coda.extra_queue_slots(req)
    # SGLang may abort a queued request of lower priority instead, so retracted ones are shielded.
    priorities = {other: other.priority for other in scheduler.waiting_queue if other.is_retracted}
    for other in priorities:
        other.priority = req.priority
    try:
        is_refused = stock(scheduler, req)
    finally:
        scheduler.max_queued_requests = limit
        for other, priority in priorities.items():
            other.priority = priority
    refused = scheduler.coda.worker.ledger.counters.refused
    refused["queue_full"] += is_refused + queued - len(scheduler.waiting_queue)
    return is_refused
