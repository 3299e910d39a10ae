"""Waits for a slow store, where SGLang would stop with "Prefill out of memory".

Under `write_back`, KV leaves the device through the host tier. While the store's transfers lock
all of that tier, nothing can leave, although SGLang has admitted requests as if it could.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from sglang.srt.runtime_context import get_parallel

from coda_sglang.engine import patches
from coda_sglang.engine.contract import Cache

# A minute in all. Ranks must give up together, so tries are counted and no clock is read.
_TRIES, _PAUSE_S = 12_000, 0.005
# The simulator replaces this function with one that advances its virtual clock.
pause: Callable[[float], object] = time.sleep


def install() -> None:
    # A pipeline's stages would wait for each other, since they exchange the store's progress.
    if get_parallel().pp_size == 1:
        patches.install({patches.EVICTION: _evict})


def _evict(evict: Callable[..., object], cache: Cache, tokens: int) -> object:
    result = evict(cache, tokens)
    for _ in range(_TRIES):
        if not (_is_short(cache, tokens) and (transfers := _transfers(cache))):
            break
        pause(_PAUSE_S)
        cache.check_hicache_events()
        # SGLang logs each eviction that fails, so retry only after the transfers have changed.
        if _transfers(cache) != transfers:
            result = evict(cache, tokens)
    return result


def _is_short(cache: Cache, tokens: int) -> bool:
    """Whether the tokens are counted as evictable, and yet were not evicted."""
    if not (getattr(cache, "is_write_back", False) and cache.enable_storage):
        return False
    free = cache.token_to_kv_pool_allocator.available_size()
    return bool(free < tokens <= free + cache.evictable_size())


def _transfers(cache: Cache) -> set[object]:
    return {*cache.ongoing_backup, *cache.ongoing_prefetch}
