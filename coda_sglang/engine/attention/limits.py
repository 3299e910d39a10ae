"""The models and server modes whose attention stays SGLang's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_parallel

from coda_sglang.attention.common import Heads

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2


def limitation(runner: ModelRunner) -> str | None:
    """Returns the reason, if any, why none of Coda's back ends can serve this model."""
    layers, pool = attention_layers(runner), runner.token_to_kv_pool
    # A linear hybrid's other layers have back ends of their own.
    pool = pool.full_kv_pool if type(pool) is HybridLinearKVPool else pool
    return _first(
        {
            "MLA": runner.use_mla_backend,
            "speculative decoding": not runner.spec_algorithm.is_none(),
            "deterministic inference": get_exec().deterministic.enable_deterministic_inference,
            "a model whose attention layers they cannot inspect": not layers,
            "sliding-window attention": runner.sliding_window_size is not None
            or runner.attention_chunk_size is not None
            or any((layer.sliding_window_size or -1) > -1 for layer in layers),
            "attention that is not causal": any(
                layer.is_cross_attention or layer.attn_type != AttentionType.DECODER
                for layer in layers
            ),
            "two-batch overlap": get_exec().overlap.enable_two_batch_overlap,
            f"the KV pool {type(pool).__name__}": type(pool) is not MHATokenToKVPool,
            "a KV layout other than NHD": getattr(pool, "kv_cache_layout", "nhd") != "nhd",
        }
    )


def gpu_limitation(runner: ModelRunner) -> str | None:
    """Returns any further reason against the GPU paths, which use one plan for all layers."""
    layers, parallel = attention_layers(runner), get_parallel()
    return _first(
        {
            "a KV cache quantized other than to FP8": runner.kv_cache_dtype
            not in (runner.dtype, *_FP8),
            # The groups would replay different CUDA graphs, and SGLang's all-reduce needs one.
            "attention data parallelism": parallel.attn_dp_size > 1,
            "context parallelism": parallel.attn_dcp_size > 1 or parallel.attn_cp_size > 1,
            "unified memory": runner.runner_ids.is_translating,
            "capped or rescaled attention logits": any(
                layer.logit_cap or layer.xai_temperature_len > 0 for layer in layers
            ),
            "layers whose heads differ": len({_heads(layer, runner) for layer in layers}) != 1
            or any(
                layer.v_head_dim != layer.head_dim or layer.out_dtype not in (None, runner.dtype)
                for layer in layers
            ),
        }
    )


def is_quantized(runner: ModelRunner) -> bool:
    scales = ({layer.k_scale_float, layer.v_scale_float} for layer in attention_layers(runner))
    return runner.kv_cache_dtype != runner.dtype or any(each - {None, 1.0} for each in scales)


def heads_of(runner: ModelRunner) -> Heads:
    return _heads(attention_layers(runner)[0], runner)


def _heads(layer: RadixAttention, runner: ModelRunner) -> Heads:
    counts = layer.tp_q_head_num, layer.tp_k_head_num, layer.head_dim
    return Heads(*counts, runner.dtype, layer.scaling, runner.kv_cache_dtype)


def attention_layers(runner: ModelRunner) -> list[RadixAttention]:
    return [module for module in runner.model.modules() if isinstance(module, RadixAttention)]


def _first(features: dict[str, object]) -> str | None:
    found = (name for name, is_present in features.items() if is_present)
    return next((f"Coda's attention paths do not support {name}" for name in found), None)
