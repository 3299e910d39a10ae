"""Learns how long sessions stay away, by what they wait on (paper, section 6).

KV is worth keeping by its *hit density*: the returns to expect for each millisecond that it is
kept. A mean time away would not do, as a few sessions that never return outweigh all that do.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate, pairwise

# Bin edges from 16 ms to about 35 minutes.
_EDGES_MS = tuple(16 * 2 ** (step / 2) for step in range(35))
_WIDTHS_MS = tuple(end - start for start, end in pairwise((0, *_EDGES_MS)))
# With no samples, half of the idle sessions are assumed to return each time the idle time doubles.
_PRIOR = [1 - 0.5**0.5] * len(_EDGES_MS)
_MAX_TOOLS = 256
_MIN_SAMPLES = 5
# Past this many samples all counts are halved, so that old samples fade.
_MEMORY_SAMPLES = 1024


def _bin(duration_ms: float) -> int:
    return min(bisect_left(_EDGES_MS, duration_ms), len(_EDGES_MS) - 1)


class _Absences:
    """A histogram of finished idle periods by duration, and of those that ended in a return."""

    def __init__(self) -> None:
        self.ended = [0.0] * len(_EDGES_MS)
        self.returned = [0.0] * len(_EDGES_MS)

    def add(self, duration_ms: float, has_returned: bool) -> None:
        self.ended[_bin(duration_ms)] += 1
        self.returned[_bin(duration_ms)] += has_returned
        if sum(self.ended) > _MEMORY_SAMPLES:
            self.ended = [count / 2 for count in self.ended]
            self.returned = [count / 2 for count in self.returned]

    def hazards(self, ongoing: Iterable[int]) -> list[float]:
        """Returns each bin's chance of a return, for a session that is idle at the bin's start.

        This is the Kaplan-Meier estimate. `ongoing` has the bins of the sessions that are still
        idle. Bins with too few samples are left off the end.
        """
        counts = list(self.ended)
        for index in ongoing:
            counts[index] += 1
        reached = list(accumulate(reversed(counts)))[::-1]
        pairs = zip(self.returned, reached, strict=True)
        return [returned / away for returned, away in pairs if away >= _MIN_SAMPLES]


def _hit_density(hazards: list[float], start: int) -> float:
    """Returns the expected returns per millisecond, if the KV is kept for the best further time."""
    best, away, kept_ms = 0.0, 1.0, 0.0
    for hazard, width_ms in zip(hazards[start:], _WIDTHS_MS[start:], strict=False):
        kept_ms += away * width_ms * (1 - hazard / 2)
        away *= 1 - hazard
        best = max(best, (1 - away) / kept_ms)
    return best


class IdleModel:
    def __init__(self) -> None:
        self._all = _Absences()
        self._by_tool: OrderedDict[str, _Absences] = OrderedDict()

    def observe(self, tool: str, duration_ms: float, *, has_returned: bool = True) -> None:
        self._all.add(duration_ms, has_returned)
        self._by_tool.setdefault(tool, _Absences()).add(duration_ms, has_returned)
        # A model can invent tool names without end.
        self._by_tool.move_to_end(tool)
        if len(self._by_tool) > _MAX_TOOLS:
            self._by_tool.popitem(last=False)

    def estimate(self, away: Iterable[tuple[str, float]]) -> Callable[[str, float], float]:
        """Returns the hit density as a function of a session's tool and its idle time.

        `away` has those two values for each session that is idle now.
        """
        ongoing = defaultdict(list)
        for tool, elapsed_ms in away:
            ongoing[tool].append(_bin(elapsed_ms))
        known = dict.fromkeys(ongoing, _Absences()) | self._by_tool
        by_tool = {tool: absences.hazards(ongoing[tool]) for tool, absences in known.items()}
        overall = self._all.hazards(b for bins in ongoing.values() for b in bins) or _PRIOR

        @cache
        def in_bin(tool: str, index: int) -> float:
            # Bins with too few samples for this tool use all tools' samples. Bins past those have
            # a density of 0, so that a session never gains by being idle the longest.
            own = by_tool.get(tool, [])
            return _hit_density(own + overall[len(own) :], index)

        return lambda tool, elapsed_ms: in_bin(tool, _bin(elapsed_ms))

    def samples(self) -> dict[str, int]:
        return {tool: round(sum(absences.ended)) for tool, absences in self._by_tool.items()}
