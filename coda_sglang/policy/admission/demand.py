"""Estimates how many workers this worker's traffic needs, for an autoscaler."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from coda_sglang.policy.sessions.session import Session

# Most agents that have been away for longer than this have finished.
_AWAY_MS = 600_000.0
# A batch fills and empties within seconds, and a new worker takes minutes to start.
_AVERAGING_MS = 300_000.0


def count_away(sessions: Iterable[Session], now_ms: float) -> int:
    """Counts the sessions that are between two requests, and are likely to return."""
    return sum(
        s.has_continued
        and not (s.open_requests or s.is_superseded)
        and now_ms - s.idle_since_ms < _AWAY_MS
        for s in sessions
    )


@dataclass
class DemandMeter:
    """Demand is the worker's fullness, plus the ratio of waiting sessions to served ones.

    Each term is averaged before the division, since very few sessions may be served at some moment.
    """

    # Exponentially weighted sums of 1 (the total weight), fullness, waiting and served.
    _sums: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)

    def observe(self, fullness: float, waiting: int, served: int, elapsed_ms: float) -> None:
        """`served` includes the sessions that are between two requests."""
        weight = -math.expm1(-elapsed_ms / _AVERAGING_MS)
        readings = 1.0, fullness, waiting, served
        self._sums = tuple(s + (r - s) * weight for s, r in zip(self._sums, readings, strict=True))

    @property
    def workers(self) -> float:
        weights, fullness, waiting, served = self._sums
        return fullness / weights + waiting / max(weights, served) if weights else 0.0
