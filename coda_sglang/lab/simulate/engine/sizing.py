"""Computes how SGLang would divide a GPU's memory, on a machine that may have no GPU.

SGLang's own code resolves the flags and sizes the pools, given the GPU's generation, its memory and
the size of the weights. This changes SGLang's globals, so it must run in a separate process.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.arg_groups import memory_hook
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.model_executor.model_runner_components.layer_setup import resolve_layer_indices
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import (
    SpecAuxHiddenStateConfig,
)
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_model, get_parallel, get_schedule, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from coda_sglang.engine.startup.shape import full_attention_layers, model_shape
from coda_sglang.lab.simulate.hardware.backend import Backend
from coda_sglang.lab.simulate.hardware.pools import Deployment, Pools

_MIB, _GIB = 2**20, 2**30
# These name remote code and quantization kernels. Neither changes the size of the cache.
_UNUSED_FIELDS = "auto_map", "quantization_config"


def size_pools(deployment: Deployment) -> Pools:
    _pretend_to_have_the_gpu(deployment)
    configurator = _configurator(*_resolve(deployment))
    free_gib = deployment.free_bytes / _GIB
    with get_parallel().override(world_group=SimpleNamespace(cpu_group=None)):
        kv_bytes = configurator._profile_available_bytes(free_gib)
    tokens = configurator.config_from_budget(kv_bytes).max_total_num_tokens
    model, schedule, ranks = configurator.model_config, get_schedule(), get_parallel().tp_size
    shape, slots = model_shape(model, kv_bytes / tokens, ranks, ranks), 0
    flags = ["--mem-fraction-static", f"{schedule.mem_fraction_static:.3f}"]
    if recurrent := configurator.mambaish_config:
        state_bytes = recurrent.mamba2_cache_params.mamba_cache_per_req
        shape = dataclasses.replace(shape, state_bytes=state_bytes)
        slots = schedule.max_mamba_cache_size
        flags += ["--mamba-full-memory-ratio", f"{schedule.mamba_full_memory_ratio:g}"]
    return Pools(
        device_tokens=tokens * get_parallel().attn_dcp_size,
        kv_dtype="bf16" if configurator.kv_cache_dtype is torch.bfloat16 else "fp8",
        shape=shape,
        state_slots=slots,
        attention_layers=full_attention_layers(model),
        context_tokens=model.context_len,
        max_running=configurator.resolve_max_num_reqs(tokens),
        page_tokens=schedule.page_size,
        chunk_tokens=schedule.chunked_prefill_size,
        memory_flags=tuple(flags),
        backend=Backend(
            runtime_context.attention_backends()[1],
            tuple(runtime_context.get_exec().graph.cuda_graph_config.decode.bs),
        ),
    )


def _pretend_to_have_the_gpu(deployment: Deployment) -> None:
    major, minor = divmod(deployment.compute_capability, 10)
    runtime_context.override_platform(
        is_cuda=True,
        has_flashinfer=True,
        device_sm=deployment.compute_capability,
        device_capability=(major, minor),
        is_sm90=major == 9,
        is_hopper_with_cuda_12_3=major == 9,
        is_sm100=major == 10,
        is_sm100_or_sm110=major in (10, 11),
        is_sm120=major == 12,
        is_blackwell=major >= 10,
    ).install()
    torch.cuda.get_device_capability = lambda *_: (major, minor)
    # Coda's CPU platform is active in this process, and must not apply its own defaults.
    platform = type(current_platform)
    platform.apply_server_args_defaults = lambda *_: None
    platform.is_out_of_tree = lambda _: False
    left_gib = (deployment.free_bytes - deployment.weights_bytes) / _GIB
    memory_hook.get_device_memory_capacity = lambda *_: deployment.memory_bytes / _MIB
    kv_cache_configurator.get_available_gpu_memory = lambda *_, **__: left_gib
    # This method inspects the loaded kernels. SGLang's default ones support the feature.
    kv_cache_configurator.KVCacheConfigurator._linear_lossless_verify_enabled = lambda self: (
        self.hybrid_gdn_config is not None
    )


def _resolve(deployment: Deployment) -> tuple[Any, ModelConfig]:
    config = {k: v for k, v in deployment.config.items() if k not in _UNUSED_FIELDS}
    parser = argparse.ArgumentParser()
    Engine.server_args_class.add_cli_args(parser)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        flags = ["--model-path", folder, "--device", "cuda", *deployment.flags]
        args = Engine.server_args_class.from_cli_args(parser.parse_args(flags))
        args.resolve_once()
        ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
        runtime_context.publish(args, role="scheduler", ranks=ranks)
        return args, ModelConfig.from_server_args(args)


def _configurator(args: Any, model: ModelConfig) -> Any:
    """Builds SGLang's `KVCacheConfigurator`, with None for the fields that sizing does not use."""
    kind, dtype = kv_cache_configurator.KVCacheConfigurator, get_model().kv_cache_dtype
    required = (f.name for f in dataclasses.fields(kind) if f.default is dataclasses.MISSING)
    needed = {
        "device": "cuda",
        "attn_dp_size": 1,
        "pp_size": 1,
        "model_config": model,
        "server_args": args,
        "kv_cache_dtype": torch.float8_e4m3fn if dtype.startswith("fp8") else torch.bfloat16,
        "kv_cache_dtype_str": dtype,
        "model_dtype": model.dtype,
        "page_size": get_schedule().page_size,
        "sliding_window_size": model.sliding_window_size,
        "spec_algorithm": SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm),
        "spec_aux_config": SpecAuxHiddenStateConfig(eagle_draft_num_layers=1),
        "is_hybrid_swa": model.is_hybrid_swa,
        "is_hybrid_swa_compress": model.is_hybrid_swa_compress,
        "use_mla_backend": model.attention_arch == AttentionArch.MLA,
        "layer_info": resolve_layer_indices(model=None, model_config=model, is_draft_worker=False),
    }
    given = {f.name for f in dataclasses.fields(kind) if f.init}
    return kind(**dict.fromkeys(given.intersection(required)) | needed)
