"""Speculative decoding with one chain of drafts. SGLang's `torch_native` does not support it."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
from sglang.kernels.ops.speculative import spec_tree

from coda_sglang.engine import patches
from coda_sglang.engine.attention.cpu_backend import StockLoops

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.speculative.draft_utils import DraftBackendFactory
    from torch import Tensor


_COMPILED = "sgl_kernel.speculative"


def stand_in() -> None:
    # `reconstruct_tree` imports a compiled kernel that it then does not call.
    sys.modules[_COMPILED] = SimpleNamespace(reconstruct_indices_from_tree_mask=None)  # type: ignore[assignment]
    from sglang.kernels.ops.speculative import reconstruct_tree

    del sys.modules[_COMPILED]
    # Only on XPU does SGLang build and verify drafts in Triton, which can run in its interpreter.
    spec_tree._is_xpu = reconstruct_tree._is_xpu = True
    patches.install({patches.DRAFT_EXTEND: _for_extend, patches.DRAFT_STEPS: _for_steps})


class ChainBackend(StockLoops):
    """Each draft step attends to `ahead` extra tokens: the drafts so far, its own included."""

    prefill_attention_backend_str = decode_attention_backend_str = "torch_native"

    def __init__(self, runner: ModelRunner, ahead: int = 0) -> None:
        super().__init__(runner)
        self._ahead = ahead

    def update_verify_buffers_to_fill_after_draft(self, *_: object, **__: object) -> None:
        """A chain needs no mask."""

    def _run_sdpa_forward_decode(self, *args: Tensor, **options: object) -> Tensor:
        lengths = args[6] + self._ahead
        return super()._run_sdpa_forward_decode(*args[:6], lengths, *args[7:], **options)

    def _run_sdpa_forward_extend(self, *args: Tensor, **options: object) -> Tensor:
        query, (lengths, _, new) = args[0], args[6:9]
        if self._is_verifying:
            # Verifying a chain is the same computation as prefilling it.
            new = torch.full_like(lengths, len(query) // len(lengths))
            lengths = lengths + new
        # A request that only pads the batch has a length of 1, whatever its drafts.
        lengths = lengths.maximum(new)
        return super()._run_sdpa_forward_extend(
            *args[:6], lengths, lengths - new, new, *args[9:], **options
        )

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        *args: object,
        **options: object,
    ) -> Tensor:
        self._is_verifying = forward_batch.forward_mode.is_target_verify()
        return super().forward_extend(q, k, v, layer, forward_batch, *args, **options)


def _for_extend(factory: DraftBackendFactory) -> ChainBackend:
    return ChainBackend(factory.draft_model_runner)


def _for_steps(factory: DraftBackendFactory) -> ChainBackend | None:
    runner, steps = factory.draft_model_runner, factory.speculative_num_steps
    if steps <= 1:
        return None
    backend = ChainBackend(runner)
    backend.attn_backends = [ChainBackend(runner, ahead) for ahead in range(1, steps)]
    return backend
