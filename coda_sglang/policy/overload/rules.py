"""What an operator asks of overload control. All of it can change while the worker serves."""

from __future__ import annotations

from typing import NamedTuple

from coda_sglang.policy.overload.target import Target


class Rules(NamedTuple):
    target: Target
    # The longest that a request stays parked. It is infinite if there is no bound.
    bound_ms: float
    # The share of the worker's time that may go to cold requests for which there is no room.
    budget: float
    # A prefill server cannot see the replies, so it counts as busy for this long after a request.
    idle_after_ms: float = 0.0

    @property
    def is_firm(self) -> bool:
        """Whether the bound is kept at any cost."""
        return self.budget >= 1
