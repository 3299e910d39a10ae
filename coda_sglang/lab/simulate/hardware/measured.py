"""Times the simulated GPU's batches with Coda's cost models, such as those of a profile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from coda_sglang.policy.cost import CostModel, DecodeCost
from coda_sglang.profile import Points


@dataclass(frozen=True)
class MeasuredTiming:
    costs: CostModel
    decode: DecodeCost

    def decode_ms(self, contexts: Sequence[int]) -> float:
        return self.decode.step_ms(len(contexts), sum(contexts))

    def prefill_ms(self, new_tokens: Sequence[int], prefixes: Sequence[int]) -> float:
        """Adds each request's attention time to the other layers' time for the whole batch."""
        dense_ms = self.costs.prefill
        return dense_ms(sum(new_tokens)) + sum(
            self.costs.prefill_ms(new, prefix) - dense_ms(new)
            for new, prefix in zip(new_tokens, prefixes, strict=True)
        )


def gb_per_s(transfer: Points, kv_bytes_per_token: float) -> float:
    """Returns the rate of the largest transfer that was measured."""
    return float(f"{transfer.sizes[-1] * kv_bytes_per_token / transfer.ms[-1] / 1e6:.4g}")
