"""Any model and GPU in NVIDIA's aiconfigurator-core. No other file uses that package."""

from __future__ import annotations

import difflib
import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from aiconfigurator_core.sdk import common, memory, perf_database, utils
from aiconfigurator_core.sdk.config_builders import build_model_config
from aiconfigurator_core.sdk.engine import EngineHandle
from aiconfigurator_core.sdk.models import get_model

from coda_sglang.engine.offline.sim.setup import Hardware
from coda_sglang.engine.offline.sim.tabled import Surface, TabledTiming
from coda_sglang.errors import BenchError
from coda_sglang.policy.cost import Curve
from coda_sglang.policy.estimate import ModelShape, accelerator_speed
from coda_sglang.simulate.node import Node

_BACKEND, _VERSION = "sglang", "current"
_CONTEXTS = (0, 8_192, 32_768, 65_536, 131_072, 262_144, 1_048_576)
_REQUESTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_NEW_TOKENS = (16, 128, 512, 2_048, 4_096, 8_192, 16_384)
# The tables count activations apart. SGLang's default of about 0.88 leaves them out.
_MEMORY_SHARE = 0.95
_TOKENS_PER_STATE = 8_192
_LEAST_DRAFTS = 3
_KV_MODES = {"auto": None, "bf16": "bfloat16", "fp8": "fp8"}


def tabled_node(model: str, gpu: str, tp_size: int, kv_dtype: str, accept_length: float) -> Node:
    # It warns of every table that it borrows, most of which no query here reads.
    logging.getLogger("aiconfigurator_core").setLevel(logging.CRITICAL)
    databases = perf_database.get_supported_databases()
    systems = {name.removesuffix("_sxm"): name for name in databases if databases[name][_BACKEND]}
    gpu = _known("--gpu", gpu.lower().removesuffix("_sxm"), systems)
    if not Path(model, "config.json").is_file():
        model = _known("--model", model, common.DefaultHFModels)
    drafts = max(_LEAST_DRAFTS, math.ceil(accept_length) - 1) if accept_length > 1 else 0
    causes = []
    for layout in _layouts(tp_size, kv_dtype):
        try:
            return _node(model, gpu, systems[gpu], layout, drafts, accept_length)
        # It raises many types for a shape that it has no table for.
        except Exception as error:
            causes.append(" ".join(str(error).split())[:200])
    cause = next((cause for cause in causes if "KV budget" in cause), None)
    if cause is not None:
        raise BenchError(f"{model} leaves no memory for KV on {tp_size} x {gpu}; raise --tp-size")
    raise BenchError(f"NVIDIA's tables cannot time {model} on {tp_size} x {gpu}: {causes[0]}")


def _known(option: str, name: str, names: Collection[str]) -> str:
    """Letter case does not matter, and a model's publisher may be left out."""
    short = {known.lower().rpartition("/")[2]: known for known in sorted(names, reverse=True)}
    for known in (*(n for n in names if n.lower() == name.lower()), short.get(name.lower())):
        if known is not None:
            return known
    nearest = difflib.get_close_matches(name.lower().rpartition("/")[2], short, 4, cutoff=0)
    listed = ", ".join(short[near] for near in nearest)
    raise BenchError(f"{option} {name} is not known; the nearest are {listed}")


def _layouts(tp_size: int, kv_dtype: str) -> Iterator[dict[str, Any]]:
    """Experts are cut across the ranks, or failing that dealt out to them."""
    for expert_ranks in dict.fromkeys((1, tp_size)):
        for attention in dict.fromkeys((None, _KV_MODES[kv_dtype])):
            yield {
                "tp_size": tp_size,
                "moe_tp_size": tp_size // expert_ranks,
                "moe_ep_size": expert_ranks,
                "kvcache_quant_mode": _KV_MODES[kv_dtype],
                "fmha_quant_mode": attention,
            }


def _node(
    model: str, gpu: str, system: str, layout: dict[str, Any], drafts: int, accept_length: float
) -> Node:
    sizes = memory.estimate_kv_cache(
        *(model, system, _BACKEND, _VERSION),
        max_num_tokens=8_192,
        max_batch_size=_REQUESTS[-1],
        memory_fraction_kind="of_total",
        memory_fraction_value=_MEMORY_SHARE,
        nextn=drafts,
        **layout,
    )
    config = utils.get_model_config_from_model_path(model)
    built = get_model(model, build_model_config(pp_size=1, attention_dp_size=1, **layout), _BACKEND)
    short, long = map(built.get_kvcache_bytes_per_sequence, (65_536, 131_072))
    state_bytes = 2 * short - long
    token_bytes = (long - short) / 65_536 + state_bytes / _TOKENS_PER_STATE
    engine = EngineHandle.compile(
        model, system, _BACKEND, backend_version=_VERSION, nextn=drafts, **layout
    )
    timing = TabledTiming(
        _surface(
            _REQUESTS, lambda n, at: engine.predict_decode_latency(n, at or 1) / accept_length
        ),
        _surface(_NEW_TOKENS, lambda n, at: engine.predict_prefill_latency(1, at + n, at)),
    )
    sheet, tp_size = accelerator_speed(gpu.upper().replace("_", " ")), layout["tp_size"]
    kv_dtype = "fp8" if built.config.kvcache_quant_mode.name == "fp8" else "bf16"
    notes = [
        f"Timings are from NVIDIA's aiconfigurator-core {version('aiconfigurator-core')}, which "
        "extrapolates to the longest contexts. Coda is told its costs as a profile would give them."
    ]
    flags = ["--model-path", model, "--tp-size", str(tp_size)]
    flags += ["--ep-size", str(tp_size)] * (layout["moe_ep_size"] > 1)
    flags += ["--kv-cache-dtype", "fp8_e4m3"] * (kv_dtype == "fp8")
    if state_bytes > 0:
        notes.append(
            f"This hybrid's states are approximated: one for each {_TOKENS_PER_STATE:,} tokens "
            "counts as KV, and a hit may end anywhere."
        )
    if drafts:
        notes.append(f"Speculation is taken to accept {accept_length:g} tokens at every step.")
        flags += ["--speculative-algorithm", "EAGLE", "--speculative-num-steps", str(drafts)]
        flags += [
            "--speculative-eagle-topk",
            "1",
            "--speculative-num-draft-tokens",
            str(drafts + 1),
        ]
    raw = config["raw_config"]
    return Node(
        hardware=Hardware(
            timing=timing,
            layers=config["layers"],
            shape=ModelShape(0, 0, token_bytes),
            data_sheet=sheet,
            stored_shares=1 if "kv_lora_rank" in raw.get("text_config", raw) else tp_size,
        ),
        defaults={
            "gpu": gpu,
            "model": model,
            "tp_size": tp_size,
            "kv_dtype": kv_dtype,
            "accept_length": accept_length,
            "device_tokens": (pool := int(sizes["total_kv_size_bytes"] / token_bytes)),
            # SGLang's default ratio.
            "host_tokens": 2 * pool,
            "restore_gb_per_s": sheet.host_link_gb_per_s,
        },
        context_tokens=config["context"],
        notes=tuple(notes),
        flags=tuple(flags),
    )


def _surface(sizes: Sequence[int], look_up: Callable[[int, int], float]) -> Surface:
    """Measured tables are noisy, and more work must never be quicker."""
    ms = np.array([[look_up(size, context) for size in sizes] for context in _CONTEXTS])
    ms = np.maximum.accumulate(np.maximum.accumulate(ms, axis=0), axis=1)
    return Surface(_CONTEXTS, tuple(Curve(tuple(sizes), tuple(row)) for row in ms.tolist()))
