"""Whether anything has changed: the cache, who waits and runs, or how the last pass ended."""

from __future__ import annotations

from coda_sglang.engine.scheduler.cache import CacheReader, Fingerprint
from coda_sglang.policy.admission.plan import RECHECK_MS


class Changes:
    def __init__(self, cache: CacheReader) -> None:
        self._cache = cache
        self._fingerprint = Fingerprint()
        self.cache_version = 0
        # The last version at which the cache may have gained a prefix.
        self.growth_version = 0
        self._decided_on: tuple[int, ...] | None = None
        self._decided_ms = 0.0

    def observe_cache(self) -> None:
        fingerprint = self._cache.fingerprint()
        if fingerprint != self._fingerprint:
            self.cache_version += 1
            if not fingerprint.is_only_eviction_since(self._fingerprint):
                self.growth_version = self.cache_version
            self._fingerprint = fingerprint

    def call_for_a_decision(self, counts: tuple[int, ...], now_ms: float) -> bool:
        """Whether a pass could end differently from the last. If so, it is taken to follow."""
        self.observe_cache()
        state = (self.cache_version, *counts)
        if state == self._decided_on and now_ms - self._decided_ms < RECHECK_MS:
            return False
        self._decided_on, self._decided_ms = state, now_ms
        return True

    def note_unfinished_pass(self) -> None:
        self._decided_on = None
