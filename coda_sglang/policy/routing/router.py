"""A router's knowledge of its workers: their last snapshots, and what it has sent them since."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple
from zlib import crc32

from coda_sglang.policy.cost import CostModel
from coda_sglang.policy.routing.prefixes import (
    BLOCK_TOKENS,
    MarkIndex,
    marks_of,
    prefix_hashes,
    whole_blocks,
)
from coda_sglang.policy.routing.rule import CodaRouting, Decision, Hit, ReuseAndLoad
from coda_sglang.policy.routing.telemetry import HeldSession, Snapshot
from coda_sglang.policy.sessions.continuation import continues

# Longer than any prefill step, during which a worker cannot report.
EXPIRY_MS = 30_000.0
# A worker that reports, and has not seen a request in this time, has refused it.
_UNSEEN_MS = 2_000.0


def request_key(rid: str) -> int:
    return crc32(rid.encode(errors="replace"))


# A worker's number, and a session there.
_Owner = tuple[int, HeldSession]


class _Sent(NamedTuple):
    at_ms: float
    session: HeldSession


@dataclass(slots=True)
class _Worker:
    snapshot: Snapshot
    heard_ms: float | None = None
    sent: dict[int, _Sent] = field(default_factory=dict)
    held_tokens: int = 0

    @property
    def load(self) -> int:
        return self.snapshot.load + len(self.sent)

    @property
    def decode_lengths(self) -> Sequence[int]:
        return self.snapshot.decode_lengths

    @property
    def costs(self) -> CostModel | None:
        return self.snapshot.costs

    @property
    def turn_ms(self) -> float:
        return self.snapshot.turn_ms

    @property
    def sent_tokens(self) -> int:
        return sum(sent.session.prompt_tokens for sent in self.sent.values())

    @property
    def is_overloaded(self) -> bool:
        return self.snapshot.is_overloaded


class Router:
    """Not thread-safe: under a caller's lock, a decision reads one version of each snapshot."""

    def __init__(self, rule: CodaRouting | ReuseAndLoad, block_tokens: int = BLOCK_TOKENS) -> None:
        self.rule, self._block_tokens = rule, block_tokens
        self.workers: dict[int, _Worker] = {}
        self.index: MarkIndex[_Owner] = MarkIndex()

    def update(self, snapshot: Snapshot, now_ms: float) -> None:
        worker = self._worker(snapshot.worker)
        if snapshot.version <= worker.snapshot.version:
            return
        self._replace(worker, snapshot)
        worker.heard_ms = now_ms
        self._forget_sent(worker, now_ms - _UNSEEN_MS)

    def route(
        self,
        rid: str,
        prompt: array[int],
        namespace: Hashable,
        available: Iterable[int],
        now_ms: float,
        pinned: int | None = None,
    ) -> Decision:
        """Choose one of `available`, and count the request there. `pinned` overrides the rule."""
        hashes = prefix_hashes(prompt, namespace, self._block_tokens)
        return self.route_hashed(rid, len(prompt), hashes, available, now_ms, pinned)

    def route_hashed(
        self,
        rid: str,
        length: int,
        hashes: Sequence[int],
        available: Iterable[int],
        now_ms: float,
        pinned: int | None = None,
    ) -> Decision:
        workers = {number: self._worker(number) for number in available}
        for worker in workers.values():
            self._expire(worker, now_ms)
        matches = list(self.index.matches(hashes))
        if pinned is None:
            # A silent worker would look idle, so it is passed over while any other reports.
            heard = {n: w for n, w in workers.items() if w.heard_ms is not None} or workers
            hits = {
                n: hit
                for n, hit in _hits(matches, length, self._block_tokens).items()
                if n in heard
            }
            decision = self.rule.route(max(1, length), hits, heard)
        else:
            decision = Decision(pinned, "pinned", pinned)
        marks = marks_of(hashes, whole_blocks(hashes), matches[0][0] if matches else 0)
        sent = _Sent(now_ms, HeldSession(marks, length, length, length))
        if workers[decision.worker].sent.setdefault(request_key(rid), sent) is sent:
            self.index.add((decision.worker, sent.session), marks)
        return decision

    def forget(self, number: int) -> None:
        """The worker has gone for good."""
        worker = self._worker(number)
        self._replace(worker, Snapshot(worker=number, version=0))
        self._forget_sent(worker, inf)
        del self.workers[number]

    def _worker(self, number: int) -> _Worker:
        if number not in self.workers:
            self.workers[number] = _Worker(Snapshot(worker=number, version=0))
        return self.workers[number]

    def _expire(self, worker: _Worker, now_ms: float) -> None:
        if worker.heard_ms is not None and now_ms - worker.heard_ms > EXPIRY_MS:
            # Version 0, because a worker that has restarted counts from the beginning.
            self._replace(worker, Snapshot(worker=worker.snapshot.worker, version=0))
            worker.heard_ms = None
        if worker.heard_ms is None:
            self._forget_sent(worker, now_ms - EXPIRY_MS)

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
            # What several sessions start with is a preamble, and so is anything shorter.
            break
        number, session = owners[0]
        if session.state_blocks is not None:
            blocks = max((saved for saved in session.state_blocks if saved <= blocks), default=0)
        shared = min(blocks * block, length)
        hit = Hit(
            min(shared, session.device_tokens),
            min(shared, session.cached_tokens),
            min(length, session.prompt_tokens),
        )
        if number not in hits or hit.cached_tokens > hits[number].cached_tokens:
            hits[number] = hit
    return hits


def _is_one_session(owners: list[_Owner]) -> bool:
    """A request just sent is also in the index as its session's turn before, or as a first try."""
    if len(owners) == 1:
        return True
    number, first = owners[0]
    if any(other != number for other, _ in owners):
        return False
    if all(session.marks[-1] == first.marks[-1] for _, session in owners):
        return True
    before, after, *more = sorted((s for _, s in owners), key=lambda s: s.prompt_tokens)
    # Only a fork in the last block is allowed for, or a preamble would pass for a session.
    shared = before.prompt_tokens if before.marks[-2] in after.marks else 0
    return not more and continues(before.prompt_tokens, after.prompt_tokens, shared, reach=0)
