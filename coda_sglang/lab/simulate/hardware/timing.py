"""How long the simulated GPU takes over a batch. Coda's own cost estimate never sees this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from coda_sglang.policy.cost import Curve


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Milliseconds for the whole model."""

    # The time of everything but attention, by the number of tokens in a batch.
    batch_ms: Curve
    decode_ms_per_context_token: float
    # Per pair of a new token and a token before it.
    prefill_ms_per_token_pair: float

    def decode_ms(self, contexts: Sequence[int]) -> float:
        return self.batch_ms(len(contexts)) + sum(contexts) * self.decode_ms_per_context_token

    def prefill_ms(self, new_tokens: Sequence[int], prefixes: Sequence[int]) -> float:
        total = self.batch_ms(sum(new_tokens))
        for new, prefix in zip(new_tokens, prefixes, strict=True):
            computing = new * (prefix + new / 2) * self.prefill_ms_per_token_pair
            # A short prefill on a long prefix is bound by reading that KV, as a decode step is.
            reading = prefix * self.decode_ms_per_context_token
            total += max(computing, reading)
        return total
