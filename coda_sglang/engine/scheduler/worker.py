"""One scheduling pass, from top to bottom: observe, price, decide, apply and record."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial

from coda_sglang.config import CodaConfig
from coda_sglang.engine import compat
from coda_sglang.engine.contract import Batch, Request, Scheduler
from coda_sglang.engine.observe.metrics import Metrics
from coda_sglang.engine.scheduler.adder import Attempt, budget_of, without_adapter
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.changes import Changes, scan_interval_ms
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.engine.scheduler.decision import Decision
from coda_sglang.engine.scheduler.ledger import Ledger
from coda_sglang.engine.scheduler.outlook import SAMPLE_MS, Outlook
from coda_sglang.engine.scheduler.prices import Prices
from coda_sglang.engine.scheduler.retraction import can_pause, can_set_aside, pause, set_aside
from coda_sglang.engine.scheduler.steps import Step, StepTimer
from coda_sglang.engine.scheduler.storage import Fetcher, JustInTime
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.http.streams import too_busy
from coda_sglang.policy.admission.candidate import by_age
from coda_sglang.policy.admission.control import Overload
from coda_sglang.policy.admission.order import NO_USER_RANKS, TieredAging, frontier_size
from coda_sglang.policy.admission.pacing import longest_stall_ms, slack_ms
from coda_sglang.policy.admission.plan import (
    Plan,
    Situation,
    beside_chunk,
    choose,
    fits_once_ready,
)
from coda_sglang.policy.admission.preemption import outranking, victim
from coda_sglang.policy.admission.rules import Rules
from coda_sglang.policy.admission.waits import why_waiting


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
    order: TieredAging
    overload: Overload
    fetcher: Fetcher
    outlook: Outlook
    metrics: Metrics
    config: CodaConfig = field(init=False)
    _reviewed_all_ms: float = field(init=False, default=-math.inf)

    def adapt_rules(self, rules: Rules) -> Rules:
        """A split server overrides this to adjust the operator's rules."""
        return rules

    def new_fetcher(self) -> Fetcher:
        if not (self.overload.is_on and self.scheduler.enable_hicache_storage):
            return Fetcher()
        return JustInTime(self.scheduler, self.cache, self.prices)

    def begin_step(self) -> None:
        in_flight = compat.has_step_in_flight(self.scheduler)
        self.steps.observe(self.ledger.running, CLOCK.now_ms, in_flight)

    def prepare(self, running: Batch) -> Decision:
        """Decides without changing SGLang's requests, so the decision can still be discarded."""
        ledger, now_ms = self.ledger, CLOCK.now_ms
        self._observe(now_ms)
        refused = self._past_accepted_wait(now_ms)
        if not self.config.enabled:
            ledger.reclaim.clear()
            return Decision()
        if refused:
            return Decision(too_busy=refused, is_provisional=True)
        began_s, decision = time.perf_counter(), Decision()
        if ledger.waiting or self.scheduler.chunked_req is not None:
            situation = self._situation(running)
            frontier = self._price(situation)
            has_new_states = self.review(ledger.waiting, now_ms)
            decision = self._decide(situation, frontier, running)
            is_provisional = has_new_states or bool(decision.fetch_actions.begun)
            decision = decision._replace(is_provisional=is_provisional)
            ledger.counters.decisions += 1
            self.metrics.observe_decision(time.perf_counter() - began_s)
        else:
            self.review((), now_ms)
        allocates = bool(
            decision.plan.picks or decision.fetch_actions.begun or self.scheduler.chunked_req
        )
        return decision._replace(
            touched=ledger.reclaim.reorder(ledger.waiting, self.overload, now_ms, allocates)
        )

    def review(self, waiting: Collection[Ticket], now_ms: float) -> bool:
        """Lets overload control park and unpark requests. Returns whether any state changed."""
        ledger, reviewed = self.ledger, self._offered(waiting)
        ledger.traffic.observe_load([*ledger.running, *reviewed], ledger.target, now_ms)
        if not self.overload.is_on:
            return False
        # When very many requests are parked, they are reviewed only at intervals.
        if now_ms - self._reviewed_all_ms >= scan_interval_ms(len(waiting) - len(reviewed)):
            self._reviewed_all_ms, reviewed = now_ms, list(waiting)
        ledger.note_due(reviewed, self.overload.due(reviewed, ledger.running, now_ms))
        states = self.overload.review(reviewed, self.order, ledger.running, waiting, now_ms)
        return ledger.note_states(states, now_ms)

    def apply(self, decision: Decision, running: Batch) -> Attempt | None:
        """Carries out a decision, and returns what SGLang's admission loop should try, if any."""
        scheduler, ledger, plan = self.scheduler, self.ledger, decision.plan
        for ticket, message in decision.too_busy.items():
            compat.refuse(scheduler, ledger.note_too_busy(ticket, CLOCK.now_ms), message)
        ledger.reclaim.touch(decision.touched)
        self.fetcher.run(decision.fetch_actions, ledger.waiting)
        if decision.paused is not None:
            pause(scheduler, running, ledger.note_pause(decision.paused, CLOCK.now_ms))
        if decision.is_provisional:
            self.changes.decide_again()
        chunked = scheduler.chunked_req
        if chunked is not None and plan.sets_chunk_aside:
            if compat.has_chunk_in_flight(chunked):
                self.changes.decide_again()
                return None
            ledger.note_set_aside(chunked)
            set_aside(scheduler, chunked)
        if decision.situation is None or (chunked is None and not plan.picks):
            return None
        picks = {ledger.waiting[ticket]: ticket for ticket in plan.picks}
        if picks:
            queue = scheduler.waiting_queue
            compat.reorder(queue, [*picks, *(req for req in queue if req not in picks)])
        return Attempt(scheduler, self.cache, decision.situation, picks, plan)

    def record(self, attempt: Attempt | None, batch: Batch | None, resumed: Request | None) -> None:
        ledger, now_ms = self.ledger, CLOCK.now_ms
        if attempt is not None:
            ledger.note_no_memory(attempt.refused, now_ms)
        if batch is None:
            return
        admitted = ledger.start(batch.reqs, now_ms)
        for ticket in admitted:
            kv_held = self.cache.not_evicted(ledger.running[ticket], ticket.facts.repeated_tokens)
            ledger.note_kv(ticket, kv_held, now_ms)
        self.count_admissions(admitted, beside_chunk=resumed is not None)

    def count_admissions(self, admitted: list[Ticket], *, beside_chunk: bool) -> None:
        ledger, now_ms = self.ledger, CLOCK.now_ms
        oldest_left = min(map(by_age, ledger.waiting), default=(math.inf, 0))
        for ticket in admitted:
            waited_ms = now_ms - ticket.facts.ready_ms
            self.metrics.observe_admission(waited_ms, ticket.price.cost_ms)
            ledger.counters.count_admission(
                ticket.log,
                overdue=waited_ms >= self.config.max_wait_ms,
                ahead=by_age(ticket) > oldest_left,
                beside_chunk=beside_chunk,
            )

    def end_step(self, batch: Batch | None) -> None:
        self.steps.last = Step.of(batch, self.prices.of_prefill_ms(batch))
        if batch is None and any(each.reqs for each in compat.micro_batches(self.scheduler)):
            # An empty micro-batch still adds to the time per token of the pipeline's other replies.
            self.steps.last = Step(is_plain_decode=True)

    def slack_ms(self) -> float:
        return slack_ms(self.ledger.running, self.overload.rules.target, self.steps.moment)

    def _observe(self, now_ms: float) -> None:
        ledger = self.ledger
        ledger.observe(compat.waiting_in(self.scheduler), now_ms)
        self.fetcher.observe(ledger.waiting, now_ms)
        # Overload control and user ranks read prices, so every request is priced when it is queued.
        self.prices.refresh(ledger.take_newcomers())
        self.outlook.observe(self.order, self.overload, now_ms)

    def _past_accepted_wait(self, now_ms: float) -> dict[Ticket, str]:
        """Returns the requests whose expected wait exceeds their limit, with an error message.

        A request is checked once, after it has waited for a second. Most requests start sooner,
        and the forecast does not cover those.
        """
        default_s = self.config.max_expected_wait_s
        limits_s = {
            ticket: default_s if ticket.sender.max_wait_s is None else ticket.sender.max_wait_s
            for ticket in self.ledger.take_refusable(now_ms - SAMPLE_MS)
        }
        if not any(limits_s.values()):
            return {}
        waits_ms = self.outlook.waits_ms(self.order, self.overload, now_ms)
        return {
            ticket: too_busy(f"A new task would wait for about {waits_ms[ticket] / 1e3:,.0f} s.")
            for ticket, limit_s in limits_s.items()
            if 0 < limit_s * 1e3 < waits_ms[ticket]
        }

    @staticmethod
    def _offered(waiting: Iterable[Ticket]) -> list[Ticket]:
        return [ticket for ticket in waiting if ticket.state.is_offered]

    def _situation(self, running: Batch) -> Situation:
        ledger, target = self.ledger, self.overload.rules.target
        scheduler, chunked = self.scheduler, self.scheduler.chunked_req
        room, chunk_tokens = budget_of(scheduler, running)
        slots = scheduler.get_num_allocatable_reqs(len(running.reqs), running_batch=running)
        situation = Situation(
            CLOCK.now_ms,
            self.order,
            room,
            self.cache.page_size,
            self.cache.device_tokens,
            chunk_tokens,
            is_idle=chunked is None and not (running.reqs or self.ledger.running),
            reserves_for_overdue=self.overload.is_on,
            light_tokens=self.ledger.traffic.light_tokens,
            longest_stall_ms=longest_stall_ms(ledger.running, target, self.steps.moment),
            free_slots=max(0, slots),
            without_adapter=without_adapter(scheduler, ledger.running.values(), ledger.waiting),
        )
        if chunked is None:
            return situation
        ticket = self.ledger.tickets[chunked]
        self.prices.refresh_chunked(ticket, chunked)
        may_set_aside = self.overload.is_on and can_set_aside(
            scheduler, chunked, ticket.progress.set_aside_tokens
        )
        return beside_chunk(situation._replace(may_set_aside=may_set_aside), ticket)

    def _price(self, situation: Situation) -> list[Ticket]:
        """Refreshes the prices of the requests most likely to be admitted, and returns them."""
        ledger, order, now_ms = self.ledger, self.order, situation.now_ms
        offered, may_fit = self._offered(ledger.waiting), partial(fits_once_ready, situation)
        size = frontier_size(self.config.frontier, situation.free_slots)
        user_ranks = (
            order.user_ranks(ledger.running, offered, now_ms)
            if len(offered) > size
            else NO_USER_RANKS
        )
        frontier = order.frontier(offered, size, may_fit, now_ms, user_ranks)
        # An eviction alone cannot make a request fit.
        grown = self.changes.growth_version
        stale = (t for t in frontier if t.price.cache_version < grown or may_fit(t))
        self.prices.refresh({ticket: ledger.waiting[ticket] for ticket in stale})
        return frontier

    def _decide(self, situation: Situation, priced: list[Ticket], running: Batch) -> Decision:
        scheduler, ledger, now_ms = self.scheduler, self.ledger, situation.now_ms
        offered, frontier = self._offered(ledger.waiting), self._offered(priced)
        user_ranks = self.order.user_ranks(ledger.running, offered, now_ms)
        situation = situation._replace(user_ranks=user_ranks)
        # A fetch, or a call to the decode server, would let a request bypass the door.
        inside = [t for t in frontier if not (t.state.is_parked and self.overload.holds(t))]
        fetch_actions = self.fetcher.plan(
            partial(self.order.order, inside, now_ms, user_ranks),
            lambda ticket: situation.has_slot and fits_once_ready(situation, ticket),
            now_ms,
        )
        for ticket in frontier:
            ticket.log.waits.switch(why_waiting(situation, ticket), now_ms)
        plan, paused = choose(situation, frontier, offered, ledger.running), None
        if situation.chunked is None and not situation.has_slot:
            # Only SGLang's preemption by priority can admit a request into a full batch.
            gap = scheduler.priority_scheduling_preemption_threshold
            least_gap = gap if scheduler.enable_priority_preemption else math.inf
            plan = Plan(outranking(plan.picks, ledger.running, least_gap))
        if situation.chunked is None and not plan.picks:
            in_batch = set(running.reqs)
            replies = [t for t, req in ledger.running.items() if req in in_batch and can_pause(req)]
            paused = victim(situation, offered, replies, self.overload.rules.bound_ms)
        return Decision(situation, plan, paused, fetch_actions)
