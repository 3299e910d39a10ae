"""HiCache's transfers between device and host, which SGLang has only as compiled kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from sglang.srt.mem_cache.pool_host import base, common, mamba, mha
from torch import Tensor

from coda_sglang.engine import patches


def stand_in() -> None:
    patches.install({patches.UNPIN: _unpin})
    common.ALLOC_MEMORY_FUNCS["cpu"] = _allocate_unpinned
    # SGLang wants 10 GiB free beside the host tier, which a laptop may not have.
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 1 << 30
    mha.transfer_kv_direct = _copy_rows
    # A hybrid's states can be kept only by page: [page, layer, token in the page, ...].
    for pool in (mha, mamba):
        pool.transfer_kv_per_layer_direct_pf_lf = _layer_from_pages
        pool.transfer_kv_all_layer_direct_lf_pf = _layers_to_pages


def _unpin(_result: None, host_pool: base.HostKVCache, *_: object, **__: object) -> None:
    host_pool.pin_memory = False


def _allocate_unpinned(dims: Sequence[int], *, dtype: torch.dtype, **_: object) -> Tensor:
    return torch.empty(dims, dtype=dtype)


def _copy_rows(
    src_layers: Sequence[Tensor],
    dst_layers: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


def _layer_from_pages(
    src_ptrs: Sequence[Tensor],
    dst_ptrs: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    pages, places = src_indices // page_size, src_indices % page_size
    for host, layer in zip(src_ptrs, dst_ptrs, strict=True):
        layer[dst_indices] = host[:, layer_id][pages, places]


def _layers_to_pages(
    src_ptrs: Sequence[Tensor],
    dst_ptrs: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    """The sources are all layers of the first host buffer, and then all of the next."""
    pages, places = dst_indices // page_size, dst_indices % page_size
    host_layers = (layer for host in dst_ptrs for layer in host.unbind(1))
    for layer, host_layer in zip(src_ptrs, host_layers, strict=True):
        host_layer[pages, places] = layer[src_indices]
