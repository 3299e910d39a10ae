"""SGLang's FlashInfer back end, with cohorts and the balanced kernel for decode."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.attention.flashinfer_backend import FlashInferAttnBackend

from coda_kernels.balanced import balanced_decode
from coda_sglang.attention.cohorts import BALANCED, COHORT, Plan
from coda_sglang.attention.common import host_ints
from coda_sglang.attention.flashinfer_cohorts import CohortWrappers
from coda_sglang.engine.attention.gpu_backend import PathChoice
from coda_sglang.engine.attention.limits import heads_of, is_quantized
from coda_sglang.engine.attention.selector import Selector

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from torch import Tensor


class CodaFlashInferBackend(PathChoice, FlashInferAttnBackend):
    """A step takes only one path, so all three paths share SGLang's index buffers and workspace."""

    def __init__(self, runner: ModelRunner, selector: Selector) -> None:
        super().__init__(
            runner, selector, heads_of(runner), init_new_workspace=runner.init_new_workspace
        )
        # SGLang makes this check for its own class alone.
        if runner.prefill_attention_backend_str == "flashinfer":
            self._check_kv_attention_access("prefill", self.prefill_kv_access)
        self._check_kv_attention_access("decode", self.decode_kv_access)
        self._is_quantized = is_quantized(runner)
        self._eager_cohorts = CohortWrappers(self.workspace_buffer, self._heads)
        self._graph_cohorts: dict[int, CohortWrappers] = {}
        # Computes this step's attention from query, keys and values. None leaves that to SGLang.
        self._attend: Callable[..., Tensor] | None = None

    def init_cuda_graph_state(self, *args: object, **kwargs: object) -> None:
        super().init_cuda_graph_state(*args, **kwargs)
        # A second capture replaces the index buffer that the cohort wrappers hold.
        self._graph_cohorts.clear()

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        plan = self._eager_plan(forward_batch)
        if plan.path not in (COHORT, BALANCED):
            self._attend = None
            super().init_forward_metadata(forward_batch)
            return
        indices = self.kv_indptr[0].new_empty(int(forward_batch.seq_lens_cpu.sum()))
        if plan.path == BALANCED:
            self._prepare_balanced(forward_batch, indices)
        else:
            self._prepare_cohorts(forward_batch, indices, plan, self._eager_cohorts)

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        plan, size = self._graph_plan(forward_batch, in_capture), forward_batch.batch_size
        if plan.path not in (COHORT, BALANCED):
            self._attend = None
            super().init_forward_metadata_out_graph(forward_batch, in_capture)
            return
        (indices,) = self.cuda_graph_kv_indices
        if plan.path == BALANCED:
            self._prepare_balanced(forward_batch, indices)
        elif in_capture:
            if size not in self._graph_cohorts:
                self._graph_cohorts[size] = CohortWrappers(
                    self.workspace_buffer, self._heads, rows=size, indices=indices
                )
            self._attend = self._graph_cohorts[size].run
        else:
            self._prepare_cohorts(forward_batch, indices, plan, self._graph_cohorts[size])

    def forward_decode(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
    ) -> Tensor:
        if self._attend is None:
            return super().forward_decode(q, k, v, layer, forward_batch, save_kv_cache)
        write_scales = self._kv_write_scales(layer)
        kv = self._write_and_read_kv(k, v, layer, forward_batch, save_kv_cache, *write_scales)
        scales = {"k_scale": layer.k_scale_float, "v_scale": layer.v_scale_float}
        out = self._run(self._split_heads(q), *kv, **(scales if self._is_quantized else {}))
        return out.flatten(1)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, query: Tensor, keys: Tensor, values: Tensor, **scales: float | None) -> Tensor:
        assert self._attend is not None
        return self._attend(query, keys, values, **scales)

    def _prepare_balanced(self, batch: ForwardBatch, indices: Tensor) -> None:
        indptr = self.kv_indptr[0][: batch.batch_size + 1]
        torch.cumsum(batch.seq_lens, 0, dtype=indptr.dtype, out=indptr[1:])
        self._pack(batch, batch.req_pool_indices, batch.seq_lens, indptr, indices)
        scale = self._heads.scale
        self._attend = partial(balanced_decode, indptr=indptr, indices=indices, scale=scale)

    def _prepare_cohorts(
        self, batch: ForwardBatch, indices: Tensor, plan: Plan, wrappers: CohortWrappers
    ) -> None:
        order = [*plan.short, *plan.long]
        # A graph's padding rows come last, and are in neither cohort.
        lengths = batch.seq_lens_cpu[: len(order)].tolist()
        offsets = [0, *accumulate(lengths[row] for row in order)]
        sent = host_ints(offsets + order, indices.device).to(indices.device, non_blocking=True)
        indptr, rows = sent.split([len(offsets), len(order)])
        # The tensors have SGLang's dtypes and alignment, so its packing kernel is not recompiled.
        self._pack(batch, batch.req_pool_indices[rows], batch.seq_lens[rows], indptr, indices)
        wrappers.plan(plan.short, plan.long, lengths, indices)
        self._attend = wrappers.run

    def _pack(
        self,
        batch: ForwardBatch,
        requests: Tensor,
        lengths: Tensor,
        indptr: Tensor,
        indices: Tensor,
    ) -> None:
        self.runner_ids.pack_read_stream(
            batch.iteration_ids,
            req_pool_indices=requests,
            seq_lens=lengths,
            indptr=indptr,
            out=indices,
        )
