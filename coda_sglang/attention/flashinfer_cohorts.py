"""Decode attention as two FlashInfer launches, one for each cohort.

The wrappers are FA2 prefill wrappers with one query token a request, which is also what
FlashInfer's tensor-core decode runs. Unlike a decode wrapper they accept rows with no query, and
such a row takes none of the launch's work slots. That lets one CUDA graph serve every cut.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper

from coda_sglang.attention.common import Heads, host_ints

# A decode plan takes some tens of bytes a request. FlashInfer's default is 8 MiB for each
# wrapper, and twice that in pinned memory.
_PLAN_BYTES = 1 << 19


class CohortWrappers:
    """Plan once a step, then run once a layer.

    For a CUDA graph, give its batch size as `rows` and the buffer that will hold each step's
    slots as `indices`. Capture `run` straight away, and call `plan` before each replay.
    """

    def __init__(
        self,
        workspace: torch.Tensor,
        heads: Heads,
        *,
        rows: int | None = None,
        indices: torch.Tensor | None = None,
    ) -> None:
        if (rows is None) != (indices is None):
            raise ValueError("a CUDA graph needs both rows and indices")
        self._heads, self._rows, self._device = heads, rows, workspace.device
        self._wrappers = [self._new_wrapper(workspace, indices) for _ in range(2)]
        # Where each cohort's queries lie among the gathered ones.
        self._spans: list[slice] = []
        # The batch row of each gathered query, then the gathered row of each batch row.
        self._routes = workspace.new_zeros(3 * (rows or 0), dtype=torch.int32)
        if rows is not None and indices is not None:
            # The first plan fixes the graph's launch size, so it must use every row.
            for wrapper in self._wrappers:
                self._plan_cohort(wrapper, range(rows + 1), rows, indices)
            self._spans = [slice(0, rows), slice(rows, 2 * rows)]

    def plan(
        self,
        short: Sequence[int],
        long: Sequence[int],
        lengths: Sequence[int],
        indices: torch.Tensor,
    ) -> None:
        """`short` and `long` divide the rows of `lengths`; `indices` has their slots in that order.

        A graph's further rows are padding. They get a copy of another row's output.
        """
        order = [*short, *long]
        if not (short and long) or sorted(order) != list(range(len(lengths))):
            raise ValueError("two cohorts, neither empty, must hold each row of the batch once")
        rows = self._rows or len(order)
        if len(order) > rows:
            raise ValueError(f"a graph of {rows} rows cannot run {len(order)} requests")
        offsets = [0, *accumulate(lengths[row] for row in order)]
        if offsets[-1] > len(indices):
            raise ValueError(f"the batch has {offsets[-1]} tokens and only {len(indices)} indices")

        cut = len(short)
        second = self._rows or cut
        self._spans = [slice(0, cut), slice(second, second + len(long))]
        sources, places = [0] * (second + (self._rows or len(long))), [0] * rows
        for span, cohort in zip(self._spans, (short, long), strict=True):
            sources[span] = cohort
            for place, row in enumerate(cohort, span.start):
                places[row] = place
        routes = host_ints(sources + places, self._device)
        if self._rows is None:
            self._routes = routes.to(self._device, non_blocking=True)
        else:
            self._routes.copy_(routes, non_blocking=True)
        # Both wrappers read the same index buffer, the second from where the first ends.
        for wrapper, own in zip(self._wrappers, (offsets[: cut + 1], offsets[cut:]), strict=True):
            self._plan_cohort(wrapper, own, self._rows or len(own) - 1, indices)

    def run(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **scales: float | None
    ) -> torch.Tensor:
        """`query` is [requests, query heads, size]; `keys` and `values` [slots, KV heads, size].

        A quantized cache has a `k_scale` and a `v_scale` for each layer.
        """
        if not self._spans:
            raise RuntimeError("plan must come before run")
        gathered = query.index_select(0, self._routes[: -len(query)])
        out = torch.empty_like(gathered)
        for wrapper, span in zip(self._wrappers, self._spans, strict=True):
            wrapper.run(gathered[span], (keys, values), out=out[span], **scales)
        return out.index_select(0, self._routes[-len(query) :])

    def _new_wrapper(
        self, workspace: torch.Tensor, indices: torch.Tensor | None
    ) -> BatchPrefillWithPagedKVCacheWrapper:
        graph = {}
        if self._rows is not None:
            graph = {
                "use_cuda_graph": True,
                "qo_indptr_buf": workspace.new_zeros(self._rows + 1, dtype=torch.int32),
                "paged_kv_indptr_buf": workspace.new_zeros(self._rows + 1, dtype=torch.int32),
                "paged_kv_indices_buf": indices,
                "paged_kv_last_page_len_buf": workspace.new_ones(self._rows, dtype=torch.int32),
            }
        wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2", **graph)
        # The launches run one after the other, so they share scratch memory, but not their plans.
        wrapper.reset_workspace_buffer(
            workspace, workspace.new_empty(_PLAN_BYTES, dtype=torch.uint8)
        )
        return wrapper

    def _plan_cohort(
        self,
        wrapper: BatchPrefillWithPagedKVCacheWrapper,
        offsets: Sequence[int],
        rows: int,
        indices: torch.Tensor,
    ) -> None:
        used = len(offsets) - 1
        unused, heads = rows - used, self._heads
        # Given host tensors, `plan` reads nothing back from the device.
        wrapper.plan(
            host_ints([*range(used + 1), *[used] * unused], self._device),
            host_ints([*offsets, *[offsets[-1]] * unused], self._device),
            indices[: offsets[-1]],
            host_ints([1] * rows, self._device),
            num_qo_heads=heads.query,
            num_kv_heads=heads.kv,
            head_dim_qk=heads.size,
            page_size=1,
            sm_scale=heads.scale,
            q_data_type=heads.dtype,
            kv_data_type=heads.kv_dtype or heads.dtype,
        )
