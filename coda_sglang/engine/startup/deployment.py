"""Describes the running model and device to the cost estimate, and to a profile."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import sglang
import torch
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel
from sglang.srt.utils import broadcast_pyobj

from coda_sglang.attention.cohorts import UNBALANCED_BACKENDS
from coda_sglang.engine import compat
from coda_sglang.engine.contract import Scheduler
from coda_sglang.engine.startup.arguments import config_of, profile_of
from coda_sglang.engine.startup.shape import model_shape
from coda_sglang.policy.cost import CostModel, DecodeCost
from coda_sglang.policy.estimate import (
    accelerator_speed,
    cpu_speed,
    estimate_cost_model,
    estimate_decode_cost,
)
from coda_sglang.profile import Binding, ProfileError, Worker


def device_name(scheduler: Scheduler) -> str:
    try:
        return str(current_platform.get_device_name(scheduler.tp_worker.model_runner.gpu_id))
    except NotImplementedError:
        return str(scheduler.device)


def costs_of(scheduler: Scheduler) -> tuple[CostModel, DecodeCost]:
    """Returns the first rank's costs on every rank, since ranks with different costs would
    decide differently."""
    profile = profile_of(scheduler.server_args)
    if profile is None:
        costs = _estimate_costs(scheduler)
    elif differences := profile.binding.differences(binding_of(scheduler)):
        raise ProfileError(
            str(config_of(scheduler.server_args).profile),
            f"was measured on another configuration: {'; '.join(differences)}",
            scheduler.server_args.model_path,
        )
    else:
        estimate = _estimate_costs(scheduler)[0]
        # A profile times KV transfers only. A recurrent state is taken to move at the same rate.
        measured = replace(profile.cost_model(), state_tokens=estimate.state_tokens)
        if not timed_share(scheduler):
            measured = replace(measured, restore=estimate.restore, load=estimate.load)
        costs = measured, profile.decode_cost()
    if scheduler.tp_worker.model_runner.decode_attention_backend_str in UNBALANCED_BACKENDS:
        graph_sizes = tuple(get_exec().graph.cuda_graph_config.decode.bs or ())
        costs = costs[0], replace(costs[1], unbalanced_graph_sizes=graph_sizes)
    parallel = get_parallel()
    for group in (parallel.tp_group, parallel.pp_group):
        if len(group.ranks) > 1:
            (costs,) = broadcast_pyobj([costs], group.rank, group.cpu_group, src=group.ranks[0])
    return costs


def binding_of(scheduler: Scheduler) -> Binding:
    runner, memory, parallel = scheduler.tp_worker.model_runner, get_memory(), get_parallel()
    backends = runner.prefill_attention_backend_str, runner.decode_attention_backend_str
    device = device_name(scheduler)
    if scheduler.device == "cpu":
        device = f"{_processor_name() or device}, {torch.get_num_threads()} thread(s)"
        # Coda's CPU back end is registered under the name of SGLang's.
        name = getattr(runner.attn_backend, "name_in_profiles", type(runner.attn_backend).__name__)
        backends = name, name
    host_tier = f"{memory.hicache_io_backend}, {memory.hicache_mem_layout}"
    groups = f", attention dp {parallel.attn_dp_size}" if parallel.attn_dp_size > 1 else ""
    return Binding(
        model=_model_name(scheduler.model_config),
        device=device,
        kv_dtype=str(runner.kv_cache_dtype).removeprefix("torch."),
        page_size=scheduler.page_size,
        parallelism=f"tp {parallel.tp_size}, ep {parallel.moe_ep_size}{groups}",
        attention_backend=" and ".join(dict.fromkeys(backends)),
        sglang_version=sglang.__version__,
        host_tier=host_tier if timed_share(scheduler) else None,
        storage_tier=memory.hicache_storage_backend if timed_share(scheduler) else None,
    )


def timed_share(scheduler: Scheduler) -> float:
    """Returns the share of a token's bytes in the main host pool, which calibration times.

    A draft's KV and a sparse model's index have other pools. DeepSeek-V4's main pool is empty.
    """
    if not scheduler.enable_hierarchical_cache:
        return 0.0
    main_pool = scheduler.tree_cache.cache_controller.mem_pool_host
    return min(1.0, float(main_pool.size_per_token) / _cache_bytes(scheduler)[0])


def worker_of(scheduler: Scheduler) -> Worker:
    controller = getattr(scheduler.tree_cache, "cache_controller", None)
    # On the CPU, the thread that computes also copies.
    stages = 1 if scheduler.device == "cpu" else scheduler.model_config.num_hidden_layers
    return Worker(
        model_path=scheduler.server_args.model_path,
        kv_bytes_per_token=round(_rank_bytes(scheduler)[0], 1),
        restore_stages=stages,
        device_tokens=scheduler.max_total_num_tokens,
        host_tokens=controller.mem_pool_host.logical_size if controller else 0,
        chunk_tokens=scheduler.chunked_prefill_size or scheduler.max_prefill_tokens,
        longest_request_tokens=scheduler.max_req_input_len,
        max_running_requests=scheduler.max_running_requests,
    )


def _estimate_costs(scheduler: Scheduler) -> tuple[CostModel, DecodeCost]:
    if scheduler.device == "cpu":
        speed = cpu_speed(torch.get_num_threads())
    else:
        speed = accelerator_speed(device_name(scheduler))
    per_token, per_request = _rank_bytes(scheduler)
    parallel = get_parallel()
    # A dense Qwen3.5's config has the sizes of its family's experts.
    modules = scheduler.tp_worker.model_runner.model.named_modules()
    is_dense = not any("expert" in name for name, _ in modules)
    shape = model_shape(
        scheduler.model_config, per_token, parallel.tp_size, parallel.attn_tp_size, is_dense
    )
    shape = replace(shape, state_bytes=per_request)
    return estimate_cost_model(shape, speed), estimate_decode_cost(shape, speed)


def _rank_bytes(scheduler: Scheduler) -> tuple[float, float]:
    """Under --dcp-size each token's KV is on only one of the ranks."""
    per_token, per_request = _cache_bytes(scheduler)
    return per_token / get_parallel().attn_dcp_size, per_request


def _cache_bytes(scheduler: Scheduler) -> tuple[float, float]:
    per_token, per_request = compat.cache_bytes(scheduler.tp_worker.model_runner)
    # A model with no attention layer has no KV.
    return max(1.0, float(per_token)), float(per_request)


def _model_name(config: Any) -> str:
    shape = model_shape(config, kv_bytes_per_token=1, tp_size=1, attention_ranks=1)
    total = shape.active_parameters + shape.active_expert_parameters * (1 / shape.expert_share - 1)
    weights = config.quantization or str(config.dtype).removeprefix("torch.")
    return (
        f"{config.hf_config.architectures[0]}, {config.num_hidden_layers} layers of "
        f"{total / config.num_hidden_layers:,.0f} parameters, {config.num_attention_heads} heads "
        f"on {config.get_total_num_kv_heads()}, {config.vocab_size:,} words, {weights}"
    )


def _processor_name() -> str | None:
    """SGLang names only the architecture."""
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return None
