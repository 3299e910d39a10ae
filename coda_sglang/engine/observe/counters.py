"""What one worker's admission has decided since start-up."""

from __future__ import annotations

from dataclasses import dataclass

import msgspec

from coda_sglang.engine.observe.losses import Lost
from coda_sglang.engine.observe.request_log import RequestLog
from coda_sglang.policy.sessions.rewrites import COMPACTED, END, Rewrite
from coda_sglang.policy.sessions.session import Task


class Counters(msgspec.Struct):
    decisions: int = 0
    admitted: int = 0
    admitted_overdue: int = 0
    # Admitted while an older request went on waiting.
    admitted_ahead: int = 0
    admitted_beside_chunk: int = 0
    # Admissions after a retraction, which the other counters leave out.
    readmitted: int = 0
    preempted: int = 0
    # Chunked prefills that were requeued so that a cheaper prefill could run first.
    set_aside: int = 0
    arrivals: int = 0
    continuations: int = 0
    broken_prefixes: int = 0
    parked_total: int = 0
    parked_aborts: int = 0
    refused: dict[str, int] = msgspec.field(
        default_factory=lambda: {"queue_full": 0, "expected_wait": 0}
    )
    device_tokens: int = 0
    host_tokens: int = 0
    storage_tokens: int = 0
    prefill_tokens: int = 0
    recomputed_tokens: int = 0
    lost_tokens: dict[str, int] = msgspec.field(default_factory=Lost()._asdict)
    # For each kind of rewrite: the requests, their lost tokens, and the last rewrite's position.
    rewrites: dict[str, dict[str, int]] = {}
    # Requests that have ended, by whether Coda was enabled for most of their wait.
    on_time: int = 0
    late: int = 0
    on_time_while_off: int = 0
    late_while_off: int = 0
    # Tasks that are known to have ended.
    tasks_on_time: int = 0
    tasks_late: int = 0

    def count_arrival(self, is_continuation: bool, rewrite: Rewrite | None) -> None:
        self.arrivals += 1
        self.continuations += is_continuation
        self.broken_prefixes += rewrite is not None and rewrite.kind not in (END, COMPACTED)

    def count_end(self, *, is_on_time: bool, is_enabled: bool) -> None:
        name = ("on_time" if is_on_time else "late") + "_while_off" * (not is_enabled)
        setattr(self, name, getattr(self, name) + 1)

    def count_task(self, task: Task) -> None:
        if task.allowed_ms and not task.is_counted:
            task.is_counted = True
            self.tasks_on_time += task.taken_ms <= task.allowed_ms
            self.tasks_late += task.taken_ms > task.allowed_ms

    def count_admission(
        self, log: RequestLog, *, overdue: bool, ahead: bool, beside_chunk: bool
    ) -> None:
        self.admitted += 1
        self.admitted_overdue += overdue
        self.admitted_ahead += ahead
        self.admitted_beside_chunk += beside_chunk
        device, host, storage, prefill = log.kv_tokens or (0, 0, 0, 0)
        self.device_tokens += device
        self.host_tokens += host
        self.storage_tokens += storage
        self.prefill_tokens += prefill
        lost = log.lost or Lost()
        self.recomputed_tokens += sum(lost)
        for cause, tokens in lost._asdict().items():
            self.lost_tokens[cause] += tokens
        if log.rewrite and lost.rewritten:
            so_far = self.rewrites.get(log.rewrite.kind, {"turns": 0, "tokens": 0})
            self.rewrites[log.rewrite.kind] = {
                "turns": so_far["turns"] + 1,
                "tokens": so_far["tokens"] + lost.rewritten,
                "at_token": log.rewrite.at_token,
                "of_tokens": device + host + storage + prefill,
            }


@dataclass
class ModeClock:
    """Runs forward while Coda is enabled and backward while it is not.

    The difference of two readings shows whether Coda was enabled for most of the time between them.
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
