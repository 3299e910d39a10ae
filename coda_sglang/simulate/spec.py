"""One simulated run, as plain values that can be sent to another process."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from coda_sglang.bench.results import Labels
from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.config import KEYWORD_PREFIX, POLICY_NAME, CodaConfig
from coda_sglang.engine.offline.sim.measured import MeasuredTiming
from coda_sglang.engine.offline.sim.timing import Timing
from coda_sglang.errors import BenchError
from coda_sglang.policy.admission.cachewise import FIRST_COME_AFTER_MS
from coda_sglang.policy.estimate import DeviceSpeed, ModelShape, accelerator_speed
from coda_sglang.profile import Profile
from coda_sglang.simulate import presets
from coda_sglang.traces.trace import Session

ROUTINGS = ("round_robin", "total_tokens", "smetric", "coda")
TOKEN_WEIGHTS = {"fast": 8, "exact": 1}
_MOST_TOKENS = 200_000_000
_NAMED_POLICIES: dict[str, dict[str, Any]] = {
    "coda-paper": {"schedule_policy": POLICY_NAME, "coda_overload": "off"},
    # The simulator then swaps Coda's order for this baseline's.
    "cachewise": {
        "schedule_policy": POLICY_NAME,
        "coda_overload": "off",
        "coda_max_wait_ms": FIRST_COME_AFTER_MS,
    },
}


class System(msgspec.Struct, frozen=True, kw_only=True):
    """The simulated worker, in real tokens. With dashes, the names are the command's options."""

    gpu: str
    model: str
    mode: str
    mix_penalty: str
    device_tokens: int
    host_tokens: int
    storage_tokens: int
    chunk_tokens: int
    restore_gb_per_s: float
    storage_gb_per_s: float

    def __post_init__(self) -> None:
        for name, least in (("device_tokens", 1024), ("chunk_tokens", 64)):
            _require(least <= getattr(self, name) <= _MOST_TOKENS, name, f"at least {least:,}")
        _require(
            self.host_tokens == 0 or self.device_tokens < self.host_tokens <= _MOST_TOKENS,
            "host_tokens",
            "0, or more than --device-tokens",
        )
        _require(0 <= self.storage_tokens <= _MOST_TOKENS, "storage_tokens", "0 or more")
        if self.storage_tokens and not self.host_tokens:
            raise BenchError("a storage tier needs a host tier; --host-tokens must not be 0")
        for name in ("restore_gb_per_s", "storage_gb_per_s"):
            if not 0 < getattr(self, name) < float("inf"):
                raise BenchError(f"--{name.replace('_', '-')} must be above 0 and finite")


def _require(holds: bool, name: str, rule: str) -> None:
    if not holds:
        raise BenchError(f"--{name.replace('_', '-')} must be {rule}, and at most {_MOST_TOKENS:,}")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    timing: Timing | MeasuredTiming
    layers: int
    # All that Coda is told, as on a real server with no profile.
    shape: ModelShape
    data_sheet: DeviceSpeed
    # With one, Coda is told this instead.
    profile: Profile | None = None

    @classmethod
    def of(cls, system: System) -> Hardware:
        model = presets.MODELS[system.model]
        return cls(
            timing=presets.load_timing(system.gpu, system.model),
            layers=model.layers,
            shape=model.shape,
            data_sheet=accelerator_speed(presets.GPUS[system.gpu].device_name),
        )

    @classmethod
    def measured(cls, profile: Profile) -> Hardware:
        return cls(
            timing=MeasuredTiming(profile.cost_model(), profile.decode_cost()),
            layers=profile.worker.restore_stages,
            shape=ModelShape(0, 0, profile.worker.kv_bytes_per_token),
            data_sheet=accelerator_speed(profile.binding.device),
            profile=profile,
        )


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    labels: Labels
    system: System
    hardware: Hardware
    sessions: list[Session]
    workload: WorkloadOptions
    load: Load
    slo: Slo
    # Tell the server each reply's length, as `coda replay` must. An agent does not know it.
    declare_lengths: bool = False

    @property
    def token_weight(self) -> int:
        return TOKEN_WEIGHTS[self.system.mode]


def server_keywords(policy: str) -> dict[str, Any]:
    """The Engine keywords of a policy written as `name[:keyword=value]...`."""
    name, *settings = policy.split(":")
    keywords = dict(_NAMED_POLICIES.get(name, {"schedule_policy": name}))
    for setting in settings:
        keyword, _, text = setting.partition("=")
        if not keyword or not text:
            raise BenchError(f"--policy {policy}: write each setting as :keyword=value")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        # A setting that is a JSON object is written key by key, as `setting.key=value`.
        keyword, _, key = keyword.lstrip("-").replace("-", "_").partition(".")
        earlier = keywords.get(keyword)
        if key:
            value = (earlier if isinstance(earlier, dict) else {}) | {key: value}
        keywords[keyword] = value
    return keywords


def coda_config(spec: RunSpec) -> CodaConfig:
    """Coda's settings among the policy's. The router reads them under a stock policy too."""
    keywords = server_keywords(spec.labels.policy).items()
    return CodaConfig.from_keywords({k: v for k, v in keywords if k.startswith(KEYWORD_PREFIX)})


class Fleet(NamedTuple):
    policy: str
    routing: str
    workers: int


def fleets_of(policies: list[str], routings: list[str] | None, workers: int) -> list[Fleet]:
    for routing in routings or ():
        if routing not in ROUTINGS:
            raise BenchError(f"--routing takes {', '.join(ROUTINGS)}, not {routing!r}")
    if routings and workers == 1 and routings != ["round_robin"]:
        raise BenchError("--routing needs --workers of 2 or more")
    fleets = []
    for policy in policies:
        is_routed = server_keywords(policy)["schedule_policy"] == POLICY_NAME and workers > 1
        for routing in routings or ["coda" if is_routed else "round_robin"]:
            fleets.append(Fleet(policy, routing, workers))
    return fleets
