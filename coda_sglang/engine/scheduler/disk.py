"""Gives a file store with no size limit a default `min_free_space`, so it cannot fill its disk."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs

from coda_sglang.engine import patches

_FREE_SHARE, _MOST_FREE_BYTES = 0.05, 50 * 10**9


def install() -> None:
    stores = patches.FILE_STORE, patches.FAST_FILE_STORE
    patches.install({patch: _keep_space for patch in stores if patch in patches.ALL})


def _keep_space(
    start: Callable[..., None], evictor: object, path: str, *more: object, **options: Any
) -> None:
    given = options.get("extra_config") or {}
    has_limit = (
        given.keys() & {"max_size", "min_free_space"}
        or envs.SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE.is_set()
        or envs.SGLANG_HICACHE_FILE_BACKEND_MIN_FREE_SPACE.is_set()
    )
    # Ranks that share their files cannot evict, and SGLang refuses a limit there.
    if not has_limit and options.get("allow_eviction", True):
        # Only the first rank makes the folder, and another may get here before it.
        os.makedirs(path, exist_ok=True)
        free_bytes = min(int(shutil.disk_usage(path).total * _FREE_SHARE), _MOST_FREE_BYTES)
        options["extra_config"] = given | {"min_free_space": str(free_bytes)}
    start(evictor, path, *more, **options)
