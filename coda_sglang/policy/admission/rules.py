"""The operator's settings for overload control. All of them can change while the worker serves."""

from __future__ import annotations

import math
from typing import NamedTuple

# A request becomes due with this share of the bound left, since it must still wait for memory.
_DUE_MARGIN = 0.15


class Target(NamedTuple):
    base_ms: float
    ms_per_prompt_token: float
    # 0 means that there is no latency target.
    token_ms: float

    def allowance_ms(self, prompt_tokens: float, output_tokens: float) -> float:
        if not self.token_ms:
            return math.inf
        return (
            self.base_ms + prompt_tokens * self.ms_per_prompt_token + output_tokens * self.token_ms
        )


class Rules(NamedTuple):
    target: Target
    # The longest that a request stays parked. It is infinite if there is no bound.
    bound_ms: float
    # The share of the time that may go to cold requests for which there is no room.
    budget: float
    # A prefill server cannot see running decodes, so it counts as busy this long after a request.
    idle_after_ms: float = 0.0

    @property
    def due_after_ms(self) -> float:
        return (1 - _DUE_MARGIN) * self.bound_ms

    @property
    def limits_waits(self) -> bool:
        """Whether there is a target or a bound. With neither, only throughput matters."""
        return bool(self.target.token_ms) or self.bound_ms < math.inf
