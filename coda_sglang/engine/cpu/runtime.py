"""Installs CPU replacements for SGLang's kernels in a scheduler, each only where it is needed."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import psutil
import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.runtime_context import get_lora, get_parallel, get_spec

from coda_sglang.engine import patches
from coda_sglang.engine.attention import cpu_backend
from coda_sglang.engine.cpu import host_tier
from coda_sglang.engine.cpu.platform import has_linear_attention

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs
    from torch import Tensor


def patch_scheduler_process(server_args: ServerArgs) -> None:
    patches.install({patches.CORES: _share_cores, patches.THREADS: _skip})
    host_tier.stand_in()
    if get_parallel().attn_dp_size > 1:
        # The public forms are custom operations that are registered for accelerators only.
        GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
        GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor
    if get_spec().speculative_algorithm:
        from coda_sglang.engine.cpu import speculation

        speculation.stand_in()
        cpu_backend.register(speculation.ChainBackend)
    else:
        cpu_backend.register(None)
    if has_linear_attention(server_args):
        from coda_sglang.engine.cpu import linear_attention

        linear_attention.stand_in()
        _ignore_pinning()
    if get_lora().enable_lora:
        from sglang.srt.lora import layers
        from sglang.srt.lora.backend import torch_backend

        _ignore_pinning(layers, torch_backend)


def _ignore_pinning(*modules: Any) -> None:
    """Pinning memory needs CUDA, and these modes pin without asking the platform."""

    def unpinned(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args, pin_memory=False, **options: make(*args, **options)

    torch.Tensor.pin_memory = lambda tensor: tensor
    makers = {"tensor": unpinned(torch.tensor), "zeros": unpinned(torch.zeros)}
    for module in modules:
        module.torch = SimpleNamespace(**vars(torch) | makers)


def _share_cores(*, numa_index: int, world_size: int) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))
        torch.set_num_threads(max(1, cores // world_size))


def _skip(**_: object) -> None:
    pass
