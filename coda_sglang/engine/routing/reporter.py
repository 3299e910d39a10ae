"""Describes one scheduler to a router. It only reads, so it changes no decision or LRU order."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from coda_sglang.engine import compat
from coda_sglang.engine.contract import Request, Scheduler
from coda_sglang.engine.routing.sent import as_sent
from coda_sglang.engine.scheduler.cache import CacheReader, namespace_of, tokens_of
from coda_sglang.engine.scheduler.hints import ids_of
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.policy.routing.outlook import Outlook, outlook_of
from coda_sglang.policy.routing.prefixes import (
    BLOCK_TOKENS,
    MarkIndex,
    continues_in_blocks,
    marks_of,
    prefix_hashes,
    whole_blocks,
)
from coda_sglang.policy.routing.router import request_key
from coda_sglang.policy.routing.telemetry import HeldSession, Label, Snapshot
from coda_sglang.policy.sessions.ids import may_be_same
from coda_sglang.policy.sessions.table import MAX_SESSIONS

# Arrivals and finishes are reported at once, and everything else this often.
_INTERVAL_MS = 500.0
_RECENT_REQUESTS = 256
_NOTHING_HELD = HeldSession((), 0, 0, 0)


@dataclass(eq=False, slots=True)
class _Tracked:
    # The whole blocks of its first prompt, those that it shared with another session's, and
    # those of its last prompt.
    first_blocks: int
    branch_blocks: int = 0
    blocks: int = 0
    turns: int = 0
    client_id: int | None = None
    held: HeldSession = _NOTHING_HELD
    # The radix nodes under its last prompt, from the root.
    path: list[Any] = field(default_factory=list)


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
        self._min_hit_share, self._block_tokens = min_hit_share, block_tokens
        self._tree = getattr(scheduler.tree_cache, "tree_core", None)
        self._cache = CacheReader.of(scheduler)
        self._has_shared_store = is_store_shared and scheduler.enable_hicache_storage
        # By request id, from its arrival until it is queued.
        self._labels: dict[str, Label] = {}
        self._open: dict[Request, _Tracked] = {}
        # Least recently active first.
        self._sessions: dict[_Tracked, None] = {}
        self._index: MarkIndex[_Tracked] = MarkIndex()
        self._seen: deque[int] = deque(maxlen=_RECENT_REQUESTS)
        self._unreported: list[int] = []
        self._version = 0
        self._sent_ms = self._measured_ms = -_INTERVAL_MS
        self._measured_at: tuple[int, ...] = ()

    def expect(self, sent: Any, is_labelled: bool) -> None:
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
        if req in self._open:
            return
        rid, hashes = self._labels.pop(req.rid, Label(req.rid))
        if hashes is None:
            hashes = prefix_hashes(req.origin_input_ids, namespace_of(req), self._block_tokens)
        self._unreported.append(request_key(rid))
        length = len(req.origin_input_ids)
        session = self._session_of(hashes, length, ids_of(req).session)
        self._drop(session)
        marks = marks_of(hashes, session.first_blocks, session.branch_blocks)
        session.blocks, session.turns = whole_blocks(hashes), session.turns + 1
        # Whatever is missing is about to be computed here.
        session.held = HeldSession(marks, length, length, length)
        self._index.add(session, marks)
        self._sessions[session] = None
        self._open[req] = session
        if len(self._sessions) > MAX_SESSIONS:
            self._drop(next(iter(self._sessions)))

    def report(self, now_ms: float) -> None:
        ended = self._end_requests()
        if ended or now_ms - self._measured_ms >= _INTERVAL_MS:
            self._measure_idle_sessions(force=bool(ended))
            self._measured_ms = now_ms
        if not (ended or self._unreported or now_ms - self._sent_ms >= _INTERVAL_MS):
            return
        self._seen.extend(self._unreported)
        self._version, self._sent_ms = self._version + 1, now_ms
        # The simulator also reports on stock policies.
        supervisor: Any = getattr(self._scheduler, "coda", None)
        coda: Worker | None = supervisor and supervisor.worker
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
                seen_requests=frozenset((*self._seen, *self._unreported)),
                sessions=tuple(s.held for s in self._sessions if s.held.marks),
                open_clients=frozenset(filter(None, (s.client_id for s in self._open.values()))),
                outlook=self._outlook(coda) if coda and not supervisor.reason_off else None,
                is_disabled=bool(coda and not coda.config.enabled),
                is_overloaded=bool(coda and coda.overload.engaged),
                tokens_per_state=self._cache.capacity_tokens / self._cache.capacity_states,
            )
        )
        self._unreported.clear()

    def _outlook(self, coda: Worker) -> Outlook:
        ledger, chunked = coda.ledger, self._scheduler.chunked_req
        running = [t for t, req in ledger.running.items() if req in self._open]
        ahead = [t for t in ledger.waiting if t.is_due or not t.is_parked]
        if chunked is not None and chunked.coda in running:
            running.remove(chunked.coda)
            ahead.append(chunked.coda)
        return outlook_of(
            *(running, ahead, ledger.traffic, coda.prices.costs, ledger.target),
            keeps_pace=coda.overload.keeps_pace,
            has_shared_store=self._has_shared_store,
        )

    def _session_of(self, hashes: list[int], length: int, client_id: int | None) -> _Tracked:
        shared, everyone = next(self._index.matches(hashes), (0, []))
        owners = [owner for owner in everyone if may_be_same(owner.client_id, client_id)]
        is_repeat = shared == len(hashes) > 0 and owners
        if is_repeat or (len(owners) == 1 and self._continues(owners[0], shared, length)):
            return owners[0]
        return _Tracked(whole_blocks(hashes), branch_blocks=shared, client_id=client_id)

    def _continues(self, session: _Tracked, shared_blocks: int, length: int) -> bool:
        """Any other branch leaves the session as it is, and may outlive it."""
        return (
            continues_in_blocks(session.held.prompt_tokens, length, session.blocks, shared_blocks)
            # Prompts that keep forking inside the first one are first prompts themselves.
            and (session.turns == 1 or shared_blocks >= session.first_blocks)
            and all(req.finished() for req, other in self._open.items() if other is session)
        )

    def _end_requests(self) -> list[Request]:
        """SGLang ends requests in many places, and a queued one without marking it."""
        scheduler = self._scheduler
        batches = (scheduler.running_batch, scheduler.last_batch)
        live = {req for batch in batches if batch for req in batch.reqs if not req.finished()}
        live.update(scheduler.waiting_queue, filter(None, [scheduler.chunked_req]))
        ended = [req for req in self._open if req not in live]
        for req in ended:
            session = self._open.pop(req)
            if self._tree is not None and not scheduler.tree_cache.disable:
                # A hybrid's state may be saved in the reply.
                tokens = tokens_of(req) if self._cache.has_states else req.origin_input_ids
                length, node, _ = self._tree.match_full_device_prefix(compat.cache_key(req, tokens))
                # An aborted request may have left less on the device than the session has.
                if req.output_ids or (length and not session.path):
                    session.path = [node]
        return ended

    def _measure_idle_sessions(self, *, force: bool) -> None:
        sizes = self._cache.fingerprint()._replace(storage_loads=0)
        if sizes == self._measured_at and not force:
            return
        self._measured_at = sizes
        idle = self._sessions.keys() - self._open.values()
        surviving = {session: self._surviving_nodes(session) for session in idle}
        users = Counter(node for session in self._sessions for node in session.path)
        for session, nodes in surviving.items():
            held, state_blocks = session.held, None
            if self._cache.has_states:
                states = self._cache.saved_states(nodes, or_on_host=True)
                nodes = [node for node in nodes if states and node.path_end <= states[-1]]
                # As a share of the prompt, since a fleet's blocks may be of text.
                shares = (min(1, end / held.prompt_tokens) for end in states)
                state_blocks = tuple(math.ceil(share * session.blocks) for share in shares)
            cached = min(nodes[-1].path_end if nodes else 0, held.prompt_tokens)
            # A preamble outlives its sessions, and may be most of a short one.
            has_none_of_its_own = (
                cached < held.prompt_tokens and nodes and users[nodes[-1].node_id] > 1
            )
            if has_none_of_its_own or cached <= self._min_hit_share * held.prompt_tokens:
                self._drop(session)
                continue
            device = min(sum(node.full_value_len or 0 for node in nodes), cached)
            session.held = HeldSession(held.marks, held.prompt_tokens, device, cached, state_blocks)

    def _surviving_nodes(self, session: _Tracked) -> Any:
        """A node stays in the tree for as long as the device or the host holds it."""
        while session.path:
            try:
                (nodes,) = self._tree.collect_path_info(session.path[-1:])  # type: ignore[union-attr]
            except KeyError:
                session.path.pop()
            else:
                session.path = [node.node_id for node in nodes]
                return nodes
        return ()

    def _drop(self, session: _Tracked) -> None:
        if self._sessions.pop(session, False) is None:
            self._index.remove(session, session.held.marks)
