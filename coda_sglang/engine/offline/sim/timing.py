"""How long the simulated GPU takes over a batch. Coda's own cost estimate never sees this."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from coda_sglang.policy.attention.cohorts import LAUNCH_MS, Plan
from coda_sglang.policy.cost import Curve

# The paper's Figure 5: at the median context ratio, a decode step costs this much more than a
# uniform one. That it grows with the ratio's logarithm, up to the figure's last band, is assumed.
_MEDIAN_RATIO, _MEDIAN_PENALTY, _LARGEST_RATIO = 6.32, 0.2595, 16.0


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Milliseconds for the whole model."""

    # Everything but attention, over the tokens in a batch.
    batch_ms: Curve
    decode_ms_per_request: float = 0.0
    decode_ms_per_context_token: float
    # Per pair of a new token and a token before it.
    prefill_ms_per_token_pair: float
    # For an attention back end that computes cached tokens' queries again, as on the CPU.
    prefill_ms_per_cached_pair: float = 0.0

    def decode_ms(self, contexts: Sequence[int]) -> float:
        return (
            self.batch_ms(len(contexts))
            + len(contexts) * self.decode_ms_per_request
            + sum(contexts) * self.decode_ms_per_context_token
        )

    def prefill_ms(self, new_tokens: Sequence[int], prefixes: Sequence[int]) -> float:
        total = self.batch_ms(sum(new_tokens))
        for new, prefix in zip(new_tokens, prefixes, strict=True):
            computing = new * (prefix + new / 2) * self.prefill_ms_per_token_pair
            # A few tokens on a long prefix are bound by reading it, as a decode step is.
            reading = prefix * self.decode_ms_per_context_token
            total += max(computing, reading) + prefix**2 / 2 * self.prefill_ms_per_cached_pair
        return total


def mix_penalty(contexts: Sequence[int]) -> float:
    """The assumed factor on a decode step whose contexts differ in length."""
    ratio = min(max(contexts) / min(contexts), _LARGEST_RATIO)
    return 1 + _MEDIAN_PENALTY * math.log(ratio) / math.log(_MEDIAN_RATIO)


def decode_step_ms(
    uniform_ms: float, contexts: Sequence[int], plan: Plan, *, penalize_mix: bool
) -> float:
    """Each cohort is assumed to pay the penalty of its own mix, on its share of the KV."""
    cohorts = [[contexts[row] for row in rows] for rows in (plan.short, plan.long) if rows]
    factor = 1.0
    if penalize_mix:
        parts = cohorts or [list(contexts)]
        factor = sum(mix_penalty(part) * sum(part) for part in parts) / sum(contexts)
    return uniform_ms * factor + (LAUNCH_MS if cohorts else 0.0)
