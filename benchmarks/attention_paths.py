"""A synthetic attention layer, and the paths that gpu_attention.py runs on it.

Each path is built ready for capture, and then has `plan(slots)` once a step and `run()`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch

from coda_kernels.balanced import Tuning, balanced_decode
from coda_sglang.attention.cohorts import COHORT, Planner
from coda_sglang.attention.common import Heads

PAGE_TOKENS = 16
Slots = Sequence[torch.Tensor]


class Layer:
    def __init__(self, heads: Heads, tokens: int, device: torch.device) -> None:
        self.heads, self.pages = heads, tokens // PAGE_TOKENS + 1
        shape = (2, self.pages * PAGE_TOKENS, heads.kv, heads.size)
        self.keys, self.values = torch.randn(shape, dtype=heads.dtype, device=device)
        self.workspace = torch.empty(128 << 20, dtype=torch.uint8, device=device)

    def new_query(self, rows: int) -> torch.Tensor:
        # Large enough that a few tokens dominate even a long context, so that losing one shows.
        return self.keys.new_empty(rows, self.heads.query, self.heads.size).normal_(std=3)

    def new_indices(self) -> torch.Tensor:
        return self.keys.new_zeros(len(self.keys), dtype=torch.int32)

    def shuffled_slots(self, lengths: list[int]) -> Slots:
        starts = torch.randperm(self.pages, device=self.keys.device) * PAGE_TOKENS
        slots = starts[:, None] + torch.arange(PAGE_TOKENS, device=starts.device)
        return slots.flatten()[: sum(lengths)].int().split(lengths)

    def reference(self, query: torch.Tensor, slots: Slots) -> torch.Tensor:
        rows = []
        for q, own in zip(query.double().unflatten(1, (self.heads.kv, -1)), slots, strict=True):
            scores = torch.einsum("hgd,thd->hgt", q, self.keys[own].double()) * self.heads.scale
            rows.append(torch.einsum("hgt,thd->hgd", scores.softmax(-1), self.values[own].double()))
        return torch.stack(rows).flatten(1, 2)


def offsets_of(slots: Slots) -> torch.Tensor:
    return torch.tensor([0, *accumulate(map(len, slots))], dtype=torch.int32)


class Balanced:
    def __init__(
        self, layer: Layer, query: torch.Tensor, *, graph: bool, tuning: Tuning | None = None
    ) -> None:
        self.layer, self.query, self.tuning = layer, query, tuning or Tuning()
        self.indices = layer.new_indices()
        self.indptr = self.indices.new_zeros(len(query) + 1)

    def plan(self, slots: Slots) -> None:
        self.indices[: sum(map(len, slots))] = torch.cat(slots)
        self.indptr.copy_(offsets_of(slots))

    def run(self) -> torch.Tensor:
        layer = self.layer
        tensors = self.query, layer.keys, layer.values, self.indptr, self.indices
        return balanced_decode(*tensors, layer.heads.scale, tuning=self.tuning)


class OneWrapper:
    """FlashInfer's decode wrapper, set up as SGLang does for these heads."""

    def __init__(self, layer: Layer, query: torch.Tensor, *, graph: bool) -> None:
        from flashinfer import BatchDecodeWithPagedKVCacheWrapper

        self.layer, self.query = layer, query
        indices = layer.new_indices()
        buffers = {
            "use_cuda_graph": True,
            "paged_kv_indptr_buffer": indices.new_zeros(len(query) + 1),
            "paged_kv_indices_buffer": indices,
            "paged_kv_last_page_len_buffer": indices.new_ones(len(query)),
        }
        self.wrapper = BatchDecodeWithPagedKVCacheWrapper(
            layer.workspace, use_tensor_cores=True, backend="fa2", **(buffers if graph else {})
        )
        self.plan(layer.shuffled_slots([1] * len(query)))

    def plan(self, slots: Slots) -> None:
        heads, last_pages = self.layer.heads, torch.ones(len(slots), dtype=torch.int32)
        self.wrapper.plan(
            *(
                offsets_of(slots),
                torch.cat(slots),
                last_pages,
                heads.query,
                heads.kv,
                heads.size,
                1,
            ),
            q_data_type=heads.dtype,
            sm_scale=heads.scale,
        )

    def run(self) -> torch.Tensor:
        return self.wrapper.run(self.query, (self.layer.keys, self.layer.values))


class Cohorts:
    """The cut is that of `--coda-attention cohort`. A batch that it would not split is halved."""

    def __init__(self, layer: Layer, query: torch.Tensor, *, graph: bool) -> None:
        from coda_sglang.attention.flashinfer_cohorts import CohortWrappers

        self.layer, self.query, self.indices = layer, query, layer.new_indices()
        buffers = {"rows": len(query), "indices": self.indices} if graph else {}
        self.wrappers = CohortWrappers(layer.workspace, layer.heads, **buffers)

    def plan(self, slots: Slots) -> None:
        lengths, rows = [len(own) for own in slots], range(len(slots))
        path, short, long, _ = Planner(COHORT).plan(lengths)
        if path != COHORT:
            short, long = rows[::2], rows[1::2]
        self.indices[: sum(lengths)] = torch.cat([slots[row] for row in (*short, *long)])
        self.wrappers.plan(short, long, lengths, self.indices)

    def run(self) -> torch.Tensor:
        return self.wrappers.run(self.query, self.layer.keys, self.layer.values)
