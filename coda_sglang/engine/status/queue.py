"""One worker's part of `coda queue`. It runs on one rank alone, so it changes nothing."""

from __future__ import annotations

from sglang.srt.runtime_context import get_parallel

from coda_sglang.engine import compat
from coda_sglang.engine.contract import Scheduler
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.http.client_ids import label_of
from coda_sglang.http.queue import Listing, UserPriority, Waiting
from coda_sglang.policy.admission.waits import QUEUE


def listing_of(scheduler: Scheduler) -> Listing:
    worker: Worker = scheduler.coda.worker
    ledger, now_ms, queued = worker.ledger, CLOCK.now_ms, compat.waiting_in(scheduler)
    if scheduler.coda.is_ordering:
        waits_ms = worker.outlook.waits_ms(worker.order, worker.overload, now_ms)
        still_queued = set(queued)
        tickets = [ticket for ticket in waits_ms if ledger.waiting[ticket] in still_queued]
    else:
        waits_ms, tickets = {}, [ledger.tickets[req] for req in queued if req in ledger.tickets]

    def entry(place: int, ticket: Ticket) -> Waiting:
        log, facts, wait_ms = ticket.log, ticket.facts, waits_ms.get(ticket)
        return Waiting(
            dp_rank=get_parallel().dp_rank or 0,
            place=place,
            rid=log.rid,
            session=label_of(log.session_id) if log.session_id else None,
            user=label_of(facts.user) if facts.user else None,
            user_name=ticket.sender.user_name,
            waited_ms=round(now_ms - facts.ready_ms),
            expected_wait_ms=None if wait_ms is None else round(wait_ms),
            reason=log.waits.reason or QUEUE,
            prompt_tokens=facts.context_tokens,
            priority=ledger.priorities.given(ledger.waiting[ticket], facts.user),
            is_admitted=ticket.task.is_admitted,
            task_ms=round(now_ms - ticket.task.began_ms),
        )

    running = (t.log.session_id for t, req in ledger.running.items() if not compat.has_ended(req))
    return Listing(
        [entry(place, ticket) for place, ticket in enumerate(tickets, 1)],
        [label_of(session) for session in running if session],
        [
            UserPriority(label_of(user), override.user_name, override.priority)
            for user, override in ledger.priorities.by_user.items()
        ],
        scheduler.coda.why_not_ordering,
    )
