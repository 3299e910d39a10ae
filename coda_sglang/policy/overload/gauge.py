"""How loaded a worker is, and whether holding requests back would help."""

from __future__ import annotations

import math
from dataclasses import dataclass

from coda_sglang.policy.overload.traffic import Demand, Traffic

# A load of 1 is the most that the worker serves on time. A queue of up to half a batch more clears
# by itself, sooner than parking would pay off.
_OVERLOAD = 1.5
# The load is averaged over several replies, so that a burst does not count as overload.
_AVERAGING_MS = 60_000.0
# The batch is kept within the target only if it then decodes at this share of a full batch's rate.
# Prefill takes about a third of a busy worker's time at any batch, so that costs a fifth of output.
_LEAST_EFFICIENCY = 0.7


@dataclass
class Gauge:
    traffic: Traffic
    average_load: float = 0.0
    # The running batch's time for a token, averaged over about one reply.
    recent_token_ms: float = 0.0
    _efficiency: float = 0.0
    # The last readings, which count for the time until the next.
    _load: float = 0.0
    _token_ms: float = 0.0

    @property
    def is_overloaded(self) -> bool:
        return self.average_load > _OVERLOAD

    @property
    def can_keep_pace(self) -> bool:
        return self._efficiency >= _LEAST_EFFICIENCY

    def update(
        self, everyone: Demand, batch: Demand, target_token_ms: float, elapsed_ms: float
    ) -> None:
        weight = -math.expm1(-elapsed_ms / _AVERAGING_MS)
        self.average_load += (self._load - self.average_load) * weight
        self._load = self._load_of(everyone, target_token_ms)
        recency = -math.expm1(-elapsed_ms / max(1.0, self.traffic.reply_ms))
        self.recent_token_ms += (self._token_ms - self.recent_token_ms) * recency
        self._token_ms = self.traffic.token_ms(batch) if batch.requests else 0.0
        if everyone.requests:
            context = everyone.tokens / everyone.requests
            efficiency = self.traffic.efficiency_at(target_token_ms, context)
            self._efficiency += (efficiency - self._efficiency) * (
                weight if self._efficiency else 1
            )

    def _load_of(self, demand: Demand, target_token_ms: float) -> float:
        traffic = self.traffic
        load = max(
            traffic.token_ms(demand) / (target_token_ms or math.inf),
            traffic.distinct_tokens(demand) / traffic.device_tokens,
            demand.requests / traffic.request_slots,
        )
        # With the cap, a burst of any size must last for most of a minute before it counts.
        return min(load, demand.requests, 2 * _OVERLOAD)
