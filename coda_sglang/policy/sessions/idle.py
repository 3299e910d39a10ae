"""Learns how long sessions stay away, by what they wait on (paper, section 6).

KV is worth keeping by its *hit density*: the returns to expect for each millisecond that it is
kept. A mean time away would not do, as a few sessions that never return outweigh all that do.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise

# Bin edges from 16 ms to about 35 minutes.
_EDGES_MS = tuple(16 * 2 ** (step / 2) for step in range(35))
_WIDTHS_MS = tuple(end - start for start, end in pairwise((0, *_EDGES_MS)))
# With no evidence at all, half of the sessions are back once they have been away as long again.
_PRIOR = [1 - 0.5**0.5] * len(_EDGES_MS)
_MAX_TOOLS = 256
_MIN_SAMPLES = 5
# Past this many samples all are halved, so that old habits fade.
_MEMORY_SAMPLES = 1024


def _bin(duration_ms: float) -> int:
    return min(bisect_left(_EDGES_MS, duration_ms), len(_EDGES_MS) - 1)


class _Absences:
    """For each bin, how many absences were last seen in it, and how many of them by a return."""

    __slots__ = ("ended", "returned")

    def __init__(self) -> None:
        self.ended = [0.0] * len(_EDGES_MS)
        self.returned = [0.0] * len(_EDGES_MS)

    def add(self, duration_ms: float, has_returned: bool) -> None:
        self.ended[_bin(duration_ms)] += 1
        self.returned[_bin(duration_ms)] += has_returned
        if sum(self.ended) > _MEMORY_SAMPLES:
            self.ended = [count / 2 for count in self.ended]
            self.returned = [count / 2 for count in self.returned]

    def chances(self, ongoing: Iterable[int]) -> list[float]:
        """Of a return in each bin, for one still away at its start, as far as there is evidence.

        This is the Kaplan-Meier estimate, in which those who are away now count too.
        """
        counts = list(self.ended)
        for index in ongoing:
            counts[index] += 1
        reached = list(accumulate(reversed(counts)))[::-1]
        pairs = zip(self.returned, reached, strict=True)
        return [returned / away for returned, away in pairs if away >= _MIN_SAMPLES]


def _hit_density(chances: list[float], start: int) -> float:
    """If the KV is kept for the best further time."""
    best, away, kept_ms = 0.0, 1.0, 0.0
    for chance, width_ms in zip(chances[start:], _WIDTHS_MS[start:], strict=False):
        kept_ms += away * width_ms * (1 - chance / 2)
        away *= 1 - chance
        best = max(best, (1 - away) / kept_ms)
    return best


class Prospects:
    """The hit densities at one moment."""

    def __init__(self, by_tool: dict[str, list[float]], overall: list[float]) -> None:
        self._by_tool, self._overall = by_tool, overall
        self._known: dict[tuple[str, int], float] = {}

    def hit_density(self, tool: str, elapsed_ms: float) -> float:
        """Where a tool's own evidence ends, that of all tools takes over.

        Past that it is 0, so that a session never gains by being the longest away.
        """
        index = _bin(elapsed_ms)
        if (tool, index) not in self._known:
            chances = self._by_tool.get(tool, [])
            chances = chances + (self._overall or _PRIOR)[len(chances) :]
            self._known[tool, index] = _hit_density(chances, index)
        return self._known[tool, index]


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

    def prospects(self, away: Iterable[tuple[str, float]]) -> Prospects:
        """`away` has the tool and the time so far of each session that is idle now."""
        ongoing = defaultdict(list)
        for tool, elapsed_ms in away:
            ongoing[tool].append(_bin(elapsed_ms))
        known = dict.fromkeys(ongoing, _Absences()) | self._by_tool
        by_tool = {tool: absences.chances(ongoing[tool]) for tool, absences in known.items()}
        return Prospects(by_tool, self._all.chances(b for bins in ongoing.values() for b in bins))

    def samples(self) -> dict[str, int]:
        return {tool: round(sum(absences.ended)) for tool, absences in self._by_tool.items()}
