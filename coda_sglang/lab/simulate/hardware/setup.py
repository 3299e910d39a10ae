"""The simulated workers, as plain values. It imports no SGLang."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from coda_sglang.config import KEYWORD_PREFIX, POLICY_NAME, CodaConfig
from coda_sglang.errors import CommandError
from coda_sglang.lab.simulate.engine.cachewise import FIRST_COME_AFTER_MS
from coda_sglang.lab.simulate.hardware.backend import Backend
from coda_sglang.lab.simulate.hardware.measured import MeasuredTiming
from coda_sglang.lab.simulate.hardware.tabled import TabledTiming
from coda_sglang.lab.simulate.hardware.timing import Timing
from coda_sglang.policy.estimate import DeviceSpeed, ModelShape
from coda_sglang.policy.routing.prefixes import BLOCK_TOKENS
from coda_sglang.profile import Profile

TOKEN_WEIGHTS = {"fast": 8, "exact": 1}
MOST_TOKENS = 200_000_000
# At this level a hybrid saves states within a prompt, so that a request which rewrites the last
# reply still hits the cache.
CHECKPOINTS_LEVEL = 3
_NAMED_POLICIES: dict[str, dict[str, Any]] = {
    "coda-paper": {"schedule_policy": POLICY_NAME, "coda_overload": "off"},
    # The simulator replaces Coda's admission order with this baseline's.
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
    device_tokens: int
    host_tokens: int
    storage_tokens: int
    chunk_tokens: int
    restore_gb_per_s: float
    storage_gb_per_s: float
    tp_size: int = 1
    kv_dtype: str = "bf16"
    accept_length: float = 1.0
    page_tokens: int = 1
    # SGLang's cap on running requests, where it has one that matters.
    max_running: int | None = None
    # A hybrid's recurrent states on the device.
    state_slots: int = 0

    def __post_init__(self) -> None:
        for name, least in (("device_tokens", 1024), ("chunk_tokens", 64)):
            _require(least <= getattr(self, name) <= MOST_TOKENS, name, f"at least {least:,}")
        _require(
            self.host_tokens == 0 or self.device_tokens < self.host_tokens <= MOST_TOKENS,
            "host_tokens",
            "0, or more than --device-tokens",
        )
        _require(0 <= self.storage_tokens <= MOST_TOKENS, "storage_tokens", "0 or more")
        if self.storage_tokens and not self.host_tokens:
            raise CommandError("a storage tier needs a host tier; --host-tokens must not be 0")
        for name in ("restore_gb_per_s", "storage_gb_per_s"):
            if not 0 < getattr(self, name) < float("inf"):
                raise CommandError(f"--{name.replace('_', '-')} must be above 0 and finite")


def _require(holds: bool, name: str, rule: str) -> None:
    if not holds:
        raise CommandError(
            f"--{name.replace('_', '-')} must be {rule}, and at most {MOST_TOKENS:,}"
        )


@dataclass(frozen=True, kw_only=True)
class Hardware:
    timing: Timing | MeasuredTiming | TabledTiming
    backend: Backend
    layers: int
    # Coda estimates its costs from these two, as on a real server with no profile.
    shape: ModelShape
    data_sheet: DeviceSpeed
    # If there is a profile, Coda takes its costs from that instead.
    profile: Profile | None = None
    # How many ranks' KV the store holds for each token. Under MLA all ranks have the same KV.
    stored_shares: int = 1


@dataclass(frozen=True, kw_only=True)
class Setup:
    policy: str
    routing: str
    workers: int
    sessions: int
    warmup_s: float
    system: System
    hardware: Hardware
    declare_lengths: bool

    @property
    def token_weight(self) -> int:
        return TOKEN_WEIGHTS[self.system.mode]

    @property
    def page_size(self) -> int:
        return max(1, self.system.page_tokens // self.token_weight)

    @property
    def block_tokens(self) -> int:
        return BLOCK_TOKENS // self.token_weight

    @property
    def coda_config(self) -> CodaConfig:
        """The policy's `coda_*` settings. The router reads them under a stock policy too."""
        given = server_keywords(self.policy).items()
        return CodaConfig.from_keywords({k: v for k, v in given if k.startswith(KEYWORD_PREFIX)})


def server_keywords(policy: str) -> dict[str, Any]:
    """Returns the Engine keywords of a policy that is written as `name[:keyword=value]...`."""
    name, *settings = policy.split(":")
    keywords = dict(_NAMED_POLICIES.get(name, {"schedule_policy": name}))
    for setting in settings:
        keyword, _, text = setting.partition("=")
        if not keyword or not text:
            raise CommandError(f"--policy {policy}: write each setting as :keyword=value")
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
