"""Tracks the device's batches: when it is free again, and how long a decode step takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from coda_sglang.engine.contract import Batch, Request
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.pacing import StepTimes
from coda_sglang.policy.admission.traffic import Traffic, demand_of

# With overlap scheduling, a prefill's time shows in the step after it.
_SETTLING_STEPS = 2


class Step(NamedTuple):
    """A summary of one batch. The defaults describe an idle step, which delays no reply."""

    advances_replies: bool = True
    # Whether any attention group prefills, since all groups wait for that prefill.
    prefills: bool = False
    is_plain_decode: bool = False
    # The predicted time of this group's own prefill.
    stall_ms: float = 0.0

    @classmethod
    def of(cls, batch: Batch | None, stall_ms: float) -> Step:
        if batch is None:
            return cls()
        decodes = batch.forward_mode.is_decode()
        prefills = batch.forward_mode.is_extend() or batch.is_extend_in_batch
        # Replies also advance in a mixed batch, and in a decode batch that SGLang has turned
        # into a prefill to match another attention group's.
        advances = decodes or bool(batch.decoding_reqs)
        return cls(advances, prefills, decodes and not prefills, stall_ms)


class _Tick(NamedTuple):
    at_ms: float
    # The count of plain decode steps in a row, and the length of each running reply.
    steps: int
    written: dict[Ticket, int]


@dataclass
class StepTimer:
    traffic: Traffic
    locked_tokens: Callable[[], int]
    # A pipeline runs its micro-batches in rotation, so a reply advances once in this many passes.
    passes_per_step: int = 1
    # The last step to be launched.
    last = Step()
    # When the other attention groups' replies need their next step.
    others_due_ms = math.inf
    _ends_ms = _decoded_ms = _prefilled_ms = 0.0
    _was_prefilling = False
    _steps = 0
    _tick = _Tick(0.0, 0, {})

    @property
    def moment(self) -> StepTimes:
        slack_ms = self.others_due_ms - self._ends_ms
        return StepTimes(self._ends_ms, self._decoded_ms, self._prefilled_ms, slack_ms)

    def observe(self, running: Mapping[Ticket, Request], now_ms: float, in_flight: bool) -> None:
        """With `in_flight` (overlap scheduling), the last step has only just started to run."""
        last = self.last
        self._ends_ms = now_ms + last.stall_ms * in_flight
        if last.advances_replies:
            self._decoded_ms = self._ends_ms
        if last.prefills or self._was_prefilling:
            self._prefilled_ms = self._ends_ms
        self._was_prefilling = last.prefills and in_flight
        if last.is_plain_decode:
            self._time_decoding(running, now_ms)
        else:
            self._steps, self._tick = 0, _Tick(now_ms, 0, {})

    def _time_decoding(self, running: Mapping[Ticket, Request], now_ms: float) -> None:
        """The shared clock moves in ticks, so the steps between two ticks are timed together."""
        self._steps, tick = self._steps + 1, self._tick
        if now_ms <= tick.at_ms:
            return
        written = {ticket: len(req.output_ids) for ticket, req in running.items()}
        gains = [written[t] - before for t, before in tick.written.items() if t in written]
        if tick.steps >= _SETTLING_STEPS and gains:
            taken = (self._steps - tick.steps) / self.passes_per_step
            self.traffic.observe_step(
                demand_of(running),
                (now_ms - tick.at_ms) / taken,
                tokens_per_step=sum(gains) / len(gains) / taken,
                locked_tokens=self.locked_tokens(),
            )
        self._tick = _Tick(now_ms, self._steps, written)
