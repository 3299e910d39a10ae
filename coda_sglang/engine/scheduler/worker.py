"""One scheduling pass, from top to bottom: observe, decide, apply."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from coda_sglang.config import CodaConfig
from coda_sglang.engine import compat
from coda_sglang.engine.contract import Batch, Request, Scheduler
from coda_sglang.engine.modes.lora import mark_adapters
from coda_sglang.engine.scheduler.adder import Attempt, PlannedAdder, budget_of
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.changes import Changes
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.engine.scheduler.ledger import Ledger
from coda_sglang.engine.scheduler.prices import Prices
from coda_sglang.engine.scheduler.reclaim import Reclaim
from coda_sglang.engine.scheduler.retraction import can_pause, can_set_aside, pause, set_aside
from coda_sglang.engine.scheduler.steps import StepTimer
from coda_sglang.engine.scheduler.storage import Fetcher
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.candidate import Standing, by_age, by_rank_and_age
from coda_sglang.policy.admission.order import Order
from coda_sglang.policy.admission.plan import (
    Plan,
    Situation,
    beside_chunk,
    choose,
    fits,
)
from coda_sglang.policy.admission.users import places
from coda_sglang.policy.admission.waits import why_waiting
from coda_sglang.policy.overload.control import Moment, OverloadControl
from coda_sglang.policy.overload.preemption import victim


class Metrics(Protocol):
    def observe_admission(self, wait_ms: float, cost_ms: float) -> None: ...
    def observe_decision(self, seconds: float) -> None: ...
    def refresh(self, now_ms: float) -> None: ...


@dataclass
class Worker:
    scheduler: Scheduler
    # The settings as the operator gave them. `config` has the defaults filled in.
    given: CodaConfig
    cache: CacheReader
    prices: Prices
    changes: Changes
    ledger: Ledger
    steps: StepTimer
    order: Order
    overload: OverloadControl
    reclaim: Reclaim
    fetcher: Fetcher
    metrics: Metrics
    config: CodaConfig = field(init=False)

    def enqueue(self, req: Request) -> None:
        self.ledger.enqueue(req, CLOCK.now_ms)
        # Overload control and users' turns go by prices, so no request is without one.
        self._price([req])

    def run_pass(
        self, build_batch: Callable[[], Any], running: Batch, guarded: Callable[..., Any]
    ) -> Any:
        """`build_batch` is SGLang's own pass, which runs even if one of Coda's steps has failed."""
        resumed = self.scheduler.chunked_req
        guarded(self._observe, running)
        attempt = None
        if self.config.enabled:
            attempt = guarded(self._decide, running)
            if attempt is not PlannedAdder.attempt:
                PlannedAdder.attempt, PlannedAdder.guarded = attempt, guarded
            # SGLang skips its loop while this latch is set. Coda holds it for as long as nothing
            # changes, where SGLang would hold it until a running request ends.
            running.batch_is_full = attempt is None and bool(self.ledger.waiting)
        built = build_batch()
        guarded(self._record, attempt, built.batch_to_run, resumed)
        return built

    def _observe(self, running: Batch) -> None:
        ledger, now_ms = self.ledger, CLOCK.now_ms
        self.steps.observe(ledger.running, now_ms)
        ledger.forget_ended(self.scheduler.waiting_queue, now_ms)
        if ledger.calls_for_a_review(now_ms):
            self._review(now_ms)
        if self.config.enabled:
            self.reclaim.reorder(ledger.waiting, self.overload, now_ms)
        ledger.sessions.expire(now_ms)

    def _review(self, now_ms: float) -> None:
        ledger = self.ledger
        # Someone else may have computed the prompt of the first at the door.
        cold = (ticket for ticket in ledger.waiting if ticket.standing is Standing.COLD)
        if first := min(cold, key=by_rank_and_age, default=None):
            self._price([ledger.waiting[first]])
        standings = self.overload.review(ledger.running, ledger.waiting, now_ms)
        if ledger.set_standings(standings, now_ms):
            self.changes.note_unfinished_pass()

    def _price(self, reqs: list[Request]) -> None:
        self.changes.observe_cache()
        self.prices.refresh(reqs, self.changes.cache_version)

    def _decide(self, running: Batch) -> Attempt | None:
        scheduler, ledger, began_s = self.scheduler, self.ledger, time.perf_counter()
        chunked, count = scheduler.chunked_req, len(running.reqs)
        if not ledger.waiting and chunked is None:
            return None
        counts = len(ledger.waiting), count, ledger.offers
        if not self.changes.call_for_a_decision(counts, CLOCK.now_ms) and count:
            # SGLang would resume a prefill that the last plan held.
            return PlannedAdder.attempt if chunked else None

        offered = {t: req for t, req in ledger.waiting.items() if t.is_offered}
        situation = self._situation(running, offered)
        frontier = self._price_frontier(situation, offered)
        self._give_places(offered)
        self.fetcher.fetch(self._in_turn(situation, frontier), offered, situation.now_ms)
        moment = Moment(CLOCK.now_ms, self.steps.decoded_ms, self.steps.prefilled_ms)
        situation = situation._replace(
            affords=self.overload.affords(ledger.running, offered, moment)
        )
        plan = choose(situation, frontier, offered, ledger.running)
        ledger.counters.decisions += 1
        self.metrics.observe_decision(time.perf_counter() - began_s)
        slots = scheduler.get_num_allocatable_reqs(count, running_batch=running)
        for ticket in frontier:
            ticket.story.waits.switch(why_waiting(situation, ticket, slots > 0), situation.now_ms)
        if chunked is None and slots <= 0:
            plan = Plan(self._preempting(plan))
        if chunked is None and not plan.picks:
            self._preempt(situation, offered, running, has_slot=slots > 0)
            return None
        if chunked is not None and plan.sets_chunk_aside:
            if set_aside(scheduler, chunked):
                ledger.counters.set_aside += 1
            else:
                self.changes.note_unfinished_pass()
                plan = Plan(holds_chunk=True)
        picks = {offered[ticket]: None for ticket in plan.picks}
        if picks:
            queue = scheduler.waiting_queue
            compat.reorder(queue, [*picks, *(req for req in queue if req not in picks)])
        return Attempt(scheduler, self.cache, situation, [*picks], plan)

    def _give_places(self, offered: dict[Ticket, Request]) -> None:
        # Within one user's requests, the order must not depend on the last decision's places.
        for ticket in offered:
            ticket.place = 0
        in_order = partial(self.order.order, now_ms=CLOCK.now_ms)
        for ticket, place in places(self.ledger.running, offered, in_order).items():
            ticket.place = place

    def _situation(self, running: Batch, offered: dict[Ticket, Request]) -> Situation:
        scheduler, chunked = self.scheduler, self.scheduler.chunked_req
        for ticket, req in self.ledger.running.items():
            ticket.output_tokens = len(req.output_ids)
        mark_adapters(scheduler, self.ledger.running.values(), offered.values())
        room, chunk_tokens = budget_of(scheduler, running)
        has_control = self.overload.reason_off is None
        situation = Situation(
            CLOCK.now_ms,
            self.order,
            room,
            self.cache.page_size,
            self.cache.device_tokens,
            chunk_tokens,
            is_idle=chunked is None and not running.reqs,
            makes_room=has_control,
            light_tokens=self.ledger.traffic.light_tokens,
            may_set_aside=has_control and chunked is not None and can_set_aside(scheduler, chunked),
        )
        return beside_chunk(situation, self.prices.of_rest(chunked)) if chunked else situation

    def _in_turn(self, situation: Situation, frontier: list[Ticket]) -> Iterator[Ticket]:
        yield from situation.order.order(frontier, situation.now_ms)

    def _preempting(self, plan: Plan[Ticket]) -> list[Ticket]:
        """With no slot free, only SGLang's preemption by priority can admit anyone."""
        if not self.scheduler.enable_priority_preemption:
            return []
        lowest = min((ticket.rank for ticket in self.ledger.running), default=0)
        least_gap = self.scheduler.priority_scheduling_preemption_threshold
        return [ticket for ticket in plan.picks if ticket.rank - lowest > least_gap]

    def _preempt(
        self, situation: Situation, offered: dict[Ticket, Request], running: Batch, has_slot: bool
    ) -> None:
        decoding = [r.coda for r in running.reqs if r.coda in self.ledger.running and can_pause(r)]
        bound_ms = (self.config.max_park_s or math.inf) * 1e3
        if paused := victim(situation, offered, decoding, bound_ms, has_slot=has_slot):
            pause(self.scheduler, running, self.ledger.running[paused], CLOCK.now_ms)
            self.ledger.counters.preempted += 1

    def _price_frontier(self, situation: Situation, offered: dict[Ticket, Request]) -> list[Ticket]:
        size, changes, may_fit = self.config.frontier, self.changes, partial(fits, situation)
        frontier = situation.order.frontier([*offered], size, may_fit, situation.now_ms)
        # Back to front, so that the likeliest picks are the last to be evicted. An eviction
        # alone cannot make a request fit.
        hopeful = (
            t for t in frontier[::-1] if t.cache_version < changes.growth_version or may_fit(t)
        )
        self.prices.refresh([offered[ticket] for ticket in hopeful], changes.cache_version)
        return frontier

    def _record(
        self, attempt: Attempt | None, batch: Batch | None, resumed: Request | None
    ) -> None:
        if batch is not None or (attempt is not None and not attempt.is_settled):
            self.changes.note_unfinished_pass()
        if batch is None:
            return
        ledger, now_ms = self.ledger, CLOCK.now_ms
        admitted = ledger.start(batch.reqs, now_ms)
        oldest_left = min(map(by_age, ledger.waiting), default=(math.inf, 0))
        for req in admitted:
            self.metrics.observe_admission(now_ms - req.coda.ready_ms, req.coda.cost_ms)
            ledger.counters.count_admission(
                req,
                overdue=now_ms - req.coda.ready_ms >= self.config.max_wait_ms,
                ahead=by_age(req.coda) > oldest_left,
                beside_chunk=resumed is not None,
            )
