"""What the GPU paths share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Heads(NamedTuple):
    query: int
    kv: int
    size: int
    dtype: torch.dtype
    scale: float
    # The KV cache's dtype, if the cache is quantized.
    kv_dtype: torch.dtype | None = None


def host_ints(values: Sequence[int], device: torch.device) -> torch.Tensor:
    """Returns a pinned tensor, so that its copy to `device` does not wait for the running step."""
    return torch.tensor(values, dtype=torch.int32, pin_memory=device.type == "cuda")
