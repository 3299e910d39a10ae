"""What one worker's admission has decided since start-up."""

from __future__ import annotations

from dataclasses import dataclass

import msgspec

from coda_sglang.engine.scheduler.stories import Story


class Counters(msgspec.Struct):
    decisions: int = 0
    admitted: int = 0
    admitted_overdue: int = 0
    # Admitted while an older request went on waiting.
    admitted_ahead: int = 0
    admitted_beside_chunk: int = 0
    # After a retraction. These count nowhere else.
    readmitted: int = 0
    preempted: int = 0
    # Half-done prefills that went back to the queue for a shorter one.
    set_aside: int = 0
    arrivals: int = 0
    continuations: int = 0
    broken_prefixes: int = 0
    parked_total: int = 0
    parked_aborts: int = 0
    device_tokens: int = 0
    host_tokens: int = 0
    storage_tokens: int = 0
    prefill_tokens: int = 0
    recomputed_tokens: int = 0
    # Requests that have ended, by whether Coda was enabled for most of their wait.
    on_time: int = 0
    late: int = 0
    on_time_while_off: int = 0
    late_while_off: int = 0

    def count_end(self, *, is_on_time: bool, is_enabled: bool) -> None:
        name = ("on_time" if is_on_time else "late") + "_while_off" * (not is_enabled)
        setattr(self, name, getattr(self, name) + 1)

    def count_admission(
        self, story: Story, *, overdue: bool, ahead: bool, beside_chunk: bool
    ) -> None:
        self.admitted += 1
        self.admitted_overdue += overdue
        self.admitted_ahead += ahead
        self.admitted_beside_chunk += beside_chunk
        device, host, storage, prefill = story.kv_tokens or (0, 0, 0, 0)
        self.device_tokens += device
        self.host_tokens += host
        self.storage_tokens += storage
        self.prefill_tokens += prefill
        self.recomputed_tokens += story.recomputed_tokens or 0


@dataclass
class ModeClock:
    """Runs forward while Coda is enabled and backward while it is not.

    Two readings then say under which of the two most of the time between them was spent.
    """

    is_enabled: bool = True
    _switched_ms: float = 0.0
    _reading_ms: float = 0.0

    def read(self, now_ms: float) -> float:
        return self._reading_ms + (now_ms - self._switched_ms) * (1 if self.is_enabled else -1)

    def switch(self, is_enabled: bool, now_ms: float) -> None:
        self._reading_ms = self.read(now_ms)
        self.is_enabled, self._switched_ms = is_enabled, now_ms

    def was_enabled_since(self, reading_ms: float, now_ms: float) -> bool:
        gain_ms = self.read(now_ms) - reading_ms
        return gain_ms > 0 if gain_ms else self.is_enabled
