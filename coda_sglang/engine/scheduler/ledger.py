"""Follows each request from the queue to its end, and tells its session."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX

from coda_sglang.engine.contract import Queue, Request
from coda_sglang.engine.scheduler.broken_prefixes import BrokenPrefixWarning
from coda_sglang.engine.scheduler.cache import namespace_of
from coda_sglang.engine.scheduler.counters import Counters
from coda_sglang.engine.scheduler.hints import ids_of
from coda_sglang.engine.scheduler.reclaim import Reclaim
from coda_sglang.engine.scheduler.replies import ReplyReader
from coda_sglang.engine.scheduler.stories import Stories, Story
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.candidate import Standing, by_age
from coda_sglang.policy.admission.plan import RECHECK_MS
from coda_sglang.policy.admission.waits import PARKED, QUEUE
from coda_sglang.policy.overload.target import Target
from coda_sglang.policy.overload.traffic import Traffic
from coda_sglang.policy.sessions.table import SessionTable


@dataclass(eq=False)
class Ledger:
    sessions: SessionTable
    replies: ReplyReader
    traffic: Traffic
    target: Target
    reclaim: Reclaim
    counters: Counters
    # Turns a priority into a rank: 1, -1, or 0 without priority scheduling.
    priority_sign: int
    page_size: int
    is_enabled: bool = True
    has_fetcher: bool = False
    stories: Stories = field(default_factory=Stories)
    waiting: dict[Ticket, Request] = field(default_factory=dict)
    running: dict[Ticket, Request] = field(default_factory=dict)
    # Rises whenever a request is queued.
    offers: int = 0
    # Someone has come or gone since overload control's last review.
    _has_changed: bool = False
    _reviewed_ms: float = 0.0
    _identity: object = field(default_factory=object)
    _arrivals: itertools.count[int] = field(default_factory=itertools.count)
    _broken_prefixes: BrokenPrefixWarning = field(default_factory=BrokenPrefixWarning)

    def enqueue(self, req: Request, now_ms: float) -> Ticket:
        """Called for a new request, and again after each retraction."""
        if not self._knows(req):
            # After a quick tool it can arrive before the step that would see its last turn end.
            self._end(self._finished(), now_ms)
            req.coda = self._new_ticket(req, now_ms)
        ticket: Ticket = req.coda
        self.running.pop(ticket, None)
        self.waiting[ticket], ticket.cache_version = req, -1
        ticket.output_tokens = len(req.output_ids)
        ticket.story.state = "waiting"
        ticket.story.waits.switch(QUEUE, now_ms)
        self.offers, self._has_changed = self.offers + 1, True
        self.reclaim.note_use(ticket.session, req)
        return ticket

    def queue_allowance(self, req: Request) -> int:
        """Queue places to add for `req`: parked requests must not shut out a known session."""
        parked = sum(ticket.is_parked for ticket in self.waiting)
        if not parked:
            return 0
        known = self.sessions.find(req.origin_input_ids, namespace_of(req), ids_of(req).session)
        return parked if known else 0

    def forget_ended(self, queue: Queue, now_ms: float) -> None:
        """SGLang ends requests in many places, so Coda looks for itself."""
        ended = self._finished()
        if len(queue) != len(self.waiting):
            ended += self.waiting.keys() - {req.coda for req in queue}
        self._end(ended, now_ms)

    def start_afresh(
        self, target: Target, now_ms: float, is_enabled: bool, has_fetcher: bool
    ) -> None:
        """The settings have changed, so who is late is decided anew. The cold keep their places."""
        self.target, self.is_enabled, self.has_fetcher = target, is_enabled, has_fetcher
        inside = (ticket for ticket in self.waiting if ticket.standing is not Standing.COLD)
        self.set_standings(dict.fromkeys(inside, Standing.READY), now_ms)
        self._has_changed = True

    def calls_for_a_review(self, now_ms: float) -> bool:
        return self._has_changed or now_ms - self._reviewed_ms >= RECHECK_MS

    def set_standings(self, standings: Mapping[Ticket, Standing], now_ms: float) -> bool:
        """Returns whether any has changed, which may bring another request to the front."""
        changed = {t: standing for t, standing in standings.items() if t.standing is not standing}
        self._has_changed, self._reviewed_ms = bool(changed), now_ms
        for ticket, standing in changed.items():
            ticket.standing = standing
            if ticket in self.waiting:
                ticket.story.waits.switch(PARKED if ticket.is_parked else QUEUE, now_ms)
            if ticket.is_parked and not ticket.was_parked:
                ticket.was_parked = True
                self.counters.parked_total += 1
        return bool(changed)

    def start(self, reqs: list[Request], now_ms: float) -> list[Request]:
        """Returns those of a prefill batch that are admitted for the first time."""
        started = [req for req in reqs if self.waiting.pop(req.coda, None)]
        self.running.update((req.coda, req) for req in started)
        self._has_changed |= any(req.coda.is_parked for req in started)
        new = [req for req in started if req.coda.admitted_ms is None]
        self.counters.readmitted += len(started) - len(new)
        for req in started:
            req.coda.story.state = "running"
            req.coda.story.waits.switch(None, now_ms)
        for req in new:
            self._note_kv(req, now_ms)
            req.coda.admitted_ms, req.coda.session.unserved_since_ms = now_ms, None
            if req.coda.session.shared_tokens is None:
                req.coda.session.shared_tokens = req.coda.shared_tokens = req.cached_tokens
            self.traffic.observe_start(req.coda, req.coda.is_continuation)
            self.reclaim.note_start(req.coda.session)
        return new

    def _note_kv(self, req: Request, now_ms: float) -> None:
        story, length = req.coda.story, len(req.origin_input_ids)
        cached = req.cached_tokens_device, req.cached_tokens_host, req.cached_tokens_storage
        story.kv_tokens = *cached, length - req.cached_tokens
        # SGLang keeps whole pages, and always computes the last token.
        reusable = min(req.coda.repeated_tokens, length - 1) // self.page_size * self.page_size
        story.recomputed_tokens = max(0, reusable - req.cached_tokens)
        self.stories.send_with_reply(req, story, now_ms)

    def _judge(self, req: Request, is_whole: bool, now_ms: float) -> None:
        """One that was given up counts only if it was already late."""
        story: Story = req.coda.story
        story.waits.switch(None, now_ms)
        story.state = "finished" if is_whole else "aborted"
        allowed_ms = self.target.allowance_ms(len(req.origin_input_ids), len(req.output_ids))
        is_on_time = now_ms - story.arrived_ms <= allowed_ms
        if (is_whole or not is_on_time) and not req.rid.startswith(HEALTH_CHECK_RID_PREFIX):
            story.on_time = is_on_time
            self.counters.count_end(is_on_time=is_on_time, is_enabled=self.is_enabled)

    def _finished(self) -> list[Ticket]:
        return [t for t, req in self.running.items() if req.finished() or req.to_finish]

    def _end(self, ended: list[Ticket], now_ms: float) -> None:
        self._has_changed |= bool(ended)
        # In one order on every rank.
        for ticket in sorted(ended, key=by_age):
            req = self.running.pop(ticket, None) or self.waiting.pop(ticket)
            # Speculation can write past the reply's end.
            waits_on, reply = self.replies.waits_on(req), req.output_ids_through_stop
            self.sessions.leave(ticket.session, reply, waits_on, now_ms)
            self._judge(req, waits_on is not None, now_ms)
            self.counters.parked_aborts += ticket.is_parked and ticket.admitted_ms is None
            self.reclaim.note_use(ticket.session, req)
            if waits_on is not None:
                self.traffic.observe_reply(len(reply))
                self.reclaim.note_reply(ticket.session)

    def _knows(self, req: Request) -> bool:
        """After a fault, a request may still carry a ticket from the ledger before this one."""
        return hasattr(req, "coda") and req.coda.issuer is self._identity

    def _new_ticket(self, req: Request, now_ms: float) -> Ticket:
        prompt, namespace, ids = req.origin_input_ids, namespace_of(req), ids_of(req)
        arrival, broken_at = self.sessions.arrive(prompt, namespace, now_ms, ids.session), None
        arrival.session.rank = self.priority_sign and self.priority_sign * req.priority
        if not arrival.is_continuation:
            broken_at = self.sessions.broken_at(prompt, namespace, ids.session)
        self._broken_prefixes.observe(broken_at, len(prompt))
        ticket = Ticket(
            arrival.ready_ms,
            next(self._arrivals),
            context_tokens=len(prompt),
            rank=arrival.session.rank,
            user=ids.user,
            issuer=self._identity,
            story=self.stories.begin(req, arrival.ready_ms, now_ms),
            repeated_tokens=arrival.repeated_tokens,
            history_tokens=arrival.session.history_len,
            is_continuation=arrival.is_continuation,
            session=arrival.session,
            stored_tokens=arrival.seen_tokens * self.has_fetcher,
        )
        self.traffic.observe_arrival(len(prompt), arrival.is_continuation)
        self.counters.arrivals += 1
        self.counters.continuations += arrival.is_continuation
        self.counters.broken_prefixes += broken_at is not None
        return ticket
