"""Completes a simulated worker's options from a preset or from a profile."""

from __future__ import annotations

from typing import Any

from coda_sglang.engine.offline.sim.measured import MeasuredTiming, gb_per_s
from coda_sglang.engine.offline.sim.setup import Hardware, System
from coda_sglang.errors import BenchError
from coda_sglang.policy.estimate import ModelShape, accelerator_speed
from coda_sglang.profile import Profile
from coda_sglang.simulate import presets

_DEFAULTS: dict[str, Any] = {
    "gpu": "a100",
    "model": "qwen3-30b-a3b",
    "mode": "fast",
    "mix_penalty": "none",
    "storage_tokens": 0,
    "chunk_tokens": 8192,
    "storage_gb_per_s": 6.9,
}


def system_of(profile: Profile | None, **options: Any) -> System:
    """`options` are fields of `System`. None stands for one that was not given."""
    given = {name: value for name, value in options.items() if value is not None}
    chosen = _DEFAULTS | given
    model = presets.MODELS[chosen["model"]]
    preset: dict[str, Any] = {
        "device_tokens": model.device_tokens,
        "host_tokens": model.host_tokens,
        "restore_gb_per_s": presets.GPUS[chosen["gpu"]].restore_gb_per_s,
    }
    measured = {} if profile is None else _measured(profile, given)
    return System(**_DEFAULTS | preset | measured | given)


def _measured(profile: Profile, given: dict[str, Any]) -> dict[str, Any]:
    if "gpu" in given or "model" in given:
        raise BenchError("--profile gives the device and the model; leave out --gpu and --model")
    worker = profile.worker
    fields: dict[str, Any] = {
        "gpu": profile.binding.device,
        "model": worker.model_path,
        "device_tokens": worker.device_tokens,
        "host_tokens": worker.host_tokens,
        "chunk_tokens": worker.chunk_tokens,
    }
    for tier, rate, curve in (
        ("host", "restore_gb_per_s", profile.restore),
        ("storage", "storage_gb_per_s", profile.load),
    ):
        if curve is not None:
            fields[rate] = gb_per_s(curve, worker.kv_bytes_per_token)
        elif given.get(f"{tier}_tokens") and rate not in given:
            raise BenchError(
                f"the profile measured no {tier} tier; give --{rate.replace('_', '-')} to add one"
            )
    return fields


def hardware_of(system: System, profile: Profile | None = None) -> Hardware:
    if profile is not None:
        return Hardware(
            timing=MeasuredTiming(profile.cost_model(), profile.decode_cost()),
            layers=profile.worker.restore_stages,
            shape=ModelShape(0, 0, profile.worker.kv_bytes_per_token),
            data_sheet=accelerator_speed(profile.binding.device),
            profile=profile,
        )
    model = presets.MODELS[system.model]
    return Hardware(
        timing=presets.load_timing(system.gpu, system.model),
        layers=model.layers,
        shape=model.shape,
        data_sheet=accelerator_speed(presets.GPUS[system.gpu].device_name),
    )
