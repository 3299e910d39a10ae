"""Completes a simulated worker's options from a preset or from a profile."""

from __future__ import annotations

from typing import Any

from coda_sglang.engine.offline.sim.measured import gb_per_s
from coda_sglang.errors import BenchError
from coda_sglang.profile import Profile
from coda_sglang.simulate import presets
from coda_sglang.simulate.spec import System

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
