"""Decode batches for the attention benchmarks."""

from __future__ import annotations

import math
import random
from statistics import NormalDist, fmean, pstdev

# Of context lengths in a decode batch, as the paper measured them.
PAPER_VARIATION = 0.58


def paper_mix(requests: int, mean: int) -> list[int]:
    """Log-normal quantiles, shuffled, with the paper's coefficient of variation."""
    quantiles = [NormalDist().inv_cdf((i + 0.5) / requests) for i in range(requests)]
    low, high = 0.0, 3.0
    for _ in range(30):
        sigma = (low + high) / 2
        shape = [math.exp(sigma * quantile) for quantile in quantiles]
        low, high = (
            (sigma, high) if pstdev(shape) < PAPER_VARIATION * fmean(shape) else (low, sigma)
        )
    lengths = [round(mean * value / fmean(shape)) for value in shape]
    return random.Random(0).sample(lengths, requests)
