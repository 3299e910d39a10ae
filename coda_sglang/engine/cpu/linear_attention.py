"""Qwen3.5's linear-attention layers, on Transformers' delta rule. SGLang's kernels need a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm
from sglang.srt.layers.attention import hybrid_linear_attn_backend
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.models import qwen3_5
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as reference

if TYPE_CHECKING:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from torch import Tensor


def stand_in() -> None:
    GDNAttnBackend.forward_extend = GDNAttnBackend.forward_decode = _forward
    hybrid_linear_attn_backend.scatter_mamba_states_after_mtp_verify = _keep_accepted_states
    # These two operations have PyTorch versions, which SGLang does not pick on an unknown platform.
    RMSNorm.forward = RMSNorm.forward_native
    qwen3_5._GDN_FUSED_QKVZBA_RATIOS = ()
    # In Triton's interpreter, this kernel alone takes four fifths of a step.
    qwen3_5.fused_sigmoid_mul = lambda x, gate, **_: x * gate.reshape(x.shape).sigmoid()


class _State(NamedTuple):
    # The last inputs of the convolution, and the delta rule's matrix for each head.
    window: Tensor
    memory: Tensor


def _forward(
    backend: AttentionBackend,
    layer: RadixLinearAttention,
    forward_batch: ForwardBatch,
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    **_: object,
) -> Tensor:
    cache, mode = backend.state_layer_cache(layer.layer_id), forward_batch.forward_mode
    slots = backend.forward_metadata.mamba_cache_indices.tolist()
    if mode.is_decode() or mode.is_target_verify():
        counts = [len(mixed_qkv) // len(slots)] * len(slots)
    else:
        counts = forward_batch.extend_seq_lens.tolist()
        for slot, cached in zip(slots, forward_batch.extend_prefix_lens.tolist(), strict=True):
            if not cached:
                cache.conv[0][slot] = cache.temporal[slot] = 0
    output = mixed_qkv.new_zeros(len(mixed_qkv), layer.num_v_heads, layer.head_v_dim)
    first = 0
    for row, (slot, count) in enumerate(zip(slots, counts, strict=True)):
        state, done = _State(cache.conv[0][slot], cache.temporal[slot]), first
        for after, destination in _saves(forward_batch, cache, row, slot, count):
            if part := range(done, first + after):
                output[part], state = _advance(layer, state, mixed_qkv[part], a[part], b[part])
            destination.window.copy_(state.window)
            destination.memory.copy_(state.memory)
            done = first + after
        first += count
    return output[None]


def _saves(
    batch: ForwardBatch, cache: Any, row: int, slot: int, count: int
) -> Iterator[tuple[int, _State]]:
    """Yields each point at which to save a request's state: a token count, and the destination."""
    if batch.forward_mode.is_target_verify():
        windows, memories = cache.intermediate_conv_window[0][row], cache.intermediate_ssm[row]
        yield from ((n + 1, _State(windows[n], memories[n])) for n in range(count))
        return
    if batch.mamba_track_mask is not None and batch.mamba_track_mask[row]:
        after = count if batch.forward_mode.is_decode() else batch.mamba_track_aligned_lens()[row]
        checkpoint = int(batch.mamba_track_indices[row])
        yield int(after), _State(cache.conv[0][checkpoint], cache.temporal[checkpoint])
    yield count, _State(cache.conv[0][slot], cache.temporal[slot])


def _advance(
    layer: RadixLinearAttention, state: _State, inputs: Tensor, a: Tensor, b: Tensor
) -> tuple[Tensor, _State]:
    count, heads = len(inputs), layer.num_v_heads
    signal = torch.cat([state.window.to(inputs.dtype), inputs.T], dim=1)
    kernel = layer.conv_weights.view(len(signal), 1, -1)
    mixed = functional.silu(functional.conv1d(signal, kernel, groups=len(signal))).T
    query, key, value = mixed.split([layer.q_dim, layer.k_dim, layer.v_dim], dim=1)
    query, key = (
        part.reshape(1, count, layer.num_k_heads, -1).repeat_interleave(
            heads // layer.num_k_heads, dim=2
        )
        for part in (query, key)
    )
    is_step = count == 1
    rule = (
        reference.torch_recurrent_gated_delta_rule
        if is_step
        else reference.torch_chunk_gated_delta_rule
    )
    output, memory = rule(
        query,
        key,
        value.reshape(1, count, heads, -1),
        g=(-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias))[None],
        beta=b.sigmoid()[None],
        # SGLang keeps the matrix transposed.
        initial_state=state.memory.mT[None].clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output[0], _State(signal[:, count:], memory[0].mT)


def _keep_accepted_states(
    cache: Any,
    slots: Tensor,
    steps: Tensor,
    checkpoints: Tensor,
    checkpoint_steps: Tensor,
    *_: object,
    **__: object,
) -> None:
    """Copies the state after each request's last accepted token. A negative step means none."""
    for places, after in ((slots, steps), (checkpoints, checkpoint_steps)):
        if places is not None:
            (rows,) = (after >= 0).nonzero(as_tuple=True)
            cache.temporal[:, places[rows]] = cache.intermediate_ssm[:, rows, after[rows]]
            cache.conv[0][:, places[rows]] = cache.intermediate_conv_window[0][:, rows, after[rows]]
