"""Sends a resident request to its KV, and a cold one to the least loaded worker.

Between workers of about equal load, the paper's rule decides (section 5).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, log2
from typing import NamedTuple, Protocol

AFFINITY, COMPATIBILITY, LOAD = "affinity", "compatibility", "load"
# Not in the paper.
COST, PRESSURE = "cost", "pressure"


class Hit(NamedTuple):
    """What one worker holds of the arriving request's own session."""

    cached_tokens: int
    # The length of the session's last prompt, or of the request if that is shorter.
    history_tokens: int
    # The tokens before the request differs from that prompt, if it has rewritten the history.
    repeated_tokens: float = inf


class WorkerView(Protocol):
    @property
    def load(self) -> int: ...
    @property
    def decode_lengths(self) -> Sequence[int]: ...
    @property
    def held_tokens(self) -> int: ...
    @property
    def is_overloaded(self) -> bool: ...


class Decision(NamedTuple):
    worker: int
    reason: str
    # The worker that `ReuseAndLoad` would have chosen.
    parent: int


def context_distance(decode_lengths: Sequence[int], length: int) -> float:
    """Equation 8. The distance is infinite for a worker that is decoding nothing."""
    if not decode_lengths:
        return inf
    return sum(abs(log2(other / length)) for other in decode_lengths) / len(decode_lengths)


@dataclass(frozen=True, slots=True)
class ReuseAndLoad:
    """The paper's parent policy, SMetric, with that system's bounds."""

    max_load_ratio: float = 2.0
    min_hit_share: float = 0.5

    def route(
        self,
        length: int,
        hits: Mapping[int, Hit],
        workers: Mapping[int, WorkerView],
        previous: int | None = None,
    ) -> Decision:
        home = self.home(hits, workers)
        if home is not None and self.is_within_bound(home, workers):
            return Decision(home, AFFINITY, home)
        # Between equal loads, the worker that caches fewer sessions will get fewer requests.
        least = min(workers, key=lambda w: (workers[w].load, workers[w].held_tokens))
        return Decision(least, LOAD, least)

    def is_within_bound(self, number: int, workers: Mapping[int, WorkerView]) -> bool:
        mean_load = sum(worker.load for worker in workers.values()) / len(workers)
        return workers[number].load <= self.max_load_ratio * mean_load

    def home(self, hits: Mapping[int, Hit], workers: Mapping[int, WorkerView]) -> int | None:
        """Returns the worker with the largest hit, if that is enough of the session's history."""
        if not hits:
            return None
        best = max(hits, key=lambda w: (hits[w].cached_tokens, -workers[w].load))
        history = max(hit.history_tokens for hit in hits.values())
        return best if hits[best].cached_tokens > self.min_hit_share * history else None


@dataclass(frozen=True, slots=True)
class CodaRouting:
    parent: ReuseAndLoad = ReuseAndLoad()
    # The operator has set a load limit, past which even a resident request moves.
    is_bounded: bool = False

    @classmethod
    def of(cls, max_load_ratio: float | None, min_hit_share: float) -> CodaRouting:
        parent = ReuseAndLoad(max_load_ratio or ReuseAndLoad().max_load_ratio, min_hit_share)
        return cls(parent, is_bounded=max_load_ratio is not None)

    def home(self, hits: Mapping[int, Hit], workers: Mapping[int, WorkerView]) -> int | None:
        """Like the parent's, but rewritten history is not counted, as no worker can reuse it."""
        kept = {
            w: Hit(hit.cached_tokens, int(min(hit.history_tokens, hit.repeated_tokens)))
            for w, hit in hits.items()
        }
        return self.parent.home(kept, workers)

    def route(
        self,
        length: int,
        hits: Mapping[int, Hit],
        workers: Mapping[int, WorkerView],
        previous: int | None = None,
    ) -> Decision:
        """`previous` is the worker of the client's last request, if that request has ended."""
        by_parent, home = self.parent.route(length, hits, workers), self.home(hits, workers)
        if home is None and previous is not None:
            return Decision(previous, AFFINITY, by_parent.worker)
        if home is not None and self._stays(length, hits[home], home, workers):
            reason = AFFINITY if self.parent.is_within_bound(home, workers) else COST
            return Decision(home, reason, by_parent.worker)
        return Decision(*self._place_cold(length, workers), by_parent.worker)

    def _stays(self, length: int, hit: Hit, home: int, workers: Mapping[int, WorkerView]) -> bool:
        if self.is_bounded:
            return self.parent.is_within_bound(home, workers)
        # A prompt that adds nothing is another sample, and one prompt may have hundreds of those.
        least_load = min(worker.load for worker in workers.values())
        is_crowded = workers[home].load > self.parent.max_load_ratio * least_load + 1
        return min(hit.history_tokens, hit.repeated_tokens) < length or not is_crowded

    def _place_cold(self, length: int, workers: Mapping[int, WorkerView]) -> tuple[int, str]:
        by_load = self.parent.route(length, {}, workers).worker
        if any(worker.is_overloaded for worker in workers.values()):
            # The request is likely to be parked, so it will not join the present decode batch.
            return by_load, PRESSURE
        distances = {
            w: context_distance(worker.decode_lengths, length)
            for w, worker in workers.items()
            if worker.load <= workers[by_load].load + 1
        }
        closest = min(distances, key=lambda w: (distances[w], workers[w].load))
        return (by_load, LOAD) if distances[closest] == inf else (closest, COMPATIBILITY)
