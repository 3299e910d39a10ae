"""Describes the running model and device to the cost estimate."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import broadcast_pyobj

from coda_sglang.policy.cost import CostModel, DecodeCost
from coda_sglang.policy.estimate import (
    ModelShape,
    accelerator_speed,
    cpu_speed,
    estimate_cost_model,
    estimate_decode_cost,
)

_EXPERT_COUNT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts")


def device_name(scheduler: Any) -> str:
    try:
        return str(current_platform.get_device_name(scheduler.tp_worker.model_runner.gpu_id))
    except NotImplementedError:
        return str(scheduler.device)


def estimate_costs(scheduler: Any) -> tuple[CostModel, DecodeCost]:
    """The leader's estimate, on every rank: ranks can differ in device or thread count."""
    parallel = get_parallel()
    if scheduler.device == "cpu":
        speed = cpu_speed(torch.get_num_threads())
    else:
        speed = accelerator_speed(device_name(scheduler))
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    kv_bytes_per_token = pool.mem_usage * 2**30 / scheduler.max_total_num_tokens
    shape = model_shape(scheduler.model_config, kv_bytes_per_token, parallel.tp_size)
    costs = estimate_cost_model(shape, speed), estimate_decode_cost(shape, speed)
    if parallel.tp_size > 1:
        group = parallel.tp_group
        (costs,) = broadcast_pyobj([costs], group.rank, group.cpu_group, src=group.ranks[0])
    return costs


def model_shape(model_config: Any, kv_bytes_per_token: float, tp_size: int) -> ModelShape:
    text = model_config.hf_text_config
    hidden, layers = model_config.hidden_size, model_config.num_hidden_layers
    query_width = model_config.num_attention_heads * model_config.head_dim
    kv_width = model_config.get_total_num_kv_heads() * model_config.head_dim
    dense_width = _largest(text, "intermediate_size") or 4 * hidden
    expert_width = _largest(text, "moe_intermediate_size") or dense_width
    experts_used = _largest(text, "num_experts_per_tok")
    experts = max(_largest(text, field) for field in _EXPERT_COUNT_FIELDS)
    mlp_width = experts_used * expert_width or dense_width
    # Query, key, value and output projections, and a gated MLP's three.
    layer_parameters = hidden * (2 * query_width + 2 * kv_width + 3 * mlp_width)
    return ModelShape(
        active_parameters=layers * layer_parameters / tp_size,
        attention_width=layers * query_width / tp_size,
        kv_bytes_per_token=float(kv_bytes_per_token),
        active_expert_parameters=layers * hidden * 3 * experts_used * expert_width / tp_size,
        expert_share=experts_used / experts if 0 < experts_used <= experts else 1.0,
    )


def _largest(config: Any, field: str) -> int:
    """Some models give a size for each layer."""
    value = getattr(config, field, None) or 0
    return int(max(value) if isinstance(value, list | tuple) else value)
