"""Times decode steps, from one tick of the shared clock to the next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from coda_sglang.engine.contract import Request, Scheduler
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.overload.traffic import Traffic, demand_of

# With overlap scheduling, a prefill's time shows in the step after it.
_SETTLING_STEPS = 2


class _Tick(NamedTuple):
    at_ms: float
    # The scheduler's count of forward passes, and the length of each running reply.
    steps: int
    written: dict[Ticket, int]


@dataclass
class StepTimer:
    scheduler: Scheduler
    traffic: Traffic
    decoded_ms = prefilled_ms = 0.0
    _decoding_since = 0
    _tick = _Tick(0.0, 0, {})

    def observe(self, running: Mapping[Ticket, Request], now_ms: float) -> None:
        last, steps, tick = self.scheduler.last_batch, self.scheduler.forward_ct, self._tick
        if last is not None and last.forward_mode.is_extend():
            self.prefilled_ms = now_ms
        if last is None or not last.forward_mode.is_extend() or last.forward_mode.is_mixed():
            self.decoded_ms = now_ms
        # An attention group's step lasts as long as any other group's prefill.
        if last is None or not last.forward_mode.is_decode() or last.is_extend_in_batch:
            self._decoding_since, self._tick = steps, _Tick(now_ms, steps, {})
        elif now_ms > tick.at_ms:
            written = {ticket: len(req.output_ids) for ticket, req in running.items()}
            gains = [written[t] - before for t, before in tick.written.items() if t in written]
            if tick.steps - self._decoding_since >= _SETTLING_STEPS and gains:
                taken = steps - tick.steps
                self.traffic.observe_step(
                    demand_of(running),
                    (now_ms - tick.at_ms) / taken,
                    tokens_per_step=sum(gains) / len(gains) / taken,
                )
            self._tick = _Tick(now_ms, steps, written)
