"""What an operator does to the queue. SGLang hands an action to all ranks on the same step."""

from __future__ import annotations

from coda_sglang.engine.scheduler.outlook import log_on_leader
from coda_sglang.engine.scheduler.priorities import MOST_USERS, Override
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.http.client_ids import label_of, parse_id
from coda_sglang.http.queue import Action


def act(worker: Worker, action: Action) -> bool:
    """Returns whether the action had any effect. User names are kept out of the log."""
    if action.admit is not None:
        has_acted = _admit(worker, action.admit)
    else:
        has_acted = _set_priority(worker, action.user or "", action.priority)
    worker.ledger.update_priorities()
    worker.changes.decide_again()
    return has_acted


def _admit(worker: Worker, name: str) -> bool:
    named = parse_id(name)
    chosen = [
        ticket
        for ticket, req in worker.ledger.waiting.items()
        if name == req.rid or named in (ticket.log.session_id, ticket.facts.user)
    ]
    for ticket in chosen:
        ticket.task.is_admitted = True
    if chosen:
        log_on_leader(f"An operator let in {label_of(named)}, with {len(chosen)} waiting.")
    return bool(chosen)


def _set_priority(worker: Worker, name: str, priority: int | None) -> bool:
    by_user, user = worker.ledger.priorities.by_user, parse_id(name)
    if priority is None:
        if by_user.pop(user, None) is None:
            return False
    elif user in by_user or len(by_user) < MOST_USERS:
        by_user[user] = Override(priority, None if name == label_of(user) else name)
    else:
        return False
    given = "no priority" if priority is None else f"priority {priority}"
    log_on_leader(f"An operator gave user {label_of(user)} {given}.")
    return True
