"""Tracks each request from the queue to its end, and updates its session and its task."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX

from coda_sglang.engine import compat
from coda_sglang.engine.contract import Batch, Request, Scheduler
from coda_sglang.engine.observe.counters import Counters, ModeClock
from coda_sglang.engine.observe.losses import BrokenPrefixWarning, Lost
from coda_sglang.engine.observe.request_log import RequestLogs
from coda_sglang.engine.scheduler.cache import namespace_of
from coda_sglang.engine.scheduler.hints import hint_of, sender_in
from coda_sglang.engine.scheduler.priorities import Priorities
from coda_sglang.engine.scheduler.reclaim import Reclaim
from coda_sglang.engine.scheduler.replies import ReplyReader
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.candidate import Facts, State, by_age
from coda_sglang.policy.admission.fetch import Fetch
from coda_sglang.policy.admission.rules import Target
from coda_sglang.policy.admission.traffic import Traffic
from coda_sglang.policy.admission.waits import PARKED, QUEUE
from coda_sglang.policy.sessions.ids import Speaker
from coda_sglang.policy.sessions.matching import Relation
from coda_sglang.policy.sessions.table import SessionTable
from coda_sglang.policy.sessions.tasks import Tasks
from coda_sglang.policy.sessions.tool_calls import PERSON


@dataclass(eq=False)
class Ledger:
    sessions: SessionTable
    replies: ReplyReader
    traffic: Traffic
    target: Target
    reclaim: Reclaim
    counters: Counters
    priorities: Priorities
    page_size: int
    may_refuse: bool
    mode: ModeClock = field(default_factory=ModeClock)
    has_fetcher: bool = False
    request_logs: RequestLogs = field(default_factory=RequestLogs)
    waiting: dict[Ticket, Request] = field(default_factory=dict)
    running: dict[Ticket, Request] = field(default_factory=dict)
    tickets: dict[Request, Ticket] = field(default_factory=dict)
    # Queued since the last pass, for the first time or after a retraction.
    _newcomers: list[Ticket] = field(default_factory=list)
    # Requests that begin a task, oldest first, until their expected wait has been checked.
    _refusable: deque[Ticket] = field(default_factory=deque)
    _tasks: Tasks = field(default_factory=Tasks)
    _broken_prefixes: BrokenPrefixWarning = field(default_factory=BrokenPrefixWarning)

    @property
    def parked(self) -> list[Ticket]:
        return [ticket for ticket in self.waiting if ticket.state.is_parked]

    def enqueue(self, req: Request, now_ms: float) -> None:
        """Called for a new request, and again after each retraction."""
        if (ticket := self.tickets.get(req)) is None:
            # After a quick tool, a request can arrive before a pass has seen its predecessor end.
            self._end(self._finished(), now_ms)
            ticket = self._open(req)
            self._broken_prefixes.observe(ticket.log.rewrite, len(req.origin_input_ids))
            self.counters.count_arrival(ticket.facts.is_continuation, ticket.log.rewrite)
            if self.may_refuse and (ticket.task.is_refused or _begins_task(ticket)):
                self._refusable.append(ticket)
        elif self.running.pop(ticket, None):
            self._move(ticket, State.QUEUED, now_ms)
        self._wait(ticket, req)

    def adopt(self, scheduler: Scheduler, running: Batch, now_ms: float) -> None:
        """After a fault, starts tracking the requests that SGLang has queued or started."""
        for req in filter(None, (*running.reqs, scheduler.chunked_req)):
            self.running[ticket := self._open(req)] = req
            self._move(ticket, State.RUNNING, now_ms)
            self._note_admission(ticket, req, now_ms)
        for req in sorted(compat.waiting_in(scheduler), key=lambda req: req.coda_arrival):
            self._wait(self._open(req), req)

    def extra_queue_slots(self, req: Request) -> int:
        """For a known session, parked requests do not count towards `--max-queued-requests`."""
        if not (parked := len(self.parked)):
            return 0
        client_id = sender_in(req).ids.session
        found = self.sessions.find(req.origin_input_ids, namespace_of(req), client_id)
        return parked if found and found.relation is not Relation.FORKS else 0

    def observe(self, queue: Collection[Request], now_ms: float) -> None:
        """Polls for ended requests, because SGLang ends them in too many places to hook."""
        ended = self._finished()
        if len(queue) != len(self.waiting):
            ended += self.waiting.keys() - {self.tickets[req] for req in queue}
        self._end(ended, now_ms)
        for ticket, req in self.running.items():
            ticket.progress = ticket.progress._replace(output_tokens=len(req.output_ids))
        self.sessions.expire(now_ms)

    def take_newcomers(self) -> dict[Ticket, Request]:
        """Returns the newly queued requests, and notes that pricing will mark their KV as used."""
        newest_first = sorted(self._newcomers, key=by_age, reverse=True)
        newcomers = {t: self.waiting[t] for t in newest_first if t in self.waiting}
        self._newcomers.clear()
        for ticket, req in newcomers.items():
            self.reclaim.note_use(ticket.session, req)
        return newcomers

    def take_refusable(self, before_ms: float) -> list[Ticket]:
        """Pops the new tasks that arrived by `before_ms`, and returns those not yet admitted."""
        taken = []
        while self._refusable and self._refusable[0].log.arrived_ms <= before_ms:
            taken.append(self._refusable.popleft())
        return [t for t in taken if t in self.waiting and t.progress.admitted_ms is None]

    def note_too_busy(self, ticket: Ticket, now_ms: float) -> Request:
        """Ends a refused request at once, since its agent may send another before the next pass."""
        req, ticket.task.is_refused = self.waiting[ticket], True
        self.counters.refused["expected_wait"] += 1
        # Unparked first, or the refusal would count in `parked_aborts`.
        self._move(ticket, State.QUEUED, now_ms)
        self._end([ticket], now_ms)
        return req

    def update_priorities(self) -> None:
        for req, ticket in self.tickets.items():
            priority = self.priorities.of(req, ticket.facts.user, ticket.task)
            ticket.facts = ticket.facts._replace(priority=priority)
            ticket.session.priority = priority

    def configure(self, target: Target, now_ms: float, is_enabled: bool, has_fetcher: bool) -> None:
        self.target, self.has_fetcher = target, has_fetcher
        self.mode.switch(is_enabled, now_ms)

    def unpark(self, now_ms: float) -> None:
        """Unparks all requests when overload control is off. Their deadline is then W_max."""
        for ticket in self.waiting:
            self._move(ticket, State.QUEUED, now_ms)
            ticket.progress = ticket.progress._replace(was_parked=False, is_due=False)

    def note_due(self, reviewed: Iterable[Ticket], due: Container[Ticket]) -> None:
        for ticket in reviewed:
            if ticket.progress.is_due != (ticket in due):
                ticket.progress = ticket.progress._replace(is_due=ticket in due)

    def note_states(self, states: Mapping[Ticket, State], now_ms: float) -> bool:
        """Returns whether any state changed, which may bring another request to the front."""
        changed = {ticket: state for ticket, state in states.items() if ticket.state is not state}
        for ticket, state in changed.items():
            self._move(ticket, state, now_ms)
        return bool(changed)

    def note_no_memory(self, refused: Iterable[Ticket], now_ms: float) -> None:
        for ticket in refused:
            ticket.progress = ticket.progress._replace(refused_ms=now_ms)

    def note_pause(self, ticket: Ticket, now_ms: float) -> Request:
        """Resets a paused request's age, so that it waits like a new request."""
        ticket.facts = ticket.facts._replace(ready_ms=now_ms)
        ticket.progress = ticket.progress._replace(was_paused=True)
        self.counters.preempted += 1
        return self.running[ticket]

    def note_set_aside(self, chunked: Request) -> None:
        ticket = self.tickets[chunked]
        ticket.progress = ticket.progress._replace(set_aside_tokens=chunked.prefix_len)
        self.counters.set_aside += 1

    def start(self, reqs: list[Request], now_ms: float) -> list[Ticket]:
        """Marks a batch's requests as running, and returns those admitted for the first time."""
        admitted = []
        for req in reqs:
            if (ticket := self.tickets.get(req)) is None or not self.waiting.pop(ticket, None):
                continue
            self.running[ticket] = req
            self._move(ticket, State.RUNNING, now_ms)
            if ticket.progress.admitted_ms is None:
                self._note_admission(ticket, req, now_ms)
                admitted.append(ticket)
            else:
                self.counters.readmitted += 1
        return admitted

    def note_kv(self, ticket: Ticket, kv_held: int, now_ms: float) -> None:
        """Logs which tiers a newly admitted request's KV came from, and how much was lost."""
        log, req = ticket.log, self.running[ticket]
        length = len(req.origin_input_ids)
        cached = req.cached_tokens_device, req.cached_tokens_host, req.cached_tokens_storage
        log.kv_tokens = *cached, length - req.cached_tokens
        # SGLang keeps whole pages, and always computes the last token.
        reusable = min(ticket.facts.repeated_tokens, length - 1) // self.page_size * self.page_size
        rewritten = log.rewrite.lost_tokens if log.rewrite else 0
        log.lost = Lost.of(reusable, req.cached_tokens, kv_held, rewritten, log.kv_tokens[-1])
        self.request_logs.send_with_reply(req, log, now_ms)

    def _move(self, ticket: Ticket, state: State, now_ms: float) -> None:
        ticket.state = ticket.log.state = state
        reason = PARKED if state.is_parked else QUEUE if state is State.QUEUED else None
        ticket.log.waits.switch(reason, now_ms)
        if state.is_parked and not ticket.progress.was_parked:
            ticket.progress = ticket.progress._replace(was_parked=True)
            self.counters.parked_total += 1

    def _wait(self, ticket: Ticket, req: Request) -> None:
        self.waiting[ticket] = req
        self._newcomers.append(ticket)
        ticket.progress = ticket.progress._replace(output_tokens=len(req.output_ids))

    def _note_admission(self, ticket: Ticket, req: Request, now_ms: float) -> None:
        session = ticket.session
        ticket.progress = ticket.progress._replace(admitted_ms=now_ms)
        ticket.waited_enabled = self._waited_enabled(ticket, now_ms)
        ticket.task.is_refused = False
        self.sessions.start(session)
        self.traffic.observe_start(ticket.facts)
        self.reclaim.note_start(session)

    def _count_latency(self, ticket: Ticket, req: Request, now_ms: float) -> None:
        """Counts a request as on time or late. An aborted request counts only if it was late."""
        allowed_ms = self.target.allowance_ms(len(req.origin_input_ids), len(req.output_ids))
        taken_ms, task = now_ms - ticket.log.arrived_ms, ticket.task
        is_on_time = taken_ms <= allowed_ms
        if ticket.state is State.FINISHED:
            task.requests += 1
            task.taken_ms += taken_ms
            task.allowed_ms += allowed_ms if allowed_ms < math.inf else 0.0
        counts = ticket.state is State.FINISHED or not is_on_time
        if counts and not req.rid.startswith(HEALTH_CHECK_RID_PREFIX):
            ticket.log.on_time = is_on_time
            is_enabled = self._waited_enabled(ticket, now_ms)
            self.counters.count_end(is_on_time=is_on_time, is_enabled=is_enabled)

    def _waited_enabled(self, ticket: Ticket, now_ms: float) -> bool:
        if ticket.waited_enabled is not None:
            return ticket.waited_enabled
        return self.mode.was_enabled_since(ticket.mode_reading_ms, now_ms)

    def _finished(self) -> list[Ticket]:
        return [t for t, req in self.running.items() if compat.has_ended(req)]

    def _end(self, ended: list[Ticket], now_ms: float) -> None:
        # Sorted, so that every rank ends them in the same order.
        for ticket in sorted(ended, key=by_age):
            req = self.running.pop(ticket, None) or self.waiting.pop(ticket)
            session = ticket.session
            del self.tickets[req]
            # Speculation can write past the reply's end.
            waits_on, reply = self.replies.waits_on(req), req.output_ids_through_stop
            self.sessions.leave(session, reply, waits_on, now_ms)
            never_started = ticket.progress.admitted_ms is None
            self.counters.parked_aborts += ticket.state.is_parked and never_started
            self._move(ticket, State.ABORTED if waits_on is None else State.FINISHED, now_ms)
            self._count_latency(ticket, req, now_ms)
            self.reclaim.note_use(session, req)
            if waits_on is not None:
                self.reclaim.note_reply(session)
            session.has_readable_calls |= hint_of(req) is not None
            if waits_on == PERSON and session.has_readable_calls and not session.is_sub_agent:
                self.counters.count_task(ticket.task)

    def _open(self, req: Request) -> Ticket:
        sender, (arrived_ms, number) = sender_in(req), req.coda_arrival
        prompt, ids = req.origin_input_ids, sender.ids
        arrival = self.sessions.arrive(prompt, namespace_of(req), arrived_ms, ids.session)
        last_task = arrival.last and arrival.last.task
        task = self._tasks.join(arrival, ids, self.sessions, arrived_ms)
        arrival.session.priority = self.priorities.of(req, ids.user, task)
        if last_task and last_task is not task:
            self.counters.count_task(last_task)
        facts = Facts(
            arrival.ready_ms,
            number,
            context_tokens=len(prompt),
            priority=arrival.session.priority,
            user=ids.user,
            task_ms=task.length_ms,
            has_exact_length=req.sampling_params.ignore_eos,
            is_continuation=arrival.is_continuation,
            history_tokens=arrival.session.history_len,
            repeated_tokens=arrival.repeated_tokens,
            blocks=arrival.session.blocks,
        )
        log = self.request_logs.begin(req, arrival.ready_ms, arrived_ms)
        log.rewrite, log.task, log.session_id = arrival.rewrite, replace(task), ids.session
        fetch = Fetch(expected_tokens=arrival.seen_tokens * self.has_fetcher)
        self.tickets[req] = Ticket(
            arrival.session, task, log, sender, facts, self.mode.read(arrived_ms), fetch=fetch
        )
        self.traffic.observe_arrival(len(prompt), arrival.is_continuation)
        return self.tickets[req]


def _begins_task(ticket: Ticket) -> bool:
    """False if in doubt. A tool result continues a task, even one begun on another server."""
    speaker = ticket.sender.ids.speaker
    is_new = not (ticket.task.requests or ticket.session.is_sub_agent or speaker == Speaker.AGENT)
    return is_new and (speaker == Speaker.PERSON or not ticket.facts.is_continuation)
