"""Makes SGLang evict in the policy's order, by marking sessions as used in that order.

SGLang's Rust tree core takes no eviction strategy from Python, but it does evict least recently
used first, from both the device and the host tier. So nothing is pinned, and SGLang's rules for
shared, locked and not yet backed-up KV hold as they are.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from coda_sglang.engine.cache import CacheReader
from coda_sglang.policy.reclaim import reclaim_order, touches
from coda_sglang.policy.sessions import Session, SessionTable

# Predicted idle times drift, with no event to say so.
_REFRESH_MS = 5_000.0


class Reclaimer:
    def __init__(self, sessions: SessionTable, cache: CacheReader) -> None:
        self._sessions = sessions
        self._cache = cache
        # The cache's LRU order as far as it is known, oldest first.
        self._recency: dict[Session, None] = {}
        self._is_stale = False
        self._ordered_ms = 0.0

    def note_use(self, session: Session) -> None:
        """SGLang has matched or inserted this session's tokens."""
        self._recency.pop(session, None)
        self._recency[session] = None
        self._is_stale = True

    def is_due(self, now_ms: float) -> bool:
        return self._is_stale or now_ms - self._ordered_ms >= _REFRESH_MS

    def reorder(
        self, parked: Sequence[Session], waiting: Collection[Session], now_ms: float
    ) -> None:
        wanted = reclaim_order(self._sessions, parked, waiting, now_ms)
        # A running session's KV is locked, so its place does not matter until it ends.
        current = [s for s in self._recency if s in wanted or not s.open_requests]
        for session in touches(current, wanted):
            self._cache.touch(session.tokens, session.namespace)
        self._recency = dict.fromkeys(wanted)
        self._is_stale, self._ordered_ms = False, now_ms
