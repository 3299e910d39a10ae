"""Describes one scheduler to a router. It only reads, so it changes no decision or LRU order."""

from __future__ import annotations

from array import array
from collections import Counter, deque
from collections.abc import Callable, Sequence

from sglang.srt.managers.io_struct import TokenizedGenerateReqInput

from coda_sglang.engine import compat
from coda_sglang.engine.contract import PathNode, Request, Scheduler
from coda_sglang.engine.routing.sent import as_sent
from coda_sglang.engine.scheduler.cache import CacheReader, namespace_of, tokens_of
from coda_sglang.engine.scheduler.hints import ids_of
from coda_sglang.engine.scheduler.supervisor import Supervisor
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.policy.routing.holdings import Holdings, Remains
from coda_sglang.policy.routing.outlook import Outlook, outlook_of
from coda_sglang.policy.routing.prefixes import BLOCK_TOKENS, prefix_hashes
from coda_sglang.policy.routing.router import request_key
from coda_sglang.policy.routing.telemetry import Label, Snapshot
from coda_sglang.policy.sessions.continuation import FORK_TOKENS
from coda_sglang.policy.sessions.table import MAX_SESSIONS, Session, SessionTable

# Arrivals and finishes are reported at once, and everything else this often.
_INTERVAL_MS = 500.0
_RECENT_REQUESTS = 256


class NoReporter:
    def _ignore(self, *_: object) -> None:
        pass

    expect = observe = report = _ignore


class Reporter:
    def __init__(
        self,
        scheduler: Scheduler,
        worker: int,
        send: Callable[[Snapshot], None],
        min_hit_share: float,
        block_tokens: int = BLOCK_TOKENS,
        is_store_shared: bool = True,
    ) -> None:
        self._scheduler, self._worker, self._send = scheduler, worker, send
        self._holdings, self._block_tokens = Holdings(min_hit_share), block_tokens
        self._cache = CacheReader.of(scheduler)
        self._has_shared_store = is_store_shared and scheduler.enable_hicache_storage
        # Sessions are admission's. This finds them only while admission follows no request.
        self._fallback = SessionTable(
            self._cache.capacity_tokens, FORK_TOKENS * block_tokens // BLOCK_TOKENS
        )
        # By request id, from its arrival until it is queued.
        self._labels: dict[str, Label] = {}
        self._queued: list[Request] = []
        self._open: dict[Request, Session] = {}
        # The radix nodes under each session's last prompt, from the root.
        self._paths: dict[Session, list[int]] = {}
        self._seen: deque[int] = deque(maxlen=_RECENT_REQUESTS)
        self._version = 0
        self._sent_ms = self._measured_ms = -_INTERVAL_MS
        self._measured_at: tuple[int, ...] = ()

    def expect(self, sent: TokenizedGenerateReqInput, is_labelled: bool) -> None:
        """Name a request as its router does, before the scheduler rewrites its images and keys."""
        is_labelled = is_labelled and sent.routing_key
        rid, hashes = Label.decode(sent.routing_key) if is_labelled else Label(sent.rid)
        self._labels[sent.rid] = Label(
            rid, prefix_hashes(*as_sent(sent), self._block_tokens) if hashes is None else hashes
        )
        # SGLang refuses some, which are never queued.
        if len(self._labels) > MAX_SESSIONS:
            del self._labels[next(iter(self._labels))]

    def observe(self, req: Request) -> None:
        """`req` has been queued."""
        self._queued.append(req)

    def report(self, now_ms: float) -> None:
        # The simulator also reports on stock policies.
        supervisor: Supervisor | None = getattr(self._scheduler, "coda", None)
        coda = supervisor.worker if supervisor else None
        queued, self._queued = self._queued, []
        arrived = [self._begin(req, coda, now_ms) for req in queued if req not in self._open]
        ended = self._end_requests(now_ms)
        if ended or now_ms - self._measured_ms >= _INTERVAL_MS:
            self._measure_idle_sessions(force=bool(ended))
            self._measured_ms = now_ms
        if not (ended or arrived or now_ms - self._sent_ms >= _INTERVAL_MS):
            return
        self._seen.extend(arrived)
        self._version, self._sent_ms = self._version + 1, now_ms
        is_following = supervisor is not None and supervisor.is_following
        self._send(
            Snapshot(
                worker=self._worker,
                version=self._version,
                load=len(self._open),
                decode_lengths=tuple(
                    len(req.origin_input_ids) + len(req.output_ids)
                    for req in self._scheduler.running_batch.reqs
                    if req in self._open
                ),
                seen_requests=frozenset((*self._seen, *arrived)),
                sessions=self._holdings.reported,
                open_clients=frozenset(filter(None, (s.client_id for s in self._open.values()))),
                outlook=self._outlook(coda) if coda and is_following else None,
                is_disabled=bool(coda and not coda.config.enabled),
                is_overloaded=bool(coda and coda.overload.engaged),
                tokens_per_state=self._cache.capacity_tokens / self._cache.capacity_states,
            )
        )

    def _outlook(self, coda: Worker) -> Outlook:
        ledger, chunked = coda.ledger, self._scheduler.chunked_req
        running = [t for t, req in ledger.running.items() if req in self._open]
        ahead = [t for t in ledger.waiting if t.state.is_due or not t.state.is_parked]
        if chunked is not None and (half_done := ledger.tickets.get(chunked)) in running:
            running.remove(half_done)
            ahead.append(half_done)
        return outlook_of(
            *(running, ahead, ledger.traffic, coda.prices.costs, ledger.target),
            keeps_pace=coda.overload.keeps_pace,
            has_shared_store=self._has_shared_store,
        )

    def _begin(self, req: Request, coda: Worker | None, now_ms: float) -> int:
        """Returns the key by which its router knows it."""
        prompt, namespace = req.origin_input_ids, namespace_of(req)
        if ticket := coda and coda.ledger.tickets.get(req):
            session = ticket.session
        else:
            session = self._fallback.arrive(prompt, namespace, now_ms, ids_of(req).session).session
        rid, hashes = self._labels.pop(req.rid, Label(req.rid))
        if hashes is None:
            hashes = prefix_hashes(prompt, namespace, self._block_tokens)
        self._open[req] = session
        self._holdings.note_prompt(session, hashes, len(prompt))
        return request_key(rid)

    def _end_requests(self, now_ms: float) -> list[Request]:
        """SGLang ends requests in many places, and a queued one without marking it."""
        scheduler = self._scheduler
        batches = (scheduler.running_batch, scheduler.last_batch)
        live = {req for batch in batches if batch for req in batch.reqs if not req.finished()}
        live.update(scheduler.waiting_queue, filter(None, [scheduler.chunked_req]))
        ended = [req for req in self._open if req not in live]
        for req in ended:
            session = self._open.pop(req)
            if session in self._fallback:
                self._fallback.leave(session, array("q"), None, now_ms)
            if self._cache.has_tree:
                # A hybrid's state may be saved in the reply.
                tokens = tokens_of(req) if self._cache.has_states else req.origin_input_ids
                key = compat.cache_key(req, tokens)
                length, node, _ = scheduler.tree_cache.tree_core.match_full_device_prefix(key)
                # An aborted request may have left less on the device than the session has.
                if req.output_ids or (length and not self._paths.get(session)):
                    self._paths[session] = [node]
        return ended

    def _measure_idle_sessions(self, *, force: bool) -> None:
        sizes = self._cache.fingerprint()._replace(storage_loads=0)
        if sizes == self._measured_at and not force:
            return
        self._measured_at, busy = sizes, set(self._open.values())
        self._paths = {session: self._paths.get(session, []) for session in self._holdings.sessions}
        idle = {s: self._surviving(path) for s, path in self._paths.items() if s not in busy}
        users = Counter(node for path in self._paths.values() for node in path)
        for session, nodes in idle.items():
            states = None
            if self._cache.has_states:
                states = self._cache.saved_states(nodes, or_on_host=True)
                nodes = [node for node in nodes if states and node.path_end <= states[-1]]
            remains = Remains(
                nodes[-1].path_end if nodes else 0,
                sum(node.full_value_len or 0 for node in nodes),
                bool(nodes) and users[nodes[-1].node_id] > 1,
                states,
            )
            self._holdings.note_remains(session, remains)

    def _surviving(self, path: list[int]) -> Sequence[PathNode]:
        """Cuts `path` back to the nodes that the device or the host still holds."""
        while path and (nodes := self._cache.path_to(path[-1])) is None:
            path.pop()
        surviving = nodes if path and nodes else ()
        path[:] = [node.node_id for node in surviving]
        return surviving
