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
from coda_sglang.engine.scheduler.hints import sender_in
from coda_sglang.engine.scheduler.supervisor import Supervisor
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.policy.routing.holdings import CachedPrefix, Holdings
from coda_sglang.policy.routing.prefixes import BLOCK_TOKENS, prefix_hashes
from coda_sglang.policy.routing.router import request_key
from coda_sglang.policy.routing.telemetry import Label, Snapshot
from coda_sglang.policy.sessions.continuation import FORK_TOKENS
from coda_sglang.policy.sessions.session import Session
from coda_sglang.policy.sessions.table import MAX_SESSIONS, SessionTable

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
    ) -> None:
        self._scheduler, self._worker, self._send = scheduler, worker, send
        self._holdings, self._block_tokens = Holdings(min_hit_share), block_tokens
        self._cache = CacheReader.of(scheduler)
        # Sessions normally come from admission. This table serves while admission tracks nothing.
        self._fallback = SessionTable(
            self._cache.capacity_tokens, FORK_TOKENS * block_tokens // BLOCK_TOKENS
        )
        # Each request's label by its id, from its arrival until it is queued.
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
        """Labels a request as its router does, before SGLang rewrites its images and keys."""
        is_labelled = is_labelled and sent.routing_key
        rid, hashes = Label.decode(sent.routing_key) if is_labelled else Label(sent.rid)
        self._labels[sent.rid] = Label(
            rid, prefix_hashes(*as_sent(sent), self._block_tokens) if hashes is None else hashes
        )
        # A request that SGLang refuses is never queued, so its label would stay for ever.
        if len(self._labels) > MAX_SESSIONS:
            del self._labels[next(iter(self._labels))]

    def observe(self, req: Request) -> None:
        """Records that `req` has been queued."""
        self._queued.append(req)

    def report(self, now_ms: float) -> None:
        scheduler = self._scheduler
        # The simulator also reports on stock policies.
        supervisor: Supervisor | None = getattr(scheduler, "coda", None)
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
        self._send(
            Snapshot(
                worker=self._worker,
                version=self._version,
                load=len(self._open),
                decode_lengths=tuple(
                    len(req.origin_input_ids) + len(req.output_ids)
                    for batch in compat.micro_batches(scheduler) or [scheduler.running_batch]
                    for req in batch.reqs
                    if req in self._open
                ),
                seen_requests=frozenset((*self._seen, *arrived)),
                sessions=self._holdings.reported,
                open_clients=frozenset(filter(None, (s.client_id for s in self._open.values()))),
                is_disabled=bool(coda and not coda.config.enabled),
                is_overloaded=bool(coda and coda.ledger.parked),
                tokens_per_state=self._cache.capacity_tokens / self._cache.capacity_states,
            )
        )

    def _begin(self, req: Request, coda: Worker | None, now_ms: float) -> int:
        """Starts tracking a request, and returns the key by which the router knows it."""
        prompt, namespace = req.origin_input_ids, namespace_of(req)
        if ticket := coda and coda.ledger.tickets.get(req):
            session = ticket.session
        else:
            session = self._fallback.arrive(
                prompt, namespace, now_ms, sender_in(req).ids.session
            ).session
        rid, hashes = self._labels.pop(req.rid, Label(req.rid))
        if hashes is None:
            hashes = prefix_hashes(prompt, namespace, self._block_tokens)
        self._open[req] = session
        self._holdings.note_prompt(session, hashes, len(prompt))
        return request_key(rid)

    def _end_requests(self, now_ms: float) -> list[Request]:
        scheduler = self._scheduler
        ended = compat.released_among(scheduler, self._open)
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
            remains = CachedPrefix(
                nodes[-1].path_end if nodes else 0,
                bool(nodes) and users[nodes[-1].node_id] > 1,
                states,
            )
            self._holdings.note_cached(session, remains)

    def _surviving(self, path: list[int]) -> Sequence[PathNode]:
        """Cuts `path` back to the nodes that the device or the host still holds."""
        while path and (nodes := self._cache.path_to(path[-1])) is None:
            path.pop()
        surviving = nodes if path and nodes else ()
        path[:] = [node.node_id for node in surviving]
        return surviving
