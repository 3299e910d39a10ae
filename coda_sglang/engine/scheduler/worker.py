"""Coda's state for one scheduler: follows each request, and calls the decisions in turn."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

from coda_sglang.config import CodaConfig
from coda_sglang.engine.observe.metrics import WorkerMetrics
from coda_sglang.engine.scheduler.broken_prefixes import BrokenPrefixWarning
from coda_sglang.engine.scheduler.cache import CacheReader, namespace_of
from coda_sglang.engine.scheduler.clock import SharedClock
from coda_sglang.engine.scheduler.counters import Counters
from coda_sglang.engine.scheduler.prices import Admission, Plan
from coda_sglang.engine.scheduler.reclaim import Reclaimer
from coda_sglang.engine.scheduler.replies import ReplyReader
from coda_sglang.engine.scheduler.steps import OverloadControl, demand_of, parked_in_order
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.cost import CostModel, DecodeCost
from coda_sglang.policy.overload.working_set import WorkingSet
from coda_sglang.policy.sessions.table import SessionTable

# Sessions are remembered for this many times the tokens that the cache holds.
_REMEMBERED_CACHES = 4
_EXPIRY_CHECK_MS = 60_000.0


class Worker:
    def __init__(
        self,
        config: CodaConfig,
        costs: tuple[CostModel, DecodeCost],
        cache: CacheReader,
        replies: ReplyReader,
        clock: SharedClock,
        *,
        request_slots: int,
    ) -> None:
        self.config = config
        self.clock = clock
        self.replies = replies
        self.counters = Counters()
        self.metrics: WorkerMetrics | None = None
        self.sessions = SessionTable(max_tokens=_REMEMBERED_CACHES * cache.capacity_tokens)
        self.admission = Admission(config, costs[0], cache, clock)
        self.working_set = WorkingSet(
            costs[1],
            device_tokens=cache.device_tokens,
            request_slots=request_slots,
            target_token_ms=config.target_token_ms,
            max_park_ms=config.max_park_s * 1e3,
        )
        self.overload = None
        if config.overload == "auto":
            self.overload = OverloadControl(self.working_set, self.sessions, costs[0], cache)
        self.reclaimer = None
        if config.reclaim == "tool-aware" and cache.lru_limitation is None:
            self.reclaimer = Reclaimer(self.sessions, cache)
        self.waiting: dict[Ticket, Any] = {}
        self.running: dict[Ticket, Any] = {}
        self._identity = object()
        self._arrivals = itertools.count()
        self._expired_ms = 0.0
        self._anyone_left = False
        self._broken_prefixes = BrokenPrefixWarning()

    def enqueue(self, req: Any) -> None:
        """Called for a new request, and again after each retraction."""
        if not self._knows(req):
            # After a quick tool it can arrive before the step that would see its last turn end.
            self._end(self._finished())
            req.coda = self._new_ticket(req)
        ticket = req.coda
        self.running.pop(ticket, None)
        self.waiting[ticket] = req
        ticket.cache_version = -1
        self.admission.must_retry = True
        # Matching a burst as it arrives keeps it from landing on one decision.
        if ticket.is_parked or len(self.waiting) > self.config.frontier:
            self.admission.price_now(req)
        if self.reclaimer is not None:
            self.reclaimer.note_use(ticket.session, req)

    def queue_allowance(self, req: Any) -> int:
        """Queue places to add for `req`: parked requests must not shut out a known session."""
        parked = sum(ticket.is_parked for ticket in self.waiting)
        if not parked or self._knows(req):
            return parked
        return parked if self.sessions.find(req.origin_input_ids, namespace_of(req)) else 0

    def begin_step(self, queue: Any, steps: int, *, after_decode: bool) -> None:
        now_ms = self.clock.now_ms
        if self.overload is not None:
            self.overload.time_step(after_decode, steps, self.running, now_ms)
        self._forget_ended(queue)
        anyone_left, self._anyone_left = self._anyone_left, False
        if self.overload is not None and (anyone_left or self.overload.is_due(now_ms)):
            self.admission.must_retry |= self.overload.rebalance(self.running, self.waiting, now_ms)
        if self.reclaimer is not None and self.reclaimer.is_due(now_ms):
            parked = [ticket.session for ticket in parked_in_order(self.waiting)]
            seated = [ticket.session for ticket in reversed(self.waiting) if not ticket.is_parked]
            self.reclaimer.reorder(parked, seated, now_ms)
        if now_ms - self._expired_ms >= _EXPIRY_CHECK_MS:
            self._expired_ms = now_ms
            self.sessions.expire(now_ms)

    def _forget_ended(self, queue: Any) -> None:
        """SGLang ends requests in many places, so Coda looks for itself."""
        ended = self._finished()
        if len(queue) != len(self.waiting):
            ended += self.waiting.keys() - {req.coda for req in queue}
        self._end(ended)

    def _finished(self) -> list[Ticket]:
        return [t for t, req in self.running.items() if req.finished() or req.to_finish]

    def _end(self, ended: list[Ticket]) -> None:
        self._anyone_left |= bool(ended)
        # In one order on every rank.
        for ticket in sorted(ended, key=lambda ticket: ticket.arrival):
            req = self.running.pop(ticket, None) or self.waiting.pop(ticket)
            # Speculation can write past the reply's end.
            waits_on, reply = self.replies.waits_on(req), req.output_ids_through_stop
            self.sessions.leave(ticket.session, reply, waits_on, self.clock.now_ms)
            self.counters.parked_aborts += ticket.is_parked
            if waits_on is not None:
                self.working_set.observe_reply(len(reply))
            if self.reclaimer is not None:
                self.reclaimer.note_use(ticket.session, req)
                if waits_on is not None:
                    self.reclaimer.note_reply(ticket.session)

    def plan(
        self, chunked: Any, adder: Any, has_adapter: Callable[[Any], bool], *, is_idle: bool
    ) -> Plan:
        self.counters.decisions += 1
        seated = (req for ticket, req in self.waiting.items() if not ticket.is_parked)
        began_s = time.perf_counter()
        plan = self.admission.plan(
            seated, chunked, adder, has_adapter, is_idle=is_idle, backfill=self._backfill
        )
        if self.metrics is not None:
            self.metrics.observe_decision(time.perf_counter() - began_s)
        return plan

    def forget_sessions(self) -> None:
        self.sessions.clear()
        if self.reclaimer is not None:
            self.reclaimer.clear()

    def record(self, batch: Any, resumed: Any) -> None:
        """Take note of the prefill batch that SGLang built. `resumed` was half done before it."""
        self.admission.must_retry = True
        now_ms = self.clock.now_ms
        started = {req.coda: req for req in batch.reqs if self.waiting.pop(req.coda, None)}
        self.running |= started
        oldest_left = min((ticket.arrival for ticket in self.waiting), default=math.inf)
        for ticket, req in started.items():
            if ticket.admitted_ms is not None:
                self.counters.readmitted += 1
                continue
            ticket.admitted_ms, ticket.session.unserved_since_ms = now_ms, None
            if self.reclaimer is not None:
                self.reclaimer.note_start(ticket.session)
            if self.metrics is not None:
                self.metrics.observe_admission(now_ms - ticket.ready_ms, ticket.cost_ms)
            self.counters.count_admission(
                req,
                overdue=self.admission.policy.is_overdue(ticket, now_ms),
                ahead=ticket.arrival > oldest_left,
                beside_chunk=resumed is not None,
            )

    def _knows(self, req: Any) -> bool:
        """After a fault, a request may still carry a ticket from the worker before this one."""
        return hasattr(req, "coda") and req.coda.issuer == self._identity

    def _new_ticket(self, req: Any) -> Ticket:
        prompt, namespace = req.origin_input_ids, namespace_of(req)
        arrival = self.sessions.arrive(prompt, namespace, self.clock.now_ms)
        broken_at = None if arrival.is_continuation else self.sessions.broken_at(prompt, namespace)
        self.counters.arrivals += 1
        self.counters.continuations += arrival.is_continuation
        self.counters.broken_prefixes += broken_at is not None
        self._broken_prefixes.observe(broken_at, len(prompt))
        ticket = Ticket(
            arrival.ready_ms,
            next(self._arrivals),
            issuer=self._identity,
            session=arrival.session,
            context_tokens=len(prompt),
        )
        if self.working_set.engaged:
            seated = (t for t in (*self.running, *self.waiting) if not t.is_parked)
            ticket.is_parked = self.working_set.parks(demand_of(seated), len(prompt))
            self.counters.parked_total += ticket.is_parked
        self.working_set.observe_arrival(len(prompt))
        return ticket

    def _backfill(self, blocked: Ticket, younger: list[Ticket]) -> list[Ticket]:
        light = [t for t in younger if self.working_set.is_light(t.context_tokens)]
        overdue_ms = blocked.ready_ms + self.config.max_wait_ms
        passed = [t for t in self.running if (t.admitted_ms or 0) >= overdue_ms]
        held = sum(ticket.footprint_tokens for ticket in (blocked, *passed))
        count = self.working_set.backfill(held, [t.footprint_tokens for t in light])
        return light[:count]
