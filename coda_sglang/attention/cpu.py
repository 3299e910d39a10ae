"""Attention in plain torch. KV caches are [slots, KV heads, head size]."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

# Requests are padded and batched up to this many tokens, so that their gathered KV stays in the
# processor's cache. A longer request runs alone.
_BLOCK_TOKENS = 2048
# Prefill handles this many queries at a time, which bounds the mask and skips most masked work.
_QUERY_BLOCK = 256


class _Block(NamedTuple):
    rows: slice
    slots: torch.Tensor
    mask: torch.Tensor | None


class CohortDecode:
    """One decode step, planned once for all layers.

    Row `requests[i]` of `slot_table` lists the `lengths[i]` slots of the batch's row i.
    `cohorts` divides the batch's rows; without it they run as one cohort, in their own order.
    """

    def __init__(
        self,
        slot_table: torch.Tensor,
        requests: torch.Tensor,
        lengths: Sequence[int],
        cohorts: Sequence[Sequence[int]] = (),
    ) -> None:
        order = [row for cohort in cohorts for row in cohort]
        if cohorts and sorted(order) != list(range(len(lengths))):
            raise ValueError("the cohorts must hold each row of the batch once")
        self._order = torch.tensor(order) if cohorts else None
        if self._order is not None:
            requests, lengths = requests[self._order], [lengths[row] for row in order]
        self._blocks = []
        start = 0
        for size in [len(cohort) for cohort in cohorts] or [len(lengths)]:
            for rows in _block_rows(lengths, start, start + size):
                self._blocks.append(_block(slot_table, requests[rows], lengths[rows], rows))
            start += size

    def run(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        out: torch.Tensor,
    ) -> None:
        """`query` and `out` are [requests, query heads, head size]."""
        if self._order is not None:
            query = query.index_select(0, self._order)
        # The query heads of a KV head act as its query tokens, so that its KV is read once.
        query = query.unflatten(1, (keys.shape[1], -1))
        parts = [
            scaled_dot_product_attention(
                query[rows],
                _gather(keys, slots, query.dtype),
                _gather(values, slots, query.dtype),
                attn_mask=mask,
                scale=scale,
            )
            for rows, slots, mask in self._blocks
        ]
        result = torch.cat(parts).flatten(1, 2)
        if self._order is None:
            out.copy_(result)
        else:
            out.index_copy_(0, self._order, result)


def prefill(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    out: torch.Tensor,
) -> None:
    """Causal attention for one request, whose last `len(query)` of `slots` are new tokens."""
    new, total = len(query), len(slots)
    query, out = query.transpose(0, 1)[None], out.transpose(0, 1)[None]
    keys, values = (_gather(cache, slots[None], query.dtype) for cache in (keys, values))
    height = min(new, _QUERY_BLOCK)
    # Each block of queries uses the lower right corner of this.
    mask = query.new_full((height, total), -torch.inf).triu_(total - height + 1)
    for start in range(0, new, _QUERY_BLOCK):
        stop = min(start + _QUERY_BLOCK, new)
        seen = total - new + stop
        out[:, :, start:stop] = scaled_dot_product_attention(
            query[:, :, start:stop],
            keys[:, :, :seen],
            values[:, :, :seen],
            attn_mask=mask[start - stop :, -seen:],
            scale=scale,
            enable_gqa=True,
        )


def _block_rows(lengths: Sequence[int], start: int, stop: int) -> Iterator[slice]:
    longest = 0
    for row in range(start, stop):
        longest = max(longest, lengths[row])
        if row > start and (row + 1 - start) * longest > _BLOCK_TOKENS:
            yield slice(start, row)
            start, longest = row, lengths[row]
    if start < stop:
        yield slice(start, stop)


def _block(
    slot_table: torch.Tensor, requests: torch.Tensor, lengths: Sequence[int], rows: slice
) -> _Block:
    slots = slot_table[:, : max(lengths)].index_select(0, requests)
    if min(lengths) == max(lengths):
        return _Block(rows, slots, None)
    live = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    # Padding repeats the request's first slot: any other might hold a NaN, which no mask hides.
    return _Block(rows, slots.where(live, slots[:, :1]), live[:, None, None])


def _gather(cache: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the slots' KV as [requests, KV heads, tokens, head size]."""
    gathered = cache.index_select(0, slots.flatten()).to(dtype)
    return gathered.view(*slots.shape, *cache.shape[1:]).transpose(1, 2)
