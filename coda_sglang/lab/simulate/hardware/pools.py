"""The input and output of `sizing.size_pools`, as plain values that need no SGLang."""

from __future__ import annotations

from typing import Any, NamedTuple

from coda_sglang.lab.simulate.hardware.backend import Backend
from coda_sglang.policy.estimate import ModelShape


class Deployment(NamedTuple):
    """A model on its GPUs. Sizes in bytes are for one GPU."""

    # The model's config.json.
    config: dict[str, Any]
    # The flags of `sglang.launch_server`, without --model-path.
    flags: tuple[str, ...]
    compute_capability: int
    memory_bytes: float
    # What is free before the weights are loaded.
    free_bytes: float
    weights_bytes: float


class Pools(NamedTuple):
    """One rank's KV pool, and the SGLang defaults that determine it."""

    device_tokens: int
    kv_dtype: str
    shape: ModelShape
    # How many of a hybrid's recurrent states the device holds, each of `shape.state_bytes`.
    state_slots: int
    attention_layers: int
    context_tokens: int
    max_running: int
    page_tokens: int
    chunk_tokens: int
    memory_flags: tuple[str, ...]
    backend: Backend
