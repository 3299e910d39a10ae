"""A worker's view of its waiting requests: their order, their forecasts, and the demand."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from coda_sglang.engine.scheduler.clock import is_group_leader
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.demand import DemandMeter, count_away
from coda_sglang.policy.admission.forecast import Forecast, Line, Place

if TYPE_CHECKING:
    from coda_sglang.engine.scheduler.worker import Worker

logger = logging.getLogger(__name__)

READING_MS = 1000.0
# An overload has ended once nobody has been parked for this long.
_CALM_MS = 60_000.0


@dataclass
class Outlook:
    demand: DemandMeter = field(default_factory=DemandMeter)
    _forecast: Forecast = field(default_factory=Forecast)
    _read_ms: float | None = None
    # When a request was first and last seen parked, during an overload.
    _overload_ms: tuple[float, float] | None = None

    def observe(self, worker: Worker, now_ms: float) -> None:
        """Takes a reading once a second. Only this method changes anything."""
        self._read_ms = now_ms if self._read_ms is None else self._read_ms
        if (elapsed_ms := now_ms - self._read_ms) < READING_MS:
            return
        self._read_ms, ledger = now_ms, worker.ledger
        self._forecast.observe(
            {ticket: self._place(worker, ticket, now_ms) for ticket in ledger.waiting}, elapsed_ms
        )
        running, parked = len(ledger.running), len(ledger.parked)
        most = ledger.traffic.requests_within(worker.config.target_token_ms or math.inf)
        # A worker that parks is full, even if its cache keeps its batch small.
        fullness = max(running / max(1, most), bool(parked))
        served = running + count_away(ledger.sessions, now_ms)
        self.demand.observe(fullness, len(ledger.waiting), served, elapsed_ms)
        self._log_overload(parked, now_ms)

    def waits_ms(self, worker: Worker, now_ms: float) -> dict[Ticket, float]:
        """How much longer each should wait, in the order in which they would start now."""
        ledger, order = worker.ledger, worker.order
        user_ranks = order.user_ranks(ledger.running, ledger.waiting, now_ms)
        line = worker.overload.in_order(ledger.waiting, order, user_ranks, now_ms)
        places = [self._place(worker, ticket, now_ms) for ticket in line]
        return dict(zip(line, self._waits_ms(worker, places), strict=True))

    def new_tasks_wait_ms(self, worker: Worker, now_ms: float) -> float:
        """For a new session that came now, with no priority. It is 0 if nobody is parked."""
        places = [self._place(worker, ticket, now_ms) for ticket in worker.ledger.parked]
        if not places:
            return 0.0
        newcomer = Place(max(place.line for place in places), (0, 0))
        ahead = [place for place in places if place.is_overdue or place.rank <= newcomer.rank]
        behind = [place for place in places if not place.is_overdue and place.rank > newcomer.rank]
        return self._waits_ms(worker, [*ahead, newcomer, *behind])[len(ahead)]

    def _waits_ms(self, worker: Worker, places: list[Place]) -> list[float]:
        queued_ms, parked_ms = worker.order.max_wait_ms, worker.overload.rules.due_after_ms
        return self._forecast.waits_ms(
            places, lambda line: queued_ms if line is Line.QUEUED else parked_ms
        )

    def _place(self, worker: Worker, ticket: Ticket, now_ms: float) -> Place:
        return Place(
            self._forecast.line_of(ticket, is_held=worker.overload.holds(ticket)),
            worker.order.task_rank(ticket),
            now_ms - ticket.facts.ready_ms,
            ticket.progress.is_due,
        )

    def _log_overload(self, parked: int, now_ms: float) -> None:
        began_ms, seen_ms = self._overload_ms or (now_ms, now_ms)
        if parked:
            if self._overload_ms is None:
                log_once("Overload has begun: Coda is parking requests. coda queue lists them.")
            self._overload_ms = began_ms, now_ms
        elif now_ms - seen_ms >= _CALM_MS:
            log_once(f"Overload has ended, after {(seen_ms - began_ms) / 1e3:.0f} s.")
            self._overload_ms = None


def log_once(message: str) -> None:
    """Every rank gets here, and one of them logs."""
    if is_group_leader():
        logger.info(message)
