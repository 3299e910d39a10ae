"""Attention in float64, and paged batches to run it on."""

from itertools import accumulate

import torch


def attend(query, keys, values, slots, scale):
    """For each request's one query [heads, size], over its own `slots`."""
    group = query.shape[1] // keys.shape[1]
    rows = []
    for q, own in zip(query.double(), slots, strict=True):
        k, v = (cache[own].double().repeat_interleave(group, 1) for cache in (keys, values))
        weights = (torch.einsum("hd,thd->ht", q, k) * scale).softmax(-1)
        rows.append(torch.einsum("ht,thd->hd", weights, v))
    return torch.stack(rows)


def assert_close(actual, expected):
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[actual.dtype]
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


class Paged:
    """Shuffled slots. The slots of no request hold NaN."""

    scale = 0.2

    def __init__(self, lengths, heads=4, kv_heads=2, size=64, dtype=torch.float16, capacity=None):
        torch.manual_seed(sum(lengths))
        capacity = capacity or 2 * sum(lengths) + 2
        self.lengths = list(lengths)
        self.indices = (torch.randperm(capacity - 1)[: sum(lengths)] + 1).int()
        self.slots = self.indices.split(self.lengths)
        self.indptr = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        self.query = torch.randn(len(lengths), heads, size).to(dtype)
        self.keys, self.values = torch.full((2, capacity, kv_heads, size), torch.nan, dtype=dtype)
        for cache in (self.keys, self.values):
            cache[self.indices] = torch.randn(sum(lengths), kv_heads, size).to(dtype)

    def expected(self):
        return attend(self.query, self.keys, self.values, self.slots, self.scale)
