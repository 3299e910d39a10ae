"""How many workers like this one its present traffic needs: the figure to scale on."""

from __future__ import annotations

import math
from collections.abc import Iterable

from coda_sglang.policy.overload.traffic import Traffic
from coda_sglang.policy.sessions.session import Session

# Most agents that have been away for longer than this have finished.
_AWAY_MS = 600_000.0


def demand_on(
    traffic: Traffic,
    target_token_ms: float,
    sessions: Iterable[Session],
    running: int,
    waiting: int,
    now_ms: float,
) -> float:
    """How full the batch is, plus the sessions that wait for each one that is being served.

    An agent between two requests is being served too. Against the batch alone, a tenth too many
    sessions would look like twice the load.
    """
    most = traffic.requests_within(target_token_ms or math.inf)
    away = sum(
        s.has_continued
        and not (s.open_requests or s.is_superseded)
        and now_ms - s.idle_since_ms < _AWAY_MS
        for s in sessions
    )
    return running / max(1, most) + waiting / max(1, running + away)
