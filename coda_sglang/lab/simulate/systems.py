"""Completes a simulated worker's options from a preset, NVIDIA's tables or a profile."""

from __future__ import annotations

import contextlib
import math
from importlib.util import find_spec
from typing import Any

from pydantic import ByteSize, TypeAdapter

from coda_sglang.errors import CommandError
from coda_sglang.lab.simulate import presets
from coda_sglang.lab.simulate.hardware.backend import Backend
from coda_sglang.lab.simulate.hardware.measured import MeasuredTiming, gb_per_s
from coda_sglang.lab.simulate.hardware.setup import Hardware, System
from coda_sglang.lab.simulate.node import Node
from coda_sglang.policy.estimate import ModelShape, accelerator_speed
from coda_sglang.profile import Profile

_DEFAULTS: dict[str, Any] = {"mode": "fast", "storage_tokens": 0, "chunk_tokens": 8192}
_BUILT_IN = f"built in are {' and '.join(presets.MODELS)}, on one {' or '.join(presets.GPUS)}"
# A store keeps a file for each page, and small files are slow.
_STORED_PAGE_TOKENS = 64
# The read rates of the paper's SSD, and of one rank's `fast_file` in benchmarks/store_speed.py.
_SSD_GB_PER_S, _READER_GB_PER_S = 6.9, 4.7
_USABLE_POOL = 0.95
_RATES = {"host": "restore_gb_per_s", "storage": "storage_gb_per_s"}


def node_of(
    profile: Profile | None = None,
    gpu: str | None = None,
    model: str | None = None,
    tp_size: int = 1,
    kv_dtype: str = "auto",
    accept_length: float = 1.0,
) -> Node:
    if not 1 <= accept_length <= 8:
        raise CommandError(f"--accept-length must be from 1 to 8, not {accept_length}")
    is_plain = (tp_size, accept_length) == (1, 1) and kv_dtype != "fp8"
    if profile is not None:
        if gpu or model or not is_plain:
            raise CommandError(
                "--profile gives the device and the model; leave out --gpu and --model, "
                "--tp-size, --kv-dtype and --accept-length"
            )
        return _measured(profile)
    gpu, model = gpu or "a100", model or "qwen3-30b-a3b"
    if is_plain and gpu.lower() in presets.GPUS and model in presets.MODELS:
        return _preset(gpu.lower(), model)
    if find_spec("aiconfigurator_core") is None:
        raise CommandError(f"{_BUILT_IN}; for anything else, install coda-sglang[tables]")
    from coda_sglang.lab.simulate.catalog import catalog_node

    model = presets.MODELS[model].path if model in presets.MODELS else model
    return catalog_node(model, gpu, tp_size, kv_dtype, accept_length)


def known_hardware() -> list[str]:
    if find_spec("aiconfigurator_core") is None:
        return [f"{_BUILT_IN.capitalize()}. For more, install coda-sglang[tables]."]
    from coda_sglang.lab.simulate import models, nvidia

    gpus = f"GPUs: {', '.join(sorted(nvidia.known_gpus()))}"
    others = "Any other model works by its folder, or by its name on Hugging Face."
    return [*presets.MODELS, *models.known_models(), "", gpus, others]


def system_of(node: Node, workers_on_ssd: int = 1, **options: Any) -> System:
    """`options` are fields of `System`. None stands for one that was not given."""
    given = {name: value for name, value in options.items() if value is not None}
    for tier in ("device", "host", "storage"):
        if isinstance(text := given.get(f"{tier}_tokens"), str):
            given[f"{tier}_tokens"] = _tokens(node, tier, text)
    for tier, rate in _RATES.items():
        is_unmeasured = node.hardware.profile and rate not in node.defaults | given
        if is_unmeasured and given.get(f"{tier}_tokens"):
            raise CommandError(
                f"the profile measured no {tier} tier; give --{rate.replace('_', '-')} to add one"
            )
    if "storage_gb_per_s" in given:
        given["storage_gb_per_s"] /= workers_on_ssd
    readers_gb_per_s = _READER_GB_PER_S * node.hardware.stored_shares
    rates: dict[str, Any] = {
        "restore_gb_per_s": node.hardware.data_sheet.host_link_gb_per_s,
        "storage_gb_per_s": min(_SSD_GB_PER_S / workers_on_ssd, readers_gb_per_s),
    }
    fields = _DEFAULTS | rates | node.defaults | given
    if fields["storage_tokens"] and not (node.hardware.profile or "page_tokens" in given):
        fields["page_tokens"] = max(_STORED_PAGE_TOKENS, fields.get("page_tokens", 1))
    return System(**fields)


def longest_context(node: Node, system: System) -> int:
    """Returns the longest context that fits, leaving room in the pool for the reply."""
    return min(node.context_tokens, int(_USABLE_POOL * system.device_tokens))


def gigabytes(option: str, text: str) -> float:
    """Parses a size such as 96GiB into gigabytes. A bare number is in gigabytes."""
    with contextlib.suppress(ValueError, OverflowError):
        has_unit = text.strip()[-1:].isalpha()
        size = TypeAdapter(ByteSize).validate_python(text) / 1e9 if has_unit else float(text)
        if 0 <= size < math.inf:
            return size
    raise CommandError(f"{option} takes a size such as 512, 96GiB or 4TB, not {text!r}")


def _tokens(node: Node, tier: str, text: str) -> int:
    if text.strip().upper().endswith("B"):
        return round(gigabytes(f"--{tier}-tokens", text) * 1e9 / node.token_bytes(tier))
    try:
        return int(text)
    except ValueError:
        raise CommandError(
            f"--{tier}-tokens takes a whole number, or a size such as 96GiB, not {text!r}"
        ) from None


def _preset(gpu: str, name: str) -> Node:
    model, device = presets.MODELS[name], presets.GPUS[gpu]
    return Node(
        hardware=Hardware(
            timing=presets.load_timing(gpu, name),
            backend=Backend(device.backend, presets.GRAPH_SIZES),
            layers=model.layers,
            shape=model.shape,
            data_sheet=accelerator_speed(device.device_name),
        ),
        defaults={
            "gpu": gpu,
            "model": name,
            "device_tokens": model.device_tokens,
            "host_tokens": model.host_tokens,
            "restore_gb_per_s": device.restore_gb_per_s,
        },
        context_tokens=model.context_tokens,
        notes=("Timings are fitted to NVIDIA's tables, and extrapolated to long contexts.",),
        flags=("--model-path", model.path, "--max-total-tokens", str(model.device_tokens)),
    )


def _measured(profile: Profile) -> Node:
    worker = profile.worker
    rates = zip(_RATES.values(), (profile.restore, profile.load), strict=True)
    tp_size = int(profile.binding.parallelism.partition(",")[0].removeprefix("tp "))
    return Node(
        hardware=Hardware(
            timing=MeasuredTiming(profile.cost_model(), profile.decode_cost()),
            # The last word names the decode back end.
            backend=Backend(profile.binding.attention_backend.split()[-1]),
            layers=worker.restore_stages,
            shape=ModelShape(0, 0, worker.kv_bytes_per_token),
            data_sheet=accelerator_speed(profile.binding.device),
            profile=profile,
        ),
        defaults={
            "gpu": profile.binding.device,
            "model": worker.model_path,
            "tp_size": tp_size,
            "kv_dtype": profile.binding.kv_dtype,
            "device_tokens": worker.device_tokens,
            "host_tokens": worker.host_tokens,
            "chunk_tokens": worker.chunk_tokens,
            "max_running": worker.max_running_requests,
            **{rate: gb_per_s(curve, worker.kv_bytes_per_token) for rate, curve in rates if curve},
        },
        context_tokens=worker.longest_request_tokens,
        notes=("Timings are the profile's. Add the other flags that it was measured with.",),
        flags=(
            *("--model-path", worker.model_path, "--tp-size", str(tp_size)),
            *("--max-total-tokens", str(worker.device_tokens)),
        ),
    )
