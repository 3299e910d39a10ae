"""Starts sessions midway, so that a run begins in the steady state of a long-running server."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from coda_sglang.lab.load.scenario import Slo, WorkloadOptions
from coda_sglang.lab.traces.trace import Round, Session

_MOMENTS = 4096
_HORIZON_S = 1800.0
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class SteadyState:
    """Samples start points uniformly in time, so that long sessions and long gaps weigh more.

    A few dozen random points can be twice as busy as the trace's average. So the points are sorted
    by the work that follows them, and picked evenly across that order.
    """

    def __init__(
        self, sessions: Sequence[Session], options: WorkloadOptions, rng: np.random.Generator
    ) -> None:
        self._places = [(s, index) for s in sessions for index in range(len(s.rounds))]
        rounds = [session.rounds[index] for session, index in self._places]
        is_last = [index + 1 == len(session.rounds) for session, index in self._places]
        self._gaps_s = np.where(is_last, 0, [min(r.gap_s, options.max_gap_s) for r in rounds])
        # Each request is assumed to take half of its allowance.
        replies_s = [Slo().allowance_s(r.prompt_len, r.output_len) / 2 for r in rounds]
        self._ends_s = np.cumsum(replies_s + self._gaps_s * options.time_scale)
        work = np.cumsum([r.output_len * r.context_len for r in rounds], dtype=float)
        moments_s = rng.uniform(0, self._ends_s[-1], _MOMENTS)
        ahead = np.interp(moments_s + _HORIZON_S, self._ends_s, work)
        self._moments_s = moments_s[np.argsort(ahead - np.interp(moments_s, self._ends_s, work))]
        self._offset, self._time_scale = rng.random(), options.time_scale

    def rest_of(self, number: int) -> Session:
        """Returns the rest of a session, after a first round that only caches its history."""
        moment_s = self._moments_s[int((self._offset + number * _GOLDEN_RATIO) % 1 * _MOMENTS)]
        at = int(np.searchsorted(self._ends_s, moment_s))
        session, index = self._places[at]
        last, left_s = session.rounds[index], self._ends_s[at] - moment_s
        gap_s = float(min(self._gaps_s[at], left_s / (self._time_scale or 1)))
        history = Round(0, max(1, last.context_len - 1), 1, gap_s, last.tool)
        # Sub-agents that started before this point are left out.
        later = (replace(c, round=c.round - index) for c in session.sub_agents if c.round > index)
        return Session(session.id, (history, *session.rounds[index + 1 :]), None, tuple(later))
