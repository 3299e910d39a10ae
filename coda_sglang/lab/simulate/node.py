"""A model on its GPUs: its timings, and what its memory holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from coda_sglang.lab.simulate.hardware.setup import Hardware


@dataclass(frozen=True, kw_only=True)
class Node:
    hardware: Hardware
    # Defaults for the fields of `System`.
    defaults: dict[str, Any]
    context_tokens: int
    # Under MLA every rank holds the same KV. --dcp-size shards it, for a pool of this size.
    dcp_device_tokens: int = 0
    # DeepSeek-V4 refuses --hicache-size, and takes only a ratio.
    takes_host_size: bool = True
    # Notes for the user on what is extrapolated or approximated.
    notes: tuple[str, ...] = ()
    # The flags of `sglang.launch_server` that give this model and this KV pool.
    flags: tuple[str, ...]

    @property
    def tp_size(self) -> int:
        return int(self.defaults.get("tp_size", 1))

    @property
    def repeats_kv(self) -> bool:
        return self.hardware.stored_shares < self.tp_size

    def token_bytes(self, tier: str) -> float:
        """Returns the bytes that one token takes in a tier, over all ranks.

        On the device and in host memory each rank has its own pool, which SGLang divides between KV
        and a hybrid's states in the same ratio.
        """
        shape, defaults = self.hardware.shape, self.defaults
        if tier == "storage":
            return shape.kv_bytes_per_token * self.hardware.stored_shares
        states_per_token: float = defaults.get("state_slots", 0) / defaults["device_tokens"]
        return (shape.kv_bytes_per_token + states_per_token * shape.state_bytes) * self.tp_size
