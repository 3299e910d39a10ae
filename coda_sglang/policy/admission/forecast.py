"""How much longer each waiting request should expect to wait. No decision on order reads it.

A request starts when its line reaches it, or else when its deadline sends it to the front. Both
times are estimated from how fast that line has moved lately.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from coda_sglang.policy.admission.candidate import Candidate

# A line's speed is measured over this much of the time in which it was not empty.
_WINDOW_MS = 300_000.0
# Before a line has moved, one start is assumed in this share of its deadline.
_PRIOR_SHARE = 0.1
# Later arrivals may pass a request, and a forecast that is too long does less harm.
_MARGIN = 2.0


class Line(IntEnum):
    """A request stays in the last of these that it has been in."""

    QUEUED = 0
    PARKED = 1
    AT_DOOR = 2


class Place(NamedTuple):
    line: Line
    # The negated priority, and then the length of its task. The lower goes first.
    rank: tuple[int, int]
    waited_ms: float = 0.0
    # It is going first because of its deadline, whatever its rank.
    is_overdue: bool = False


@dataclass
class _History:
    # The time for which the line has had anyone in it.
    busy_ms: float = 0.0
    starts: deque[tuple[float, Place]] = field(default_factory=deque)


@dataclass
class Forecast:
    _places: Mapping[Candidate, Place] = field(default_factory=dict)
    _lines: dict[Line, _History] = field(default_factory=lambda: {n: _History() for n in Line})

    def line_of(self, request: Candidate, *, is_held: bool) -> Line:
        line = Line.QUEUED
        if request.progress.was_parked:
            line = Line.AT_DOOR if is_held else Line.PARKED
        return max(line, self._places[request].line) if request in self._places else line

    def observe(self, places: Mapping[Candidate, Place], elapsed_ms: float) -> None:
        """`places` has every waiting request. Those that have left it since were served, or not."""
        for line in {place.line for place in self._places.values()}:
            self._lines[line].busy_ms += elapsed_ms
        for request, place in self._places.items():
            if request not in places and request.progress.admitted_ms is not None:
                history = self._lines[place.line]
                history.starts.append((history.busy_ms, place))
        for history in self._lines.values():
            while history.starts and history.starts[0][0] < history.busy_ms - _WINDOW_MS:
                history.starts.popleft()
        self._places = places

    def waits_ms(self, places: list[Place], deadline_ms: Callable[[Line], float]) -> list[float]:
        """For places in the order in which they would start."""
        by_age = sorted(range(len(places)), key=lambda n: (places[n].rank[0], -places[n].waited_ms))
        turn_by_age = dict(zip(by_age, _turns(places[n] for n in by_age), strict=True))

        @cache
        def gaps_ms(line: Line, rank: tuple[int, int]) -> tuple[float, float]:
            """The time between the starts that such a request could have had: in turn, and late."""
            history = self._lines[line]
            window_ms = min(_WINDOW_MS, max(history.busy_ms, _PRIOR_SHARE * deadline_ms(line)))
            started = [place for _, place in history.starts if place.rank[0] >= rank[0]]
            in_turn = sum(place.rank >= rank and not place.is_overdue for place in started)
            return window_ms / (1 + in_turn), window_ms / (1 + len(started))

        waits = []
        for number, (place, turn) in enumerate(zip(places, _turns(places), strict=True)):
            in_turn_ms, late_ms = gaps_ms(place.line, place.rank)
            mean_ms = _MARGIN * turn * in_turn_ms
            most_ms = max(deadline_ms(place.line) - place.waited_ms, turn_by_age[number] * late_ms)
            # The mean of an exponential wait that is cut off at `most_ms`.
            waits.append(-mean_ms * math.expm1(-most_ms / mean_ms))
        return waits


def _turns(places: Iterable[Place]) -> list[int]:
    """Each one's number in its own line, from 1."""
    counts, user_ranks = Counter[Line](), []
    for place in places:
        counts[place.line] += 1
        user_ranks.append(counts[place.line])
    return user_ranks
