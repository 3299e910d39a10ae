"""What an operator asks of overload control. All of it can change while the worker serves."""

from __future__ import annotations

import math
from typing import NamedTuple

# A request falls due with this share of the bound left, since it then still waits for room.
_LEAD = 0.15


class Target(NamedTuple):
    base_ms: float
    ms_per_prompt_token: float
    # 0 stands for no target at all.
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
    # A prefill server cannot see the replies, so it counts as busy for this long after a request.
    idle_after_ms: float = 0.0

    @property
    def due_after_ms(self) -> float:
        return (1 - _LEAD) * self.bound_ms

    @property
    def minds_waits(self) -> bool:
        """With no target and no bound, only the output counts."""
        return bool(self.target.token_ms) or self.bound_ms < math.inf
