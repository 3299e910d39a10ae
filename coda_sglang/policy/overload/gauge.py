"""Whether a worker is overloaded, and whether holding requests back would help."""

from __future__ import annotations

import math
from dataclasses import dataclass

from coda_sglang.policy.overload.traffic import Demand, Traffic

# A load of 1 is the most that the worker serves on time. The cap on each reading keeps a short
# burst, however large, from engaging control.
_ENGAGE_LOAD, _RELEASE_LOAD, _LOAD_CAP = 1.9, 1.0, 3.0
# A smaller surplus of requests clears by itself sooner than parking would pay off.
_LEAST_SURPLUS = 5
# One-shot requests have no cache to protect. Once engaged, half of this share is enough.
_LEAST_SESSION_SHARE = 0.5
_AVERAGING_MS = 60_000.0
# The batch is kept within the target only if it then makes this share of a full batch's tokens.
_LEAST_EFFICIENCY = 0.8


@dataclass
class Gauge:
    traffic: Traffic
    target_token_ms: float
    # What the device and the host tier hold, in a hybrid's states and in tokens.
    capacity: Demand
    engaged: bool = False
    average_load: float = 0.0
    # The share of the present requests' KV that they cannot hold.
    lost_share: float = 0.0
    _efficiency: float = 0.0
    _is_overloaded: bool = False
    _everyone = Demand()
    _updated_ms: float | None = None

    @property
    def can_keep_pace(self) -> bool:
        return self._efficiency >= _LEAST_EFFICIENCY

    def update(self, everyone: Demand, now_ms: float) -> None:
        before, self._everyone = self._everyone, everyone
        elapsed_ms = 0.0 if self._updated_ms is None else now_ms - self._updated_ms
        weight, self._updated_ms = -math.expm1(-elapsed_ms / _AVERAGING_MS), now_ms
        self.average_load += (self._load(before) - self.average_load) * weight
        if before.requests:
            context = before.tokens / before.requests
            efficiency = self.traffic.efficiency_at(self.target_token_ms, context)
            self._efficiency += (efficiency - self._efficiency) * (
                weight if self._efficiency else 1
            )
        wanted = everyone.requests, self.traffic.distinct_tokens(everyone)
        kept = (held / max(1.0, asked) for held, asked in zip(self.capacity, wanted, strict=True))
        self.lost_share = 1 - min(1, *kept)
        threshold = _RELEASE_LOAD if self._is_overloaded else _ENGAGE_LOAD
        self._is_overloaded = self.average_load > threshold
        has_sessions = self.traffic.session_share >= _LEAST_SESSION_SHARE / (1 + self.engaged)
        helps = has_sessions and (self.can_keep_pace or self.lost_share > 0)
        self.engaged = self._is_overloaded and helps

    def _load(self, demand: Demand) -> float:
        traffic = self.traffic
        load = max(
            traffic.token_ms(demand) / (self.target_token_ms or math.inf),
            traffic.distinct_tokens(demand) / traffic.device_tokens,
            demand.requests / traffic.request_slots,
        )
        load = min(load, demand.requests, _LOAD_CAP)
        if load > 1 and demand.requests * (1 - 1 / load) < _LEAST_SURPLUS:
            return min(load, (_ENGAGE_LOAD + _RELEASE_LOAD) / 2)
        return load
