"""Skips a scheduling pass when nothing has changed since the last decision.

All ranks must give the same answer even if one has had a fault, so this reads only SGLang's state
and the shared clock.
"""

from __future__ import annotations

from coda_sglang.engine.contract import Batch, Scheduler
from coda_sglang.engine.scheduler.cache import CacheReader, Fingerprint
from coda_sglang.policy.admission.plan import RECHECK_MS

# A review or a decision reads every waiting request, at a few microseconds each.
_SCANNED_EACH_RECHECK = 500


def scan_interval_ms(waiting: int) -> float:
    """Returns the extra time between scans of a very long queue, which limits their cost."""
    return waiting // _SCANNED_EACH_RECHECK * RECHECK_MS


class Changes:
    def __init__(self, scheduler: Scheduler, cache: CacheReader) -> None:
        self._scheduler, self._cache = scheduler, cache
        self._fingerprint = Fingerprint()
        self.cache_version = 0
        # The last cache version that was not just an eviction. Evictions make no request fit.
        self.growth_version = 0
        self._decided_on: tuple[int, ...] | None = None
        self._decided_ms = 0.0

    def should_decide(self, running: Batch, now_ms: float) -> bool:
        """Returns whether to schedule again, and if so records this state as handled."""
        fingerprint = self._cache.fingerprint()
        if fingerprint != self._fingerprint:
            self.cache_version += 1
            if not fingerprint.is_only_eviction_since(self._fingerprint):
                self.growth_version = self.cache_version
            self._fingerprint = fingerprint
        waiting, has_chunk = len(self._scheduler.waiting_queue), bool(self._scheduler.chunked_req)
        state = self.growth_version, waiting, len(running.reqs), has_chunk
        is_recent = now_ms - self._decided_ms < RECHECK_MS + scan_interval_ms(waiting)
        is_same = is_recent and state == self._decided_on
        # An idle device has time to spare, and must not wait for a recheck.
        if is_same and (running.reqs or not (waiting or has_chunk)):
            return False
        self._decided_on, self._decided_ms = state, now_ms
        return True

    def decide_again(self) -> None:
        self._decided_on = None
