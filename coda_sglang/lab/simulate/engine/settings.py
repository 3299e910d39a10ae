"""SGLang's settings for a simulated run.

In fast mode a simulated token stands for several real ones, so every setting that SGLang counts in
tokens or decode steps is divided by that token weight.
"""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace
from functools import partial

import msgspec
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.environ import envs
from sglang.srt.plugins import load_plugins

from coda_sglang.engine.contract import Scheduler
from coda_sglang.engine.observe.counters import Counters
from coda_sglang.engine.observe.metrics import NoMetrics
from coda_sglang.engine.startup.validation import why_not_admitting
from coda_sglang.errors import CommandError
from coda_sglang.lab.simulate.engine.cachewise import CacheWise
from coda_sglang.lab.simulate.engine.embedded import FIXED_KEYWORDS, HYBRID_PLACEHOLDER
from coda_sglang.lab.simulate.hardware.setup import CHECKPOINTS_LEVEL, Setup, server_keywords
from coda_sglang.lab.simulate.hardware.tabled import TabledTiming
from coda_sglang.policy.estimate import estimate_cost_model, estimate_decode_cost
from coda_sglang.policy.sessions.continuation import FORK_TOKENS

_MAX_PREFILL_TOKENS = 16_384
_LEAST_REQUEST_SLOTS = 256
_STORAGE_PREFETCH_THRESHOLD = 256
# A hybrid model saves its recurrent state only at multiples of these token counts.
_STATE_GRID_IN_PREFILL, _STATE_GRID_IN_DECODE = 64, 256
# SGLang reads these when it is imported, and copies them between modules.
_SCALED_CONSTANTS = (
    "CLIP_MAX_NEW_TOKENS",
    "IN_BATCH_PREFIX_CACHING_CHECK_THRESHOLD",
    "IN_BATCH_PREFIX_CACHING_DEPRIORITIZE_THRESHOLD",
    "WAITING_PREFIX_REFRESH_INTERVAL",
)


def keywords_for(setup: Setup) -> dict[str, object]:
    chosen = server_keywords(setup.policy)
    slots = max(_LEAST_REQUEST_SLOTS, setup.sessions)
    slots = min(slots, setup.system.max_running or slots)
    return {"max_running_requests": slots} | chosen | _system_keywords(setup)


def placeholder_fields(setup: Setup) -> dict[str, object]:
    """Returns the config fields that make SGLang build this system's kind of cache."""
    if not setup.system.state_slots:
        return {}
    return HYBRID_PLACEHOLDER | {"mamba_chunk_size": _STATE_GRID_IN_PREFILL // setup.token_weight}


def _system_keywords(setup: Setup) -> dict[str, object]:
    system, weight, page = setup.system, setup.token_weight, setup.page_size
    keywords: dict[str, object] = {
        "max_total_tokens": system.device_tokens // weight,
        "chunked_prefill_size": system.chunk_tokens // weight // page * page,
        "max_prefill_tokens": max(_MAX_PREFILL_TOKENS, system.chunk_tokens) // weight,
        "page_size": page,
        "enable_hierarchical_cache": bool(system.host_tokens),
    }
    if system.state_slots:
        keywords |= {
            "max_mamba_cache_size": system.state_slots,
            "hybrid_cache_checkpoints_level": CHECKPOINTS_LEVEL,
            "mamba_track_interval": max(page, _STATE_GRID_IN_DECODE // weight),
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


def restart_coda(scheduler: Scheduler, setup: Setup) -> None:
    """Rebuilds Coda with the simulated hardware's costs, in place of the placeholder model's."""
    # Imported late, because these modules read a setting that `scale_constants` changes.
    from coda_sglang.engine.scheduler.assembly import assemble
    from coda_sglang.engine.scheduler.supervisor import Supervisor

    shape, sheet, weight = setup.hardware.shape, setup.hardware.data_sheet, setup.token_weight
    heavier_kv = replace(shape, kv_bytes_per_token=shape.kv_bytes_per_token * weight)
    heavier_tokens = replace(
        heavier_kv,
        active_parameters=shape.active_parameters * weight,
        attention_width=shape.attention_width * weight**2,
    )
    # Step times are not scaled here: Coda measures that a step takes `weight` times as long.
    costs = estimate_cost_model(heavier_tokens, sheet), estimate_decode_cost(heavier_kv, sheet)
    if profile := setup.hardware.profile:
        costs = profile.cost_model(weight), profile.decode_cost(weight)
    elif isinstance(timing := setup.hardware.timing, TabledTiming):
        costs = timing.as_calibrated(costs[0], setup.system.chunk_tokens, weight)
    if not (backend := setup.hardware.backend).is_balanced:
        costs = costs[0], replace(costs[1], unbalanced_graph_sizes=backend.graph_sizes)
    config = setup.coda_config
    config = msgspec.structs.replace(
        config,
        target_token_ms=config.target_token_ms * weight,
        target_prefill_tps=config.target_prefill_tps / weight,
    )
    is_cachewise = setup.policy.partition(":")[0] == "cachewise"
    new_worker = partial(
        assemble,
        *(scheduler, config, costs, Counters(), NoMetrics()),
        order=CacheWise(config.tau_ms, config.max_wait_ms) if is_cachewise else None,
        fork_tokens=FORK_TOKENS // weight,
    )
    scheduler.coda = Supervisor(scheduler, new_worker, why_not_admitting(scheduler.server_args))


def check_policy(setup: Setup) -> None:
    policy = setup.policy
    chosen = server_keywords(policy)
    load_plugins()
    parser = argparse.ArgumentParser()
    Engine.server_args_class.add_cli_args(parser)
    actions = {action.dest: action for action in parser._actions}
    sizes = {"hicache_size", "hicache_ratio", "context_length", "tp_size", "dp_size", "pp_size"}
    reserved = {*FIXED_KEYWORDS, *_system_keywords(setup), *sizes}
    reserved |= {"hicache_storage_backend", "coda_profile", "scheduler_recv_interval"}
    for keyword, value in chosen.items():
        if keyword not in actions:
            raise CommandError(f"--policy {policy}: SGLang has no setting {keyword}")
        if keyword in reserved:
            raise CommandError(f"--policy {policy}: the simulator sets {keyword} itself")
        action = actions[keyword]
        if action.choices and value not in action.choices:
            choices = ", ".join(map(str, action.choices))
            raise CommandError(f"--policy {policy}: the choices for {keyword} are {choices}")
        if action.type in (int, float) and not isinstance(value, int | action.type):
            raise CommandError(f"--policy {policy}: {keyword} must be a number, not {value}")
    if chosen.get("enable_mixed_chunk") and setup.token_weight > 1:
        # In fast mode a mixed batch would give each reply several tokens in the time of one.
        raise CommandError(f"--policy {policy}: enable_mixed_chunk needs --mode exact")
    try:
        Engine.server_args_class(model_path="unused", **chosen)
    except ValueError as error:
        raise CommandError(f"--policy {policy}: {error}") from None
