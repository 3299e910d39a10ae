"""GPUs, weights and step times from NVIDIA's aiconfigurator-core. No other file calls it."""

from __future__ import annotations

import csv
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from aiconfigurator_core.sdk import common, memory, perf_database
from aiconfigurator_core.sdk.config_builders import build_model_config
from aiconfigurator_core.sdk.engine import EngineHandle
from aiconfigurator_core.sdk.models import get_model

from coda_sglang.errors import CommandError
from coda_sglang.lab.simulate.hardware.tabled import Surface, TabledTiming
from coda_sglang.lab.simulate.models import Model, known_as, nearest
from coda_sglang.policy.cost import Curve

SOURCE = f"NVIDIA's aiconfigurator-core {version('aiconfigurator-core')}"
_ENGINE, _VERSION = "sglang", "current"
_CONTEXTS = (0, 8_192, 32_768, 65_536, 131_072, 262_144, 1_048_576)
_REQUESTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_NEW_TOKENS = (16, 128, 512, 2_048, 4_096, 8_192, 16_384)
_KV_MODES = {"auto": None, "bf16": "bfloat16", "fp8": "fp8"}
# The tables give a GPU's nominal memory. The driver and a CUDA context take about this much of it.
_DRIVER_BYTES = 1.5 * 2**30
# The tables add up kernel times, and omit sampling and the gaps between kernels. This is the median
# shortfall against the servers that NVIDIA measured on numbered SGLang releases. Preview builds for
# new models are excluded: their older kernels were 4 ms slower. benchmarks/gpu_check.py derives it.
STEP_OVERHEAD_MS = 0.3

# The library warns whenever it substitutes a table, and most of those are never read here.
logging.getLogger("aiconfigurator_core").setLevel(logging.CRITICAL)


class Gpu(NamedTuple):
    name: str
    system: str
    compute_capability: int
    memory_bytes: float
    # The free memory before the weights are loaded.
    free_bytes: float


class NoTables(Exception):
    """NVIDIA's tables lack this architecture, or one of its shapes on this GPU."""


class Tables(NamedTuple):
    """NVIDIA's figures for one model on its GPUs. Sizes in bytes are for one GPU."""

    weights_bytes: float
    token_bytes: float
    kv_dtype: str
    expert_ranks: int
    drafts: int
    # A decode step and a prefill with no speculation, and a decode step with it.
    decode: Surface
    prefill: Surface
    verify: Surface

    def timing(self, accept_length: float, attention_layers: int, own_tokens: int) -> TabledTiming:
        """Returns the timings for each accepted token, with speculation's KV reads corrected.

        The tables time a verify step as if each draft token were a separate request. But a
        request's drafts share one read of its KV, except for the `own_tokens` that each selects
        under sparse attention. Generating each draft reads one more layer's KV.
        """
        readings = 1 + self.drafts / attention_layers

        def token_ms(requests: int, context: int) -> float:
            own = min(context, own_tokens)
            shared_ms = self.decode(requests, context) - self.decode(requests, own)
            step_ms = STEP_OVERHEAD_MS + self.verify(requests, own) + readings * shared_ms
            return step_ms / accept_length

        return TabledTiming(_surface(_REQUESTS, token_ms), self.prefill)


def measured_servers() -> list[dict[str, str]]:
    """Returns the measurements of whole servers that come with the tables."""
    text = (resources.files("aiconfigurator_core") / "systems/silicon_sample.csv").read_text()
    return list(csv.DictReader(text.splitlines()))


def known_gpus() -> dict[str, str]:
    databases = perf_database.get_supported_databases()
    return {name.removesuffix("_sxm"): name for name in databases if databases[name]["sglang"]}


def find_gpu(name: str, tp_size: int) -> Gpu:
    systems = known_gpus()
    if (known := known_as(name.lower().removesuffix("_sxm"), systems)) is None:
        raise CommandError(f"--gpu {name} is not known; the nearest are {nearest(name, systems)}")
    spec = perf_database.load_system_spec(systems[known])
    capacity, nccl_bytes = spec["gpu"]["mem_capacity"], spec["misc"]["nccl_mem"]
    free = capacity - _DRIVER_BYTES - (max(nccl_bytes.values()) if tp_size > 1 else 0)
    return Gpu(known, systems[known], spec["gpu"]["sm_version"], capacity, free)


def checkpoint_bytes(model: Model) -> float:
    """Estimates the size of the weights from the config, for a model that has no tables."""
    # The estimator needs a dense layer's width, which a pure MoE model's config may omit.
    config = {"intermediate_size": model.text_config.get("moe_intermediate_size")}
    size = memory.NaiveKVCacheEstimator.from_hf_config(
        config | model.text_config, tp_size=1, pp_size=1
    )
    if not (unquantized := size.weight_bytes()):
        raise CommandError(
            f"--model {model.name}: its config does not give the sizes of its layers"
        )
    quantization = model.quantization
    bits = quantization.get("bits") or (4 if "fp4" in str(quantization).lower() else 8)
    return float(unquantized * (bits / 8 / size.dtype_bytes if quantization else 1))


def look_up(
    model: Model, gpu: Gpu, tp_size: int, kv_dtype: str, drafts: int, backend: str | None = None
) -> Tables:
    """`backend` is the attention back end to time. Without tables for it, NVIDIA's is used."""
    causes = []
    with tempfile.TemporaryDirectory() as folder:
        model.write_to(Path(folder))
        # The library has special rules for some models, which it finds by name.
        path = model.name if model.name in common.DefaultHFModels else folder
        for layout in _layouts(tp_size, kv_dtype, backend):
            try:
                return _tables(path, gpu, layout, drafts)
            # The library raises many exception types for a shape that it has no table for.
            except Exception as error:
                causes.append(" ".join(str(error).split())[:200])
    raise NoTables(causes[0])


def _layouts(tp_size: int, kv_dtype: str, backend: str | None) -> Iterator[dict[str, Any]]:
    """Yields the layouts to try, with tensor-parallel experts before expert parallelism."""
    attentions = dict.fromkeys((None, _KV_MODES[kv_dtype], _KV_MODES["bf16"]))
    kernels, experts = dict.fromkeys((backend, None)), dict.fromkeys((1, tp_size))
    for kernel, expert_ranks, attention in product(kernels, experts, attentions):
        yield {
            "tp_size": tp_size,
            "moe_tp_size": tp_size // expert_ranks,
            "moe_ep_size": expert_ranks,
            "kvcache_quant_mode": _KV_MODES[kv_dtype],
            "fmha_quant_mode": attention,
            "attention_backend": kernel,
        }


def _tables(path: str, gpu: Gpu, layout: dict[str, Any], drafts: int) -> Tables:
    built = get_model(path, build_model_config(pp_size=1, attention_dp_size=1, **layout), _ENGINE)
    plain, drafting = (
        EngineHandle.compile(path, gpu.system, _ENGINE, backend_version=_VERSION, nextn=n, **layout)
        for n in (0, drafts)
    )
    short, long = map(built.get_kvcache_bytes_per_sequence, (65_536, 131_072))
    return Tables(
        weights_bytes=sum(operation.get_weights() for operation in built.context_ops),
        token_bytes=(long - short) / 65_536,
        kv_dtype="fp8" if built.config.kvcache_quant_mode.name == "fp8" else "bf16",
        expert_ranks=layout["moe_ep_size"],
        drafts=drafts,
        decode=_surface(_REQUESTS, lambda n, at: plain.predict_decode_latency(n, at or 1)),
        prefill=_surface(_NEW_TOKENS, lambda n, at: plain.predict_prefill_latency(1, at + n, at)),
        verify=_surface(_REQUESTS, lambda n, at: drafting.predict_decode_latency(n, at or 1)),
    )


def _surface(sizes: Sequence[int], time_ms: Callable[[int, int], float]) -> Surface:
    """Samples `time_ms` on a grid, made monotonic because the measured tables are noisy."""
    ms = np.array([[time_ms(size, context) for size in sizes] for context in _CONTEXTS])
    ms = np.maximum.accumulate(np.maximum.accumulate(ms, axis=0), axis=1)
    return Surface(_CONTEXTS, tuple(Curve(tuple(sizes), tuple(row)) for row in ms.tolist()))
