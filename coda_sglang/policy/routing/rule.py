"""The routing rule (paper, section 5): KV affinity, then load, then context compatibility."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, log2
from typing import NamedTuple, Protocol

from coda_sglang.policy.cost import CostModel, Residency

AFFINITY, COMPATIBILITY, LOAD = "affinity", "compatibility", "load"
# Not in the paper.
COST, PRESSURE = "cost", "pressure"


class Hit(NamedTuple):
    """What one worker holds of the arriving request's own session."""

    device_tokens: int
    cached_tokens: int
    # The session's last prompt, or the whole request if that is shorter.
    history_tokens: int


class WorkerView(Protocol):
    @property
    def load(self) -> int: ...
    @property
    def decode_lengths(self) -> Sequence[int]: ...
    @property
    def costs(self) -> CostModel | None: ...
    @property
    def turn_ms(self) -> float: ...
    @property
    def held_tokens(self) -> int: ...
    @property
    def sent_tokens(self) -> int: ...
    @property
    def is_overloaded(self) -> bool: ...


class Decision(NamedTuple):
    worker: int
    reason: str
    # Where reuse and load alone would have sent it.
    parent: int


def context_distance(decode_lengths: Sequence[int], length: int) -> float:
    """Equation 8. A worker with no decoders has no distance, and so is never the closest."""
    if not decode_lengths:
        return inf
    return sum(abs(log2(other / length)) for other in decode_lengths) / len(decode_lengths)


@dataclass(frozen=True, slots=True)
class ReuseAndLoad:
    """The paper's parent policy, SMetric, with that system's bounds."""

    max_load_ratio: float = 2.0
    min_hit_share: float = 0.5

    def route(
        self, length: int, hits: Mapping[int, Hit], workers: Mapping[int, WorkerView]
    ) -> Decision:
        home = self.home(hits, workers)
        if home is not None and workers[home].load <= self.load_bound(workers):
            return Decision(home, AFFINITY, home)
        # Between equal loads, idle sessions tell who will be busy next.
        least = min(workers, key=lambda w: (workers[w].load, workers[w].held_tokens))
        return Decision(least, LOAD, least)

    def load_bound(self, workers: Mapping[int, WorkerView]) -> float:
        return self.max_load_ratio * sum(worker.load for worker in workers.values()) / len(workers)

    def home(self, hits: Mapping[int, Hit], workers: Mapping[int, WorkerView]) -> int | None:
        """The worker with the largest hit, if that is enough of the session's history."""
        if not hits:
            return None
        best = max(hits, key=lambda w: (hits[w].cached_tokens, -workers[w].load))
        history = max(hit.history_tokens for hit in hits.values())
        return best if hits[best].cached_tokens > self.min_hit_share * history else None


@dataclass(frozen=True, slots=True)
class CodaRouting:
    parent: ReuseAndLoad = ReuseAndLoad()

    def route(
        self, length: int, hits: Mapping[int, Hit], workers: Mapping[int, WorkerView]
    ) -> Decision:
        decision = self.parent.route(length, hits, workers)
        if decision.reason == AFFINITY:
            return decision
        least = workers[decision.worker]
        home = self.parent.home(hits, workers)
        if home is not None and _is_worth_the_wait(length, hits[home], workers[home], least):
            return Decision(home, COST, decision.worker)
        if least.is_overloaded:
            # It is likely to be parked, so the present decoders will not be its batch. What it
            # costs a worker is the KV that it pushes out, which must be computed again.
            bound = max(least.load, self.parent.load_bound(workers))
            tokens = {
                w: worker.held_tokens + worker.sent_tokens
                for w, worker in workers.items()
                if worker.load <= bound
            }
            return Decision(min(tokens, key=tokens.__getitem__), PRESSURE, decision.worker)
        distances = {
            w: context_distance(worker.decode_lengths, length)
            for w, worker in workers.items()
            if worker.load <= least.load + 1
        }
        closest = min(distances, key=lambda w: (distances[w], workers[w].load))
        if distances[closest] == inf:
            return decision
        return Decision(closest, COMPATIBILITY, decision.worker)


def _is_worth_the_wait(length: int, hit: Hit, home: WorkerView, other: WorkerView) -> bool:
    """Not in the paper: whether a busy worker's extra queue costs less than a move's prefill."""
    if home.costs is None:
        return False
    host = hit.cached_tokens - hit.device_tokens
    staying_ms = home.costs.state_ms(
        Residency(hit.device_tokens, host, uncached=length - hit.cached_tokens)
    )
    moving_ms = (other.costs or home.costs).state_ms(Residency(uncached=length))
    return staying_ms + (home.load - other.load) * home.turn_ms <= moving_ms
