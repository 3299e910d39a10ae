"""SGLang's settings for a simulated run.

In fast mode a simulated token stands for several real ones, so every setting that SGLang counts
in tokens or decode steps shrinks by that weight.
"""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace
from typing import Any

import msgspec
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.environ import envs
from sglang.srt.plugins import load_plugins

from coda_sglang.engine.offline.sim.embedded import FIXED_KEYWORDS
from coda_sglang.errors import BenchError
from coda_sglang.policy.admission.cachewise import CacheWise
from coda_sglang.policy.estimate import estimate_cost_model, estimate_decode_cost
from coda_sglang.simulate.spec import RunSpec, server_keywords

_MAX_PREFILL_TOKENS = 16_384
_LEAST_REQUEST_SLOTS = 256
_STORAGE_PREFETCH_THRESHOLD = 256
# SGLang reads these when it is imported, and copies them between modules.
_SCALED_CONSTANTS = (
    "CLIP_MAX_NEW_TOKENS",
    "IN_BATCH_PREFIX_CACHING_CHECK_THRESHOLD",
    "IN_BATCH_PREFIX_CACHING_DEPRIORITIZE_THRESHOLD",
    "WAITING_PREFIX_REFRESH_INTERVAL",
)


def keywords_for(spec: RunSpec) -> dict[str, Any]:
    chosen = server_keywords(spec.labels.policy)
    slots = max(_LEAST_REQUEST_SLOTS, spec.load.sessions or 0)
    if profile := spec.hardware.profile:
        slots = min(slots, profile.worker.max_running_requests)
    return {"max_running_requests": slots} | chosen | _system_keywords(spec)


def _system_keywords(spec: RunSpec) -> dict[str, Any]:
    system, weight = spec.system, spec.token_weight
    keywords: dict[str, Any] = {
        "max_total_tokens": system.device_tokens // weight,
        "chunked_prefill_size": system.chunk_tokens // weight,
        "max_prefill_tokens": max(_MAX_PREFILL_TOKENS, system.chunk_tokens) // weight,
        "page_size": 1,
        "enable_mixed_chunk": False,
        "enable_hierarchical_cache": bool(system.host_tokens),
    }
    if system.host_tokens:
        keywords["hicache_ratio"] = system.host_tokens / system.device_tokens
    if system.storage_tokens:
        threshold = _STORAGE_PREFETCH_THRESHOLD // weight
        keywords |= {
            "hicache_storage_backend": "sim",
            # The other policies' time-outs run on the wall clock.
            "hicache_storage_prefetch_policy": "wait_complete",
            "hicache_storage_backend_extra_config": f'{{"prefetch_threshold": {threshold}}}',
        }
    return keywords


def scale_constants(weight: int) -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.srt."):
            for constant in vars(module).keys() & _SCALED_CONSTANTS:
                setattr(module, constant, getattr(module, constant) // weight)
    for name in ("SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION", "SGLANG_NEW_TOKEN_RATIO_DECAY_STEPS"):
        os.environ[name] = str(getattr(envs, name).get() // weight)
    name = "SGLANG_UNIBOOST_ALPHA_US_PER_TOKEN"
    if hasattr(envs, name):
        os.environ[name] = str(getattr(envs, name).get() * weight)


def restart_coda(scheduler: Any, spec: RunSpec) -> None:
    """Coda has estimated its costs for the placeholder model, on this machine's CPU."""
    # Not at the top: it reads one of the settings that `scale_constants` changes.
    from coda_sglang.engine.scheduler.entry import new_worker

    shape, sheet, weight = spec.hardware.shape, spec.hardware.data_sheet, spec.token_weight
    heavier_kv = replace(shape, kv_bytes_per_token=shape.kv_bytes_per_token * weight)
    heavier_tokens = replace(
        heavier_kv,
        active_parameters=shape.active_parameters * weight,
        attention_width=shape.attention_width * weight**2,
    )
    # Coda learns from the clock that a decode step takes `weight` times as long.
    costs = estimate_cost_model(heavier_tokens, sheet), estimate_decode_cost(heavier_kv, sheet)
    if profile := spec.hardware.profile:
        costs = profile.cost_model(weight), profile.decode_cost(weight)
    config = scheduler.coda.config
    config = msgspec.structs.replace(config, target_token_ms=config.target_token_ms * weight)
    scheduler.coda = new_worker(scheduler, config, costs)
    scheduler.coda.sessions.fork_tokens //= weight
    if spec.labels.policy.partition(":")[0] == "cachewise":
        scheduler.coda.admission.policy = CacheWise(config.tau_ms, config.max_wait_ms)


def check_policy(spec: RunSpec) -> None:
    policy = spec.labels.policy
    chosen = server_keywords(policy)
    load_plugins()
    parser = argparse.ArgumentParser()
    Engine.server_args_class.add_cli_args(parser)
    actions = {action.dest: action for action in parser._actions}
    sizes = {"hicache_size", "hicache_ratio", "context_length", "tp_size", "dp_size", "pp_size"}
    reserved = {*FIXED_KEYWORDS, *_system_keywords(spec), *sizes}
    reserved |= {"hicache_storage_backend", "coda_profile"}
    for keyword, value in chosen.items():
        if keyword not in actions:
            raise BenchError(f"--policy {policy}: SGLang has no setting {keyword}")
        if keyword in reserved:
            raise BenchError(f"--policy {policy}: the simulator sets {keyword} itself")
        action = actions[keyword]
        if action.choices and value not in action.choices:
            choices = ", ".join(map(str, action.choices))
            raise BenchError(f"--policy {policy}: the choices for {keyword} are {choices}")
        if action.type in (int, float) and not isinstance(value, int | action.type):
            raise BenchError(f"--policy {policy}: {keyword} must be a number, not {value}")
    try:
        Engine.server_args_class(model_path="unused", **chosen)
    except ValueError as error:
        raise BenchError(f"--policy {policy}: {error}") from None
