"""A router's knowledge of its workers: their last snapshots, and what it has sent them since."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import inf
from typing import NamedTuple
from zlib import crc32

from coda_sglang.policy.routing.prefixes import (
    BLOCK_TOKENS,
    MarkIndex,
    marks_of,
    prefix_hashes,
    whole_blocks,
)
from coda_sglang.policy.routing.rule import AFFINITY, CodaRouting, Decision, Hit, ReuseAndLoad
from coda_sglang.policy.routing.telemetry import HeldSession, Snapshot

# Longer than any prefill step, during which a worker cannot report.
SILENCE_MS = 30_000.0
# A request sent to a silent worker counts as load for as long as its client would wait.
_SENT_EXPIRY_MS = 600_000.0
_MOST_CLIENTS = 65_536
# If a worker's snapshots do not list a request within this time, the worker has refused it.
_ACKNOWLEDGE_MS = 2_000.0


def request_key(rid: str) -> int:
    return crc32(rid.encode(errors="replace"))


# A worker's number, and a session there.
_Owner = tuple[int, HeldSession]


class _Sent(NamedTuple):
    at_ms: float
    session: HeldSession
    client_id: int | None


@dataclass(slots=True)
class _Worker:
    snapshot: Snapshot
    reported_ms: float | None = None
    sent: dict[int, _Sent] = field(default_factory=dict)
    held_tokens: int = 0

    @property
    def load(self) -> int:
        return self.snapshot.load + len(self.sent)

    @property
    def decode_lengths(self) -> Sequence[int]:
        return self.snapshot.decode_lengths

    def is_silent(self, now_ms: float) -> bool:
        return self.reported_ms is None or now_ms - self.reported_ms > SILENCE_MS

    def is_serving(self, client_id: int) -> bool:
        is_sent = any(sent.client_id == client_id for sent in self.sent.values())
        return is_sent or client_id in self.snapshot.open_clients

    @property
    def is_overloaded(self) -> bool:
        return self.snapshot.is_overloaded


class Router:
    """Not thread-safe: under a caller's lock, a decision reads one version of each snapshot."""

    def __init__(self, rule: CodaRouting | ReuseAndLoad, block_tokens: int = BLOCK_TOKENS) -> None:
        self.rule, self._block_tokens = rule, block_tokens
        self.workers: dict[int, _Worker] = {}
        self.index: MarkIndex[_Owner] = MarkIndex()
        # Where each client id was last sent, least recent first.
        self._last_workers: dict[int, int] = {}
        self._round_robin = count()

    def update(self, snapshot: Snapshot, now_ms: float) -> None:
        worker = self._worker(snapshot.worker)
        # A restarted worker's versions begin again, so any version is accepted after a silence.
        if snapshot.version <= worker.snapshot.version and not worker.is_silent(now_ms):
            return
        self._replace(worker, snapshot)
        worker.reported_ms = now_ms
        self._forget_sent(worker, now_ms - _ACKNOWLEDGE_MS)

    def route(
        self,
        rid: str,
        prompt: array[int],
        namespace: Hashable,
        available: Iterable[int],
        now_ms: float,
        pinned: int | None = None,
        client_id: int | None = None,
    ) -> Decision:
        """Chooses one of `available`, and adds the request to its load. `pinned` overrides that."""
        hashes = prefix_hashes(prompt, namespace, self._block_tokens)
        return self.route_hashed(rid, len(prompt), hashes, available, now_ms, pinned, client_id)

    def route_hashed(
        self,
        rid: str,
        length: int,
        hashes: Sequence[int],
        available: Iterable[int],
        now_ms: float,
        pinned: int | None = None,
        client_id: int | None = None,
    ) -> Decision:
        workers = {number: self._worker(number) for number in available}
        for worker in workers.values():
            if worker.sent:
                self._forget_sent(worker, now_ms - _SENT_EXPIRY_MS)
        matches = list(self.index.matches(hashes))
        if pinned is not None:
            decision = Decision(pinned, "pinned", pinned)
        elif all(worker.snapshot.is_disabled for worker in workers.values()):
            number = list(workers)[next(self._round_robin) % len(workers)]
            decision = Decision(number, "off", number)
        else:
            hits = _hits(matches, length, self._block_tokens)
            decision = self._decide(max(1, length), hits, workers, client_id, now_ms)
        marks = marks_of(hashes, whole_blocks(hashes), matches[0][0] if matches else 0)
        sent = _Sent(now_ms, HeldSession(marks, length, length), client_id)
        if workers[decision.worker].sent.setdefault(request_key(rid), sent) is sent:
            self.index.add((decision.worker, sent.session), marks)
        if client_id is not None:
            self._last_workers.pop(client_id, None)
            self._last_workers[client_id] = decision.worker
            if len(self._last_workers) > _MOST_CLIENTS:
                del self._last_workers[next(iter(self._last_workers))]
        return decision

    def _decide(
        self,
        length: int,
        hits: dict[int, Hit],
        workers: dict[int, _Worker],
        client_id: int | None,
        now_ms: float,
    ) -> Decision:
        # A silent worker is slow or paused, and keeps its resident sessions. It would look idle, so
        # other requests avoid it as long as any worker is reporting.
        hits = {number: hit for number, hit in hits.items() if number in workers}
        reporting = {n: w for n, w in workers.items() if not w.is_silent(now_ms)} or workers
        if (home := self.rule.home(hits, workers)) is not None and home not in reporting:
            return Decision(home, AFFINITY, home)
        previous = None
        if client_id is not None and (last := self._last_workers.get(client_id)) in reporting:
            # If the client has a request open there, this is a sub-agent, which may go elsewhere.
            previous = None if reporting[last].is_serving(client_id) else last
        hits = {number: hit for number, hit in hits.items() if number in reporting}
        return self.rule.route(length, hits, reporting, previous)

    def forget(self, number: int) -> None:
        """Removes a worker that will not come back."""
        worker = self._worker(number)
        self._replace(worker, Snapshot(worker=number, version=0))
        self._forget_sent(worker, inf)
        del self.workers[number]

    def _worker(self, number: int) -> _Worker:
        if number not in self.workers:
            self.workers[number] = _Worker(Snapshot(worker=number, version=0))
        return self.workers[number]

    def _replace(self, worker: _Worker, snapshot: Snapshot) -> None:
        if snapshot.sessions != worker.snapshot.sessions:
            old, new = set(worker.snapshot.sessions), set(snapshot.sessions)
            for session in old - new:
                self.index.remove((snapshot.worker, session), session.marks)
            for session in new - old:
                self.index.add((snapshot.worker, session), session.marks)
            tokens = sum(session.cached_tokens for session in new)
            worker.held_tokens = max(tokens, round(len(new) * snapshot.tokens_per_state))
        worker.snapshot = snapshot

    def _forget_sent(self, worker: _Worker, before_ms: float) -> None:
        for key, sent in list(worker.sent.items()):
            if key in worker.snapshot.seen_requests or sent.at_ms < before_ms:
                del worker.sent[key]
                self.index.remove((worker.snapshot.worker, sent.session), sent.session.marks)


def _hits(matches: Iterable[tuple[int, list[_Owner]]], length: int, block: int) -> dict[int, Hit]:
    hits: dict[int, Hit] = {}
    for blocks, owners in matches:
        if not _is_one_session(owners):
            # A prefix of several sessions is a system prompt, and so is every shorter prefix.
            break
        for number, session in owners:
            saved = (blocks,) if session.state_blocks is None else session.state_blocks
            shared = min(max((n for n in saved if n <= blocks), default=0) * block, length)
            hit = Hit(
                min(shared, session.cached_tokens),
                min(length, session.prompt_tokens),
                blocks * block,
            )
            if number not in hits or hit.cached_tokens > hits[number].cached_tokens:
                hits[number] = hit
    return hits


def _is_one_session(owners: list[_Owner]) -> bool:
    """Whether a mark's owners are one session: a request just sent, and its previous prompt."""
    # Samples of one prompt may be on several workers.
    if len({session.marks[-1] for _, session in owners}) == 1:
        return True
    if len({number for number, _ in owners}) > 1:
        return False
    before, after, *more = sorted((s for _, s in owners), key=lambda s: s.prompt_tokens)
    # The fork must be in the last block, or two sessions with one system prompt would match.
    repeats_before = before.marks[-2] in after.marks
    return not more and repeats_before and after.prompt_tokens > before.prompt_tokens
