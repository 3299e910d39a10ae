"""What it costs, in milliseconds, to make a request's KV state ready on the device."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Curve:
    """Service time over size, linear between points (Appendix A)."""

    tokens: tuple[float, ...]
    ms: tuple[float, ...]
    # The slope of the segment that ends at each point, and then the slope past the last point.
    _slopes: tuple[float, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if len(self.tokens) < 2 or len(self.tokens) != len(self.ms):
            raise ValueError("a curve needs a time for each of at least two sizes")
        if any(a >= b for a, b in pairwise(self.tokens)):
            raise ValueError("a curve's sizes must increase")
        if not all(map(math.isfinite, self.ms)) or any(a > b for a, b in pairwise((0, *self.ms))):
            raise ValueError("a curve's times must be finite, not negative, and never decrease")
        points = pairwise(zip(self.tokens, self.ms, strict=True))
        slopes = [(y1 - y0) / (x1 - x0) for (x0, y0), (x1, y1) in points]
        # A flat last segment is measurement noise; it must not make more work free.
        beyond = next(filter(None, reversed(slopes)), 0.0)
        object.__setattr__(self, "_slopes", (0.0, *slopes, beyond))

    @classmethod
    def linear(cls, fixed_ms: float, ms_per_token: float) -> Curve:
        return cls((0, 1), (fixed_ms, fixed_ms + ms_per_token))

    def __call__(self, tokens: float) -> float:
        if tokens <= 0:
            return 0.0
        segment = bisect_left(self.tokens, tokens)
        start = segment - 1 if segment else 0
        return self.ms[start] + (tokens - self.tokens[start]) * self._slopes[segment]


class Residency(NamedTuple):
    """A request's tokens by where their KV is. The four tiers add up to its length."""

    device: int = 0
    host: int = 0
    storage: int = 0
    uncached: int = 0
    # The part of `storage` that has not reached host memory yet.
    storage_outstanding: int = 0
    # A hybrid model's saved state can be in host memory while the KV under it is on the device.
    has_host_state: bool = False

    @property
    def cached(self) -> int:
        return self.device + self.host


def padded_size(graph_sizes: Sequence[int], requests: float) -> float:
    """Returns the smallest CUDA graph size that holds the batch, or the batch size if none does."""
    graph = bisect_left(graph_sizes, requests)
    return graph_sizes[graph] if requests and graph < len(graph_sizes) else requests


@dataclass(frozen=True, slots=True)
class DecodeCost:
    """A decode step reads the weights that its batch uses, and every request's KV."""

    fixed_ms: float
    ms_per_context_token: float
    # For a mixture of experts: the time to read all experts, and the share that one token uses.
    all_experts_ms: float = 0.0
    expert_share: float = 1.0
    # From a profile: the step time without reading the KV, by batch size.
    by_requests: Curve | None = None
    # Reading a recurrent state or a sliding window, whose size does not grow with the context.
    ms_per_request: float = 0.0
    # Given only for a back end that does not balance mixed lengths. There every row of the CUDA
    # graph, padding included, takes as long as the longest context.
    unbalanced_graph_sizes: tuple[int, ...] | None = None

    def step_ms(self, requests: float, context_tokens: float, longest_tokens: float = 0) -> float:
        if self.unbalanced_graph_sizes is not None:
            rows = padded_size(self.unbalanced_graph_sizes, requests)
            context_tokens = max(context_tokens, rows * longest_tokens)
        experts_used = 1 - math.pow(1 - self.expert_share, requests)
        kv_ms = context_tokens * self.ms_per_context_token + requests * self.ms_per_request
        measured_ms = self.by_requests(requests) if self.by_requests else 0.0
        return self.fixed_ms + self.all_experts_ms * experts_used + kv_ms + measured_ms


@dataclass(frozen=True, slots=True)
class CostModel:
    restore: Curve
    load: Curve
    prefill: Curve
    # Attention, per pair of a new token and a token before it.
    ms_per_token_pair: float
    # Reading the prefix's KV, which is most of the cost of a few tokens on a long one.
    ms_per_prefix_token: float = 0.0
    # A request's recurrent state or sliding window has the bytes of this many tokens' KV.
    state_tokens: float = 0.0

    def prefill_ms(self, new_tokens: int, prefix_tokens: int) -> float:
        pairs = new_tokens * (prefix_tokens + new_tokens / 2)
        reading_ms = prefix_tokens * self.ms_per_prefix_token if new_tokens else 0.0
        return self.prefill(new_tokens) + pairs * self.ms_per_token_pair + reading_ms

    def batch_ms(self, new_tokens: Sequence[int], prefix_tokens: Sequence[int]) -> float:
        """Returns the prefill time of a batch, whose prompts share all work except attention."""
        apart_ms = sum(map(self.prefill_ms, new_tokens, prefix_tokens))
        return apart_ms - sum(map(self.prefill, new_tokens)) + self.prefill(sum(new_tokens))

    def state_ms(self, residency: Residency, queued_restore_ms: float = 0.0) -> float:
        """Equation 1. Storage hits pass through host memory, so they are restored too."""
        device, host, storage, uncached, storage_outstanding, has_host_state = residency
        total = self.prefill_ms(uncached, device + host + storage)
        if host or storage or has_host_state:
            total += queued_restore_ms + self.restore(host + storage + self.state_tokens)
            total += self.load(storage_outstanding)
        return total
