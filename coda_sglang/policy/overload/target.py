"""The latency that a request is allowed, and how much of it is left."""

from __future__ import annotations

import math
from typing import NamedTuple

from coda_sglang.policy.admission.candidate import Candidate

# A reply that runs faster than the target makes up for a start that is late by this share of the
# target's base.
_GRACE = 0.4


class Target(NamedTuple):
    base_ms: float
    ms_per_prompt_token: float
    # 0 stands for no target at all.
    token_ms: float

    @property
    def grace_ms(self) -> float:
        return _GRACE * self.base_ms

    def allowance_ms(self, prompt_tokens: int, output_tokens: int) -> float:
        if not self.token_ms:
            return math.inf
        return (
            self.base_ms + prompt_tokens * self.ms_per_prompt_token + output_tokens * self.token_ms
        )

    def slack_ms(self, request: Candidate, now_ms: float) -> float:
        """What it is allowed so far, less its age. It needs no guess at the reply's length."""
        allowed_ms = self.allowance_ms(request.facts.context_tokens, request.progress.output_tokens)
        return allowed_ms - (now_ms - request.facts.ready_ms)

    def is_out_of_reach(self, request: Candidate, now_ms: float) -> bool:
        """Whether a waiting request would be late even if it started now."""
        return self.slack_ms(request, now_ms) - request.price.cost_ms < -self.grace_ms
