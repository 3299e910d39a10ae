"""Forecasts the waits of a worker's requests, measures its demand, and logs its overloads."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field

from coda_sglang.engine.scheduler.clock import is_group_leader
from coda_sglang.engine.scheduler.ledger import Ledger
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.control import Overload
from coda_sglang.policy.admission.demand import DemandMeter, count_away
from coda_sglang.policy.admission.forecast import Forecast, Place, QueueKind
from coda_sglang.policy.admission.order import TieredAging

logger = logging.getLogger(__name__)

SAMPLE_MS = 1000.0
# An overload has ended once no request has been parked for this long.
_CALM_MS = 60_000.0


@dataclass
class Outlook:
    ledger: Ledger
    demand: DemandMeter = field(default_factory=DemandMeter)
    _forecast: Forecast = field(default_factory=Forecast)
    _sampled_ms: float | None = None
    # When a request was first and last seen parked, during an overload.
    _overload_ms: tuple[float, float] | None = None

    def observe(self, order: TieredAging, overload: Overload, now_ms: float) -> None:
        """Samples the queue once a second. The other methods only read."""
        self._sampled_ms = now_ms if self._sampled_ms is None else self._sampled_ms
        if (elapsed_ms := now_ms - self._sampled_ms) < SAMPLE_MS:
            return
        self._sampled_ms, ledger = now_ms, self.ledger
        self._forecast.observe(
            {t: self._place(t, order, overload, now_ms) for t in ledger.waiting}, elapsed_ms
        )
        running, parked = len(ledger.running), len(ledger.parked)
        most = ledger.traffic.requests_within(ledger.target.token_ms or math.inf)
        # A worker with parked requests counts as full, even if its cache keeps its batch small.
        fullness = max(running / max(1, most), bool(parked))
        served = running + count_away(ledger.sessions, now_ms)
        self.demand.observe(fullness, len(ledger.waiting), served, elapsed_ms)
        self._log_overload(parked, now_ms)

    def waits_ms(
        self, order: TieredAging, overload: Overload, now_ms: float
    ) -> dict[Ticket, float]:
        """Returns each waiting request's expected remaining wait, in admission order."""
        user_ranks = order.user_ranks(self.ledger.running, self.ledger.waiting, now_ms)
        queue = overload.in_order(self.ledger.waiting, order, user_ranks, now_ms)
        places = [self._place(ticket, order, overload, now_ms) for ticket in queue]
        return dict(zip(queue, self._waits_ms(places, order, overload), strict=True))

    def new_task_wait_ms(self, order: TieredAging, overload: Overload, now_ms: float) -> float:
        """Returns the expected wait of a new session with no priority, or 0 if none is parked."""
        places = [self._place(ticket, order, overload, now_ms) for ticket in self.ledger.parked]
        if not places:
            return 0.0
        newcomer = Place(max(place.queue for place in places), (0, 0))
        ahead = [
            place for place in places if place.is_overdue or place.task_key <= newcomer.task_key
        ]
        behind = [
            place for place in places if not place.is_overdue and place.task_key > newcomer.task_key
        ]
        return self._waits_ms([*ahead, newcomer, *behind], order, overload)[len(ahead)]

    def _waits_ms(self, places: list[Place], order: TieredAging, overload: Overload) -> list[float]:
        queued_ms, parked_ms = order.max_wait_ms, overload.rules.due_after_ms
        return self._forecast.waits_ms(
            places, lambda queue: queued_ms if queue is QueueKind.QUEUED else parked_ms
        )

    def _place(
        self, ticket: Ticket, order: TieredAging, overload: Overload, now_ms: float
    ) -> Place:
        return Place(
            self._forecast.queue_of(ticket, is_held=overload.holds(ticket)),
            order.task_key(ticket),
            now_ms - ticket.facts.ready_ms,
            ticket.progress.is_due,
        )

    def _log_overload(self, parked: int, now_ms: float) -> None:
        began_ms, seen_ms = self._overload_ms or (now_ms, now_ms)
        if parked:
            if self._overload_ms is None:
                log_on_leader(
                    "Overload has begun: Coda is parking requests. coda queue lists them."
                )
            self._overload_ms = began_ms, now_ms
        elif now_ms - seen_ms >= _CALM_MS:
            log_on_leader(f"Overload has ended, after {(seen_ms - began_ms) / 1e3:.0f} s.")
            self._overload_ms = None


def log_on_leader(message: str) -> None:
    """All ranks call this, and only the leader logs."""
    if is_group_leader():
        logger.info(message)
