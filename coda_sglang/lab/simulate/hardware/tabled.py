"""Times the simulated GPU's batches by interpolating in a grid of step times."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from coda_sglang.policy.cost import CostModel, Curve, DecodeCost


@dataclass(frozen=True)
class Surface:
    """Time by batch size and context length: a curve for each context, interpolated linearly."""

    contexts: tuple[int, ...]
    curves: tuple[Curve, ...]

    def __call__(self, size: float, context: float) -> float:
        upper = min(max(1, bisect_left(self.contexts, context)), len(self.contexts) - 1)
        low, high = self.contexts[upper - 1 : upper + 1]
        below, above = (curve(size) for curve in self.curves[upper - 1 : upper + 1])
        return below + (above - below) * (context - low) / (high - low)


@dataclass(frozen=True)
class TabledTiming:
    # A decode step's time by its number of requests, and one request's prefill by new tokens.
    decode: Surface
    prefill: Surface

    def decode_ms(self, contexts: Sequence[int]) -> float:
        return self.decode(len(contexts), sum(contexts) / len(contexts))

    def prefill_ms(self, new_tokens: Sequence[int], prefixes: Sequence[int]) -> float:
        """Adds each request's attention to its prefix to the time of the batch with no prefixes."""
        return self.prefill(sum(new_tokens), 0) + sum(
            self.prefill(new, prefix) - self.prefill(new, 0)
            for new, prefix in zip(new_tokens, prefixes, strict=True)
        )

    def as_calibrated(
        self, estimate: CostModel, chunk: int, weight: int
    ) -> tuple[CostModel, DecodeCost]:
        """Fits Coda's cost models at a long context. Transfer costs are kept from `estimate`."""
        context, requests = self.decode.contexts[len(self.decode.contexts) // 2], 8
        pair_ms = (self.prefill(chunk, context) - self.prefill(chunk, 0)) / chunk / context
        token_ms = (self.decode(requests, context) - self.decode(requests, 0)) / requests / context
        prefill = Curve((0, chunk / weight), (self.prefill(1, 0), self.prefill(chunk, 0)))
        return (
            replace(estimate, prefill=prefill, ms_per_token_pair=pair_ms * weight**2),
            DecodeCost(0.0, token_ms * weight, by_requests=self.decode.curves[0]),
        )
