"""A prefill server: Coda's usual pass, with a call to the decode server before each start."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sglang.srt.utils.network import NetworkAddress

from coda_sglang.engine import compat, patches
from coda_sglang.engine.contract import Request, Scheduler, Transfers
from coda_sglang.engine.scheduler.clock import CLOCK, is_group_leader
from coda_sglang.engine.scheduler.storage import CouldStart, FetchActions, Fetcher, InOrder
from coda_sglang.engine.scheduler.supervisor import Supervisor
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.engine.split.board import PeerMessage, PeerMessages, Readers, Update, Writer
from coda_sglang.policy.admission.calling import to_call
from coda_sglang.policy.admission.fetch import Fetch, Stage
from coda_sglang.policy.admission.rules import Rules


class PrefillWorker(Worker):
    def adapt_rules(self, rules: Rules) -> Rules:
        """Nothing decodes here, so no prefill is paced, and the door checks only cache space."""
        return rules._replace(
            target=rules.target._replace(token_ms=0), idle_after_ms=rules.target.base_ms
        )

    def new_fetcher(self) -> Fetcher:
        """Storage is left to SGLang, since Coda's own fetch could begin only after the call."""
        return Caller(self.scheduler, self.ledger.tickets)


@dataclass
class Caller(Fetcher):
    """Treats the call as a fetch: the decode server's memory is requested just before its use."""

    scheduler: Scheduler
    tickets: Mapping[Request, Ticket]

    def observe(self, waiting: Mapping[Ticket, Request], now_ms: float) -> None:
        for ticket, req in waiting.items():
            if req in self.scheduler.waiting_queue:
                ticket.fetch = Fetch(stage=Stage.RESERVED)
            elif ticket.fetch.stage is Stage.NONE:
                ticket.fetch = Fetch(stage=Stage.UNCALLED)

    def plan(self, in_order: InOrder, could_start: CouldStart, now_ms: float) -> FetchActions:
        chunked, chunk_tokens = self.scheduler.chunked_req, self.scheduler.chunked_prefill_size
        chunked_ms = 0.0 if chunked is None else self.tickets[chunked].price.cost_ms
        return FetchActions(to_call(in_order(), chunked_ms, chunk_tokens or math.inf, now_ms))

    def run(self, actions: FetchActions, waiting: Mapping[Ticket, Request]) -> None:
        for ticket in actions.begun:
            ticket.fetch = Fetch(stage=Stage.CALLED, began_ms=CLOCK.now_ms)

    def hand_back(self, waiting: Iterable[Ticket]) -> None:
        for ticket in waiting:
            ticket.fetch = Fetch()


class Announcer:
    """Posts the calls. It is separate from `Worker`, so after a fault it can call every request."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._sent = scheduler, dict[Request, PeerMessage]()
        self._address = _own_address(scheduler.disagg_prefill_bootstrap_queue.kv_manager)
        self._writer, self._readers = Writer(self._address), Readers(_broadcast_orphans)

    def announce(self) -> None:
        unanswered, messages = self._scheduler.disagg_prefill_bootstrap_queue.queue, PeerMessages()
        for req in [req for req in self._sent if req not in unanswered]:
            del self._sent[req]
            if compat.has_ended(req):
                messages.append((req.bootstrap_room, PeerMessage.GONE))
        for req in unanswered:
            if self._sent.get(req) is PeerMessage.CALLED:
                continue
            # SGLang's time-out for the decode server's answer then runs from the call.
            req.disagg_kv_sender.init_time = time.time()
            message = PeerMessage.HELD if self._is_held(req) else PeerMessage.CALLED
            if message is not self._sent.get(req):
                self._sent[req] = message
                messages.append((req.bootstrap_room, message))
        if messages and is_group_leader():
            self._writer.send(messages)
        if len(unanswered) and is_group_leader():
            self._readers.follow(self._address, [])
        for rooms in CLOCK.take_messages():
            for req in unanswered:
                if req.bootstrap_room in rooms:
                    req.disagg_kv_sender.abort()

    def _is_held(self, req: Request) -> bool:
        supervisor: Supervisor = self._scheduler.coda
        ticket = supervisor.worker.ledger.tickets.get(req)
        return bool(supervisor.is_ordering and ticket and ticket.fetch.stage is Stage.UNCALLED)


def _broadcast_orphans(update: Update) -> None:
    if rooms := {room for room, kind in update.messages or () if kind is PeerMessage.ORPHANED}:
        CLOCK.outbox.append(rooms)


def _own_address(transfers: Transfers) -> str:
    """The bootstrap server runs on the first machine, beside the HTTP server."""
    first_machine = transfers.dist_init_addr and NetworkAddress.parse(transfers.dist_init_addr).host
    host = first_machine or transfers.bootstrap_host
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return str(NetworkAddress(host, transfers.bootstrap_port).to_host_port_str())


def _start_announcing(scheduler: Scheduler) -> None:
    scheduler.coda_announcer = Announcer(scheduler)


def _announce(_planned: object, scheduler: Scheduler, *_: object, **__: object) -> None:
    scheduler.coda_announcer.announce()


def install() -> None:
    patches.install({patches.SERVING: _start_announcing, patches.ANNOUNCE: _announce})
