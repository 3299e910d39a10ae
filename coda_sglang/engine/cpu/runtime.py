"""Stands in for the few compiled operations that a scheduler process needs on the CPU."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from sglang.srt.mem_cache.pool_host import base, common, mha
from sglang.srt.plugins.hook_registry import HookType

from coda_sglang.engine.cpu import attention
from coda_sglang.engine.hooks import Hook, install


def patch_scheduler_process() -> None:
    install(
        [
            # SGLang wants a NUMA node for each rank, or a hand-written list of cores.
            Hook("utils.numa_utils.init_threads_binding", HookType.REPLACE, _share_cores),
            # On Arm it would call sgl_kernel.
            Hook("distributed.bootstrap._init_cpu_threads_env", HookType.REPLACE, _skip),
            # Pinning memory needs CUDA, and SGLang pins each page that it loads from storage.
            Hook("mem_cache.pool_host.base.HostKVCache.__init__", HookType.AFTER, _unpin),
        ]
    )
    attention.register()
    common.ALLOC_MEMORY_FUNCS["cpu"] = _allocate_unpinned
    mha.transfer_kv_direct = _copy_rows
    # SGLang keeps 10 GiB clear of the host tier, which a laptop may not have free.
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 1 << 30


def _share_cores(*, numa_index: int, world_size: int) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))
        torch.set_num_threads(max(1, cores // world_size))


def _skip(**_: Any) -> None:
    pass


def _unpin(_result: None, host_pool: Any, *_: Any, **__: Any) -> None:
    host_pool.pin_memory = False


def _allocate_unpinned(dims: Sequence[int], *, dtype: Any, **_: Any) -> Any:
    return torch.empty(dims, dtype=dtype)


def _copy_rows(
    src_layers: Sequence[Any],
    dst_layers: Sequence[Any],
    src_indices: Any,
    dst_indices: Any,
    page_size: int,
) -> None:
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]
