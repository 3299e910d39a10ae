"""Forecasts each waiting request's remaining wait. The order of admission never depends on it.

A request starts when it reaches the head of its queue, or else when its deadline moves it to the
front. Both times are estimated from how fast that queue has moved lately.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from itertools import count
from typing import NamedTuple

from coda_sglang.policy.admission.candidate import Candidate

# A queue's speed is measured over this much of the time in which it was not empty.
_WINDOW_MS = 300_000.0
# Before a queue has moved, one start is assumed in this share of its deadline.
_PRIOR_SHARE = 0.1
# Later arrivals may pass a request, and a forecast that is too long does less harm.
_MARGIN = 2.0


class QueueKind(IntEnum):
    """The queues that are timed apart. A request counts in the highest that it has been in."""

    QUEUED = 0
    PARKED = 1
    AT_DOOR = 2


class Place(NamedTuple):
    queue: QueueKind
    # The request's sort key by priority and task length. A lower key goes first.
    task_key: tuple[int, int]
    waited_ms: float = 0.0
    # The request goes first because of its deadline, whatever its sort key.
    is_overdue: bool = False


@dataclass
class _History:
    # The total time for which the queue was not empty.
    busy_ms: float = 0.0
    starts: deque[tuple[float, Place]] = field(default_factory=deque)


@dataclass
class Forecast:
    _places: Mapping[Candidate, Place] = field(default_factory=dict)
    _histories: dict[QueueKind, _History] = field(default_factory=lambda: defaultdict(_History))

    def queue_of(self, request: Candidate, *, is_held: bool) -> QueueKind:
        queue = QueueKind.QUEUED
        if request.progress.was_parked:
            queue = QueueKind.AT_DOOR if is_held else QueueKind.PARKED
        return max(queue, self._places[request].queue) if request in self._places else queue

    def observe(self, places: Mapping[Candidate, Place], elapsed_ms: float) -> None:
        """Records which requests have started since the last call. `places` has all that wait."""
        for queue in {place.queue for place in self._places.values()}:
            self._histories[queue].busy_ms += elapsed_ms
        for request, place in self._places.items():
            if request not in places and request.progress.admitted_ms is not None:
                history = self._histories[place.queue]
                history.starts.append((history.busy_ms, place))
        for history in self._histories.values():
            while history.starts and history.starts[0][0] < history.busy_ms - _WINDOW_MS:
                history.starts.popleft()
        self._places = places

    def waits_ms(
        self, places: list[Place], deadline_ms: Callable[[QueueKind], float]
    ) -> list[float]:
        """Returns the expected wait for each of `places`, which are in order of admission."""
        by_age = sorted(
            range(len(places)), key=lambda n: (places[n].task_key[0], -places[n].waited_ms)
        )
        age_positions = dict(zip(by_age, _positions(places[n] for n in by_age), strict=True))

        @cache
        def gaps_ms(queue: QueueKind, task_key: tuple[int, int]) -> tuple[float, float]:
            """Returns the mean time between starts open to this request: in order, and overdue."""
            history = self._histories[queue]
            window_ms = min(_WINDOW_MS, max(history.busy_ms, _PRIOR_SHARE * deadline_ms(queue)))
            started = [place for _, place in history.starts if place.task_key[0] >= task_key[0]]
            in_order = sum(place.task_key >= task_key and not place.is_overdue for place in started)
            return window_ms / (1 + in_order), window_ms / (1 + len(started))

        waits = []
        for number, (place, position) in enumerate(zip(places, _positions(places), strict=True)):
            in_order_ms, overdue_ms = gaps_ms(place.queue, place.task_key)
            mean_ms = _MARGIN * position * in_order_ms
            left_ms = deadline_ms(place.queue) - place.waited_ms
            most_ms = max(left_ms, age_positions[number] * overdue_ms)
            # The mean of an exponential wait that is cut off at `most_ms`.
            waits.append(-mean_ms * math.expm1(-most_ms / mean_ms))
        return waits


def _positions(places: Iterable[Place]) -> list[int]:
    """Returns each request's position in its own queue, from 1."""
    counters = {queue: count(1) for queue in QueueKind}
    return [next(counters[place.queue]) for place in places]
