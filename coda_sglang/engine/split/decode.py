"""A decode server: a request gets memory once it is called and overload control allows it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from http import HTTPStatus

from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST, prepare_abort
from sglang.srt.environ import envs
from sglang.srt.utils.network import NetworkAddress

from coda_sglang.engine import compat, patches
from coda_sglang.engine.contract import Batch, Request, Reservations, Scheduler, Wrapped
from coda_sglang.engine.scheduler.clock import CLOCK, is_group_leader
from coda_sglang.engine.scheduler.decision import Decision
from coda_sglang.engine.scheduler.reclaim import NoReclaim
from coda_sglang.engine.scheduler.storage import Fetcher
from coda_sglang.engine.scheduler.supervisor import Supervisor
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.engine.split.board import MOST_MESSAGES, PeerMessage, Readers, Update
from coda_sglang.policy.admission.candidate import State
from coda_sglang.policy.admission.plan import Plan
from coda_sglang.policy.admission.rules import Rules
from coda_sglang.policy.admission.waits import MEMORY, PEER

# After SGLang's time-out, the prefill server fails a called request with an error that does not
# mention load. So the bound, and then this server's own HTTP 503, come before that time-out.
_TIMEOUT_MS = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get() * 1e3
_LONGEST_BOUND_MS, _ABORT_AFTER_MS = 0.8 * _TIMEOUT_MS, 0.9 * _TIMEOUT_MS
_GONE = "The request has ended on the prefill server. Try again."
_TOO_LONG = "The request could not start on the decode server in time. Try again."


class Calls:
    """The prefill servers' messages. All ranks receive them on the same step."""

    def __init__(self) -> None:
        self._readers = Readers(CLOCK.outbox.append)
        # Each room's last message, and when it arrived.
        self._messages: dict[int, tuple[PeerMessage, float]] = {}
        self._without_calls: set[str] = set()
        self._awaited_rooms: set[int] = set()

    def listen_for(self, reqs: Collection[Request]) -> None:
        rooms, self._awaited_rooms = defaultdict(list), {req.bootstrap_room for req in reqs}
        for req in reqs if is_group_leader() else ():
            if req.bootstrap_host != FAKE_BOOTSTRAP_HOST:
                rooms[_address_of(req)].append(req.bootstrap_room)
        for address in rooms:
            self._readers.follow(address, rooms[address])

    def receive(self, update: Update, now_ms: float) -> None:
        if update.messages is None:
            self._without_calls.add(update.address)
            return
        self._without_calls.discard(update.address)
        for room, message in update.messages:
            self._messages.pop(room, None)
            self._messages[room] = message, now_ms
        # A message is sent only once, so the message of a waiting request is never dropped.
        while len(self._messages) > MOST_MESSAGES + len(self._awaited_rooms):
            oldest = self._messages.pop(room := next(iter(self._messages)))
            if room in self._awaited_rooms:
                self._messages[room] = oldest

    def is_called(self, req: Request) -> bool:
        if req.bootstrap_host == FAKE_BOOTSTRAP_HOST or _address_of(req) in self._without_calls:
            return True
        return self._last_message(req)[0] is PeerMessage.CALLED

    def is_gone(self, req: Request) -> bool:
        return self._last_message(req)[0] in (PeerMessage.GONE, PeerMessage.ORPHANED)

    def why_abort(self, req: Request, now_ms: float) -> str | None:
        if self.is_gone(req):
            return _GONE
        message, since_ms = self._last_message(req)
        is_held = message is PeerMessage.HELD and not self.is_called(req)
        is_late = now_ms - max(since_ms, req.coda_arrival[0]) > _ABORT_AFTER_MS
        return _TOO_LONG if is_late and not is_held else None

    def _last_message(self, req: Request) -> tuple[PeerMessage | None, float]:
        return self._messages.get(req.bootstrap_room, (None, 0.0))


def _address_of(req: Request) -> str:
    return _address(req.bootstrap_host, req.bootstrap_port)


@lru_cache(maxsize=1024)
def _address(host: str, port: int) -> str:
    return str(NetworkAddress(host, port).to_host_port_str())


@dataclass
class DecodeWorker(Worker):
    """A request *starts* here when it gets its memory. Its prefill comes after that."""

    # The requests for which SGLang may reserve memory, if it has enough.
    allowed: set[Request] = field(default_factory=set)
    # The requests that cannot start any more, with the error message for each.
    to_abort: dict[Request, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ledger.reclaim = NoReclaim("the prefill server keeps the sessions' KV")

    def adapt_rules(self, rules: Rules) -> Rules:
        return rules._replace(bound_ms=min(rules.bound_ms, _LONGEST_BOUND_MS))

    def new_fetcher(self) -> Fetcher:
        return Fetcher()

    def begin_step(self) -> None:
        decoding = {ticket: req for ticket, req in self.ledger.running.items() if req.output_ids}
        self.steps.observe(decoding, CLOCK.now_ms, compat.has_step_in_flight(self.scheduler))

    def prepare(self, running: Batch) -> Decision:
        ledger, calls, now_ms = self.ledger, self.scheduler.coda_calls, CLOCK.now_ms
        ledger.observe(compat.waiting_in(self.scheduler), now_ms)
        ledger.take_newcomers()
        self.outlook.observe(self.order, self.overload, now_ms)
        calls.listen_for(ledger.waiting.values())
        # A request that the prefill server still holds does not count as load here.
        called = [ticket for ticket, req in ledger.waiting.items() if calls.is_called(req)]
        self.review(called, now_ms)
        picks = [ticket for ticket in called if ticket.state is State.QUEUED]
        self._note_waits(set(picks), now_ms)
        ledger.counters.decisions += bool(ledger.waiting)
        return Decision(plan=Plan(picks))

    def apply(self, decision: Decision, running: Batch) -> None:
        self.allowed = {self.ledger.waiting[ticket] for ticket in decision.plan.picks}
        calls, waiting = self.scheduler.coda_calls, self.ledger.waiting.values()
        self.to_abort = {req: why for req in waiting if (why := calls.why_abort(req, CLOCK.now_ms))}

    def note_reserved(self, reqs: list[Request]) -> None:
        self.count_admissions(self.ledger.start(reqs, CLOCK.now_ms), beside_chunk=False)

    def _note_waits(self, picks: set[Ticket], now_ms: float) -> None:
        for ticket in self.ledger.waiting:
            if not ticket.state.is_parked:
                reason = MEMORY if ticket in picks else PEER
                ticket.log.waits.switch(reason, now_ms)


def _start_listening(scheduler: Scheduler) -> None:
    scheduler.coda_calls = Calls()


def _decide(scheduler: Scheduler, *_: object, **__: object) -> None:
    supervisor: Supervisor = scheduler.coda
    calls: Calls = scheduler.coda_calls
    if updates := CLOCK.take_messages():
        for update in updates:
            calls.receive(update, CLOCK.now_ms)
        supervisor.worker.changes.decide_again()
        # A request may have had its memory reserved just as it ended on the prefill server.
        for entry in scheduler.disagg_decode_transfer_queue.queue.items():
            if calls.is_gone(entry.req):
                entry.kv_receiver.abort()
    supervisor.decide(scheduler.running_batch)


def _hold_back(_result: None, queue: Reservations, *_: object, **__: object) -> None:
    """SGLang skips a request whose `waiting_for_input` is false, and sets it again each step."""
    supervisor, worker = queue.scheduler.coda, queue.scheduler.coda.worker
    for entry in queue.queue.items() if supervisor.is_ordering else ():
        if entry.is_rebootstrap or entry.req.finished():
            continue
        if entry.req in worker.to_abort:
            _abort(entry, worker.to_abort[entry.req])
        elif entry.req not in worker.allowed:
            entry.waiting_for_input = False


def _abort(entry: Wrapped, message: str) -> None:
    prepare_abort(entry.req, message, status_code=HTTPStatus.SERVICE_UNAVAILABLE)
    # Aborting the receiver notifies the prefill server.
    entry.kv_receiver.abort()


def _note_reserved(
    moved: tuple[list[Wrapped], list[Wrapped]], queue: Reservations, *_: object, **__: object
) -> None:
    supervisor, (reserved, failed) = queue.scheduler.coda, moved
    if reserved or failed:
        supervisor.call(supervisor.worker.note_reserved, [entry.req for entry in reserved])
        supervisor.worker.changes.decide_again()


def install() -> None:
    patches.install(
        {
            patches.SERVING: _start_listening,
            patches.DECODE_QUEUES: _decide,
            patches.HANDSHAKES: _hold_back,
            patches.RESERVED: _note_reserved,
        }
    )
