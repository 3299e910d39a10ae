"""Turns new work away with HTTP 503: past the queue's limit, or past the wait that it accepts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from coda_sglang.engine.contract import Request, Scheduler
from coda_sglang.engine.scheduler.outlook import READING_MS
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.engine.startup.modes import side_of
from coda_sglang.http.streams import too_busy

if TYPE_CHECKING:
    from coda_sglang.engine.scheduler.worker import Worker


def past_queue_limit(
    stock: Callable[[Scheduler, Request], bool], scheduler: Scheduler, req: Request
) -> bool:
    """Makes `--max-queued-requests` refuse new sessions, and nobody who is being served."""
    limit, queued = scheduler.max_queued_requests, len(scheduler.waiting_queue)
    if limit is None or queued < limit or req.is_retracted:
        return False
    scheduler.max_queued_requests = limit + scheduler.coda.queue_allowance(req)
    # At the limit, SGLang aborts a queued request of a lower priority than the newcomer's.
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


def past_accepted_wait(worker: Worker, now_ms: float) -> dict[Ticket, str]:
    """Those to refuse, with what each is told. One is judged once, when it has waited a second.

    Most requests start within that time, and the forecast knows nothing of those.
    """
    limits_s = {t: _limit_s(worker, t) for t in worker.ledger.take_refusable(now_ms - READING_MS)}
    # A split server's forecast covers only its own half of the wait.
    if not any(limits_s.values()) or side_of(worker.scheduler.server_args):
        return {}
    waits_ms = worker.outlook.waits_ms(worker, now_ms)
    return {
        ticket: too_busy(f"A new task would wait for about {waits_ms[ticket] / 1e3:,.0f} s.")
        for ticket, limit_s in limits_s.items()
        if 0 < limit_s * 1e3 < waits_ms[ticket]
    }


def _limit_s(worker: Worker, ticket: Ticket) -> float:
    own_s = ticket.sender.max_wait_s
    return worker.config.max_expected_wait_s if own_s is None else own_s
