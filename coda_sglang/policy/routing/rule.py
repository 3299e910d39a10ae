"""Which worker gets a request: the one that serves it soonest, or the paper's (section 5)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, log2
from typing import NamedTuple, Protocol

from coda_sglang.policy.cost import Residency
from coda_sglang.policy.routing.outlook import Forecast, Outlook, Sent, forecast

AFFINITY, COMPATIBILITY, LOAD = "affinity", "compatibility", "load"
# Not in the paper.
COST, PRESSURE, TIME = "cost", "pressure", "time"
# A move also leaves a dead copy of the KV behind, which pushes out a live one of the same price.
_MOVE_WEIGHT = 2.0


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
    def outlook(self) -> Outlook | None: ...

    @property
    def held_tokens(self) -> int: ...
    @property
    def since_outlook(self) -> Sent: ...
    @property
    def is_overloaded(self) -> bool: ...


class Decision(NamedTuple):
    worker: int
    reason: str
    # Where reuse and load alone would have sent it.
    parent: int
    # How long its prefill is expected to stop the replies there.
    stall_ms: float = 0.0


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
        self,
        length: int,
        hits: Mapping[int, Hit],
        workers: Mapping[int, WorkerView],
        named: int | None = None,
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
    # The operator has set the bound on load, and within it a session stays whatever it costs.
    stays_within_bound: bool = False

    @classmethod
    def of(cls, max_load_ratio: float | None, min_hit_share: float) -> CodaRouting:
        parent = ReuseAndLoad(max_load_ratio or ReuseAndLoad().max_load_ratio, min_hit_share)
        return cls(parent, stays_within_bound=max_load_ratio is not None)

    def home(self, hits: Mapping[int, Hit], workers: Mapping[int, WorkerView]) -> int | None:
        return self.parent.home(hits, workers)

    def route(
        self,
        length: int,
        hits: Mapping[int, Hit],
        workers: Mapping[int, WorkerView],
        named: int | None = None,
    ) -> Decision:
        """`named` is where its client's last request went, if that has ended."""
        by_parent, home = self.parent.route(length, hits, workers), self.parent.home(hits, workers)
        forecasts = _forecasts(length, hits, workers)
        if by_parent.reason == AFFINITY and (self.stays_within_bound or not forecasts):
            worker, reason = by_parent.worker, AFFINITY
        elif home is not None and forecasts:
            worker = _soonest(home, forecasts, workers)
            reason = TIME if worker != home else AFFINITY if by_parent.reason == AFFINITY else COST
        elif named is not None and home is None and named in (_on_time(forecasts) or workers):
            worker, reason = named, AFFINITY
        else:
            worker, reason = self._place_anew(length, workers, forecasts)
        stall_ms = forecasts[worker].stall_ms if forecasts else 0.0
        return Decision(worker, reason, by_parent.worker, stall_ms)

    def _place_anew(
        self, length: int, workers: Mapping[int, WorkerView], forecasts: Mapping[int, Forecast]
    ) -> tuple[int, str]:
        least = workers[self.parent.route(length, {}, workers).worker]
        if least.is_overloaded and not (least.outlook and least.outlook.has_shared_store):
            # It is likely to be parked, so the present decoders will not be its batch. What it
            # costs a worker is the KV that it pushes out, which must be computed again.
            bound = max(least.load, self.parent.load_bound(workers))
            tokens = {
                w: worker.held_tokens + worker.since_outlook.demand.tokens
                for w, worker in workers.items()
                if worker.load <= bound
            }
            return min(tokens, key=tokens.__getitem__), PRESSURE
        if forecasts and least.outlook:
            # A forecast is good to about a turn. Among those that close, the paper's rule decides.
            most_ms = min(f.first_token_ms for f in forecasts.values()) + least.outlook.turn_ms
            workers = {w: workers[w] for w, f in forecasts.items() if f.first_token_ms <= most_ms}
        by_load = self.parent.route(length, {}, workers).worker
        distances = {
            w: context_distance(worker.decode_lengths, length)
            for w, worker in workers.items()
            if worker.load <= workers[by_load].load + 1
        }
        closest = min(distances, key=lambda w: (distances[w], workers[w].load))
        return (by_load, LOAD) if distances[closest] == inf else (closest, COMPATIBILITY)


def _forecasts(
    length: int, hits: Mapping[int, Hit], workers: Mapping[int, WorkerView]
) -> dict[int, Forecast]:
    """Empty unless every worker has given an outlook."""
    history = max((hit.cached_tokens for hit in hits.values()), default=0)
    forecasts = {}
    for number, worker in workers.items():
        if (outlook := worker.outlook) is None:
            return {}
        device, cached, _ = hits.get(number, (0, 0, 0))
        stored = (history - cached) * outlook.has_shared_store
        residency = Residency(device, cached - device, stored, length - cached - stored, stored)
        forecasts[number] = forecast(outlook, worker.since_outlook, residency)
    return forecasts


def _on_time(forecasts: Mapping[int, Forecast]) -> list[int]:
    """The workers where it can be on time, or all if there is none."""
    return [w for w, there in forecasts.items() if there.is_on_time] or list(forecasts)


def _soonest(
    home: int, forecasts: Mapping[int, Forecast], workers: Mapping[int, WorkerView]
) -> int:
    # One request more may be its own last turn, whose end has yet to be reported.
    is_level = workers[home].load <= min(worker.load for worker in workers.values()) + 1
    if is_level and forecasts[home].has_room and forecasts[home].is_on_time:
        return home

    def cost(worker: int) -> tuple[float, bool]:
        there = forecasts[worker]
        move_ms = max(0.0, there.state_ms - forecasts[home].state_ms)
        return there.total_ms + (_MOVE_WEIGHT - 1) * move_ms, worker != home

    choices = _on_time(forecasts)
    if home in choices and any(map(_is_overloaded_on_shared_store, workers.values())):
        # Another queue is no gain to the pool, and the KV that a move leaves behind pushes other
        # sessions out to storage.
        choices = [w for w in choices if w == home or forecasts[w].has_room]
    return min(choices, key=cost)


def _is_overloaded_on_shared_store(worker: WorkerView) -> bool:
    return worker.is_overloaded and worker.outlook is not None and worker.outlook.has_shared_store
