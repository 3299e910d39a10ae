"""SGLang's Triton back end, with the balanced kernel for decode."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

from coda_kernels.balanced import balanced_decode
from coda_sglang.attention.cohorts import BALANCED, SINGLE
from coda_sglang.engine.attention.gpu_backend import PathChoice
from coda_sglang.engine.attention.limits import heads_of
from coda_sglang.engine.attention.selector import Selector

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from torch import Tensor


_balanced_decode = torch.compiler.disable(balanced_decode)


class CodaTritonBackend(PathChoice, TritonAttnBackend):
    """The stock metadata already holds the packed slots that the kernel reads."""

    def __init__(self, runner: ModelRunner, selector: Selector) -> None:
        super().__init__(runner, selector, heads_of(runner))
        self._path = SINGLE

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        self._path = self._eager_plan(forward_batch).path
        super().init_forward_metadata(forward_batch)

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        self._path = self._graph_plan(forward_batch, in_capture).path
        super().init_forward_metadata_out_graph(forward_batch, in_capture)

    def forward_decode(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        **options: object,
    ) -> Tensor:
        # Options such as attention sinks change the result, and only SGLang's kernel has them.
        if self._path != BALANCED or any(option is not None for option in options.values()):
            return super().forward_decode(q, k, v, layer, forward_batch, save_kv_cache, **options)
        kv = self._write_and_read_kv(k, v, layer, forward_batch, save_kv_cache)
        query, metadata = self._split_heads(q), self.forward_metadata
        indptr = metadata.kv_indptr[: len(query) + 1]
        return _balanced_decode(query, *kv, indptr, metadata.kv_indices, layer.scaling).flatten(1)
