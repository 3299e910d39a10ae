"""Learns how long sessions stay away, by what they wait on (paper, section 6)."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict

# Bin edges from 16 ms to about 35 minutes.
_EDGES_MS = tuple(16 * 2 ** (step / 2) for step in range(35))
_MAX_TOOLS = 256
_MIN_SAMPLES = 5
# Past this many samples all are halved, so that old habits fade.
_MEMORY_SAMPLES = 1024


class _Durations:
    """For each bin, the count and the sum of the samples in it and above it."""

    __slots__ = ("counts", "sums_ms")

    def __init__(self) -> None:
        self.counts = [0.0] * (len(_EDGES_MS) + 1)
        self.sums_ms = [0.0] * (len(_EDGES_MS) + 1)

    def add(self, duration_ms: float) -> None:
        for index in range(_bin(duration_ms) + 1):
            self.counts[index] += 1
            self.sums_ms[index] += duration_ms
        if self.counts[0] > _MEMORY_SAMPLES:
            self.counts = [count / 2 for count in self.counts]
            self.sums_ms = [total / 2 for total in self.sums_ms]


def _bin(duration_ms: float) -> int:
    return bisect_left(_EDGES_MS, duration_ms)


class IdleModel:
    def __init__(self) -> None:
        self._all = _Durations()
        self._by_tool: OrderedDict[str, _Durations] = OrderedDict()

    def observe(self, tool: str, duration_ms: float) -> None:
        self._all.add(duration_ms)
        self._by_tool.setdefault(tool, _Durations()).add(duration_ms)
        # A model can invent tool names without end.
        self._by_tool.move_to_end(tool)
        if len(self._by_tool) > _MAX_TOOLS:
            self._by_tool.popitem(last=False)

    def remaining_ms(self, tool: str, elapsed_ms: float) -> float:
        """E[T - t | T > t]. With nothing to go on, as long again as it has been."""
        index = _bin(elapsed_ms)
        durations = self._evidence(tool, index)
        if durations is None:
            return elapsed_ms
        return max(0.0, durations.sums_ms[index] / durations.counts[index] - elapsed_ms)

    def samples(self) -> dict[str, int]:
        return {tool: round(durations.counts[0]) for tool, durations in self._by_tool.items()}

    def _evidence(self, tool: str, index: int) -> _Durations | None:
        for durations in (self._by_tool.get(tool), self._all):
            if durations is not None and durations.counts[index] >= _MIN_SAMPLES:
                return durations
        return None
