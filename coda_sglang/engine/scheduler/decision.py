"""The changes that one scheduling pass will make to SGLang's state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from coda_sglang.engine.scheduler.storage import FetchActions
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.plan import Plan, Situation
from coda_sglang.policy.sessions.session import Session


class Decision(NamedTuple):
    # None if nothing waits, or Coda is switched off.
    situation: Situation | None = None
    plan: Plan[Ticket] = Plan()
    paused: Ticket | None = None
    fetch_actions: FetchActions = FetchActions()
    # These sessions' KV is marked as used in this order, which sets the eviction order.
    touched: Sequence[Session] = ()
    # Requests to refuse with HTTP 503, and their messages. Such a pass does nothing else.
    too_busy: Mapping[Ticket, str] = {}
    # The next pass may decide otherwise, even if nothing else changes.
    is_provisional: bool = False

    @property
    def digest(self) -> int:
        """A hash for comparing ranks. It covers only numbers, which hash alike in every process."""
        plan = self.plan
        requests = (
            plan.picks,
            [self.paused] if self.paused else (),
            self.too_busy,
            *self.fetch_actions,
        )
        return hash(
            (
                tuple(tuple(ticket.facts.arrival for ticket in some) for some in requests),
                tuple(len(session.tokens) for session in self.touched),
                (plan.chunk_limit or 0, plan.holds_chunk, plan.sets_chunk_aside),
                self.is_provisional,
            )
        )
