"""Warnings at start-up, about SGLang's settings that serve agents badly."""

from __future__ import annotations

from collections.abc import Iterator

from sglang.srt.runtime_context import get_exec

from coda_sglang.engine.contract import Scheduler
from coda_sglang.engine.startup.modes import side_of


def warnings_for(scheduler: Scheduler) -> Iterator[str]:
    if side_of(scheduler.server_args) == "decode":
        return
    if scheduler.coda.worker.cache.has_states:
        yield from _on_states()
    if not (scheduler.enable_hierarchical_cache or scheduler.enable_lmcache):
        yield (
            "Coda works without HiCache, but evicted sessions must then be recomputed. "
            "Add --enable-hierarchical-cache to restore them from host memory instead."
        )
    if scheduler.enable_hicache_storage and scheduler.page_size == 1:
        yield (
            "The KV store keeps an entry for each page, and with pages of one token that is slow. "
            "Add --page-size 64."
        )


def _on_states() -> Iterator[str]:
    mamba = get_exec().mamba
    flags = [] if mamba.enable_mamba_extra_buffer else ["--mamba-radix-cache-strategy extra_buffer"]
    if mamba.hybrid_cache_checkpoints_level < 3:
        flags.append("--hybrid-cache-checkpoints-level 3")
    if flags:
        yield (
            "This model reuses its cache only up to a saved state, and saves one at the end of "
            "each reply. A request that drops or rewrites that reply, as agents do with reasoning, "
            f"is computed again from the start. Add {' and '.join(flags)} to save states along "
            "the prompt too."
        )
