"""A prefill server: Coda's usual pass, with a call to the decode server before each start."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from sglang.srt.utils.network import NetworkAddress

from coda_sglang.engine import compat, patches
from coda_sglang.engine.contract import Request, Scheduler, Transfers
from coda_sglang.engine.scheduler.clock import CLOCK, is_group_leader
from coda_sglang.engine.scheduler.storage import FetchActions, Fetcher
from coda_sglang.engine.scheduler.supervisor import Supervisor
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.engine.split.board import News, PeerMessage, PeerMessages, Readers, Writer
from coda_sglang.policy.admission.calling import to_call
from coda_sglang.policy.admission.fetch import Fetch, Stage
from coda_sglang.policy.admission.rules import Rules


class PrefillWorker(Worker):
    def adapted(self, rules: Rules) -> Rules:
        """No reply runs here, so there is no pace to keep, and the door goes by room alone."""
        return rules._replace(
            target=rules.target._replace(token_ms=0), idle_after_ms=rules.target.base_ms
        )

    def new_fetcher(self) -> Fetcher:
        """SGLang fetches from storage on arrival. Coda's fetch would begin only after the call."""
        return Caller(self.scheduler, self.ledger.tickets)


@dataclass
class Caller:
    """A decode server's memory is asked for as a store's KV is: just before it is needed."""

    scheduler: Scheduler
    tickets: Mapping[Request, Ticket]
    # It fetches no KV.
    is_on = False
    _calls: list[Ticket] = field(default_factory=list)
    _now_ms: float = 0.0

    def lets_sglang_fetch(self, req: Request) -> bool:
        return True

    def observe(self, waiting: Mapping[Ticket, Request], now_ms: float) -> None:
        for ticket, req in waiting.items():
            if req in self.scheduler.waiting_queue:
                ticket.fetch = Fetch(stage=Stage.RESERVED)
            elif ticket.fetch.stage is Stage.NONE:
                ticket.fetch = Fetch(stage=Stage.UNCALLED)

    def plan(self, in_turn: Callable[[], Iterable[Ticket]], now_ms: float) -> None:
        chunked, chunk_tokens = self.scheduler.chunked_req, self.scheduler.chunked_prefill_size
        half_done_ms = 0.0 if chunked is None else self.tickets[chunked].price.cost_ms
        self._calls = to_call(in_turn(), half_done_ms, chunk_tokens or math.inf, now_ms)
        self._now_ms = now_ms

    def fetch_actions(self, could_start: Callable[[Ticket], bool], now_ms: float) -> FetchActions:
        return FetchActions(self._calls)

    def run(self, fetch_actions: FetchActions, waiting: Mapping[Ticket, Request]) -> None:
        for ticket in fetch_actions.begun:
            ticket.fetch = Fetch(stage=Stage.CALLED, began_ms=self._now_ms)

    def hand_back(self, waiting: Iterable[Ticket]) -> None:
        for ticket in waiting:
            ticket.fetch = Fetch()


class Announcer:
    """Tells the decode servers. It outlasts a worker, so after a fault everyone is called."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._said = scheduler, dict[Request, PeerMessage]()
        self._address = _own_address(scheduler.disagg_prefill_bootstrap_queue.kv_manager)
        self._writer, self._readers = Writer(self._address), Readers(_keep_orphans)

    def announce(self) -> None:
        unanswered, messages = self._scheduler.disagg_prefill_bootstrap_queue.queue, PeerMessages()
        for req in [req for req in self._said if req not in unanswered]:
            del self._said[req]
            if compat.has_ended(req):
                messages.append((req.bootstrap_room, PeerMessage.GONE))
        for req in unanswered:
            if self._said.get(req) is PeerMessage.CALLED:
                continue
            # SGLang's time-out for the decode server's answer then runs from the call.
            req.disagg_kv_sender.init_time = time.time()
            message = PeerMessage.HELD if self._is_held(req) else PeerMessage.CALLED
            if message is not self._said.get(req):
                self._said[req] = message
                messages.append((req.bootstrap_room, message))
        if messages and is_group_leader():
            self._writer.say(messages)
        if len(unanswered) and is_group_leader():
            self._readers.follow(self._address, [])
        for rooms in CLOCK.take_news():
            for req in unanswered:
                if req.bootstrap_room in rooms:
                    req.disagg_kv_sender.abort()

    def _is_held(self, req: Request) -> bool:
        supervisor: Supervisor = self._scheduler.coda
        ticket = supervisor.worker.ledger.tickets.get(req)
        return bool(supervisor.is_ordering and ticket and ticket.fetch.stage is Stage.UNCALLED)


def _keep_orphans(news: News) -> None:
    if rooms := {room for room, message in news.messages or () if message is PeerMessage.ORPHANED}:
        CLOCK.unsent_news.append(rooms)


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
