"""A model on its GPUs: its timings, and what its memory holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from coda_sglang.engine.offline.sim.setup import Hardware


@dataclass(frozen=True, kw_only=True)
class Node:
    hardware: Hardware
    # Defaults for the fields of `System`.
    defaults: dict[str, Any]
    context_tokens: int
    # What is extrapolated or approximated.
    notes: tuple[str, ...] = ()
    # For `sglang.launch_server`, but for the policy and the tiers.
    flags: tuple[str, ...]

    @property
    def tp_size(self) -> int:
        return int(self.defaults.get("tp_size", 1))

    def token_bytes(self, tier: str) -> float:
        """Each rank has a pool of its own on the device and in host memory."""
        shares = self.hardware.stored_shares if tier == "storage" else self.tp_size
        return self.hardware.shape.kv_bytes_per_token * shares
