"""Prevents a fetch from returning KV that was computed with other weights.

A store's keys name the tokens, and not the weights. The store cannot be emptied, since other
servers may share it. So requests go into a cache namespace that is named after the weights.
"""

from __future__ import annotations

import contextlib
import logging
from hashlib import blake2b
from pathlib import Path

from huggingface_hub import snapshot_download
from sglang.srt.managers.io_struct import (
    UpdateWeightFromDiskReqInput,
    UpdateWeightFromDiskReqOutput,
)
from sglang.srt.runtime_context import get_model

from coda_sglang.engine import patches
from coda_sglang.engine.contract import Request, Scheduler, WeightUpdater
from coda_sglang.engine.scheduler.checkpoint import fingerprint
from coda_sglang.engine.scheduler.clock import CLOCK

logger = logging.getLogger(__name__)

_MARK = "|coda-weights="


def install() -> None:
    patches.install(
        {
            patches.SERVING: _note_start,
            patches.WEIGHTS_READ: _note_update_from_disk,
            patches.WEIGHTS: _note_update,
            patches.WEIGHTS_SENT: _note_update,
            patches.NAMESPACE: _mark,
            patches.QUEUEING: _mark,
        }
    )


def _on_disk(path: str) -> str | None:
    """The fingerprint of a model's files, if they are on this machine."""
    model = get_model()
    if not Path(path).exists():
        # The download raises for a name that is not in the hub's cache, such as an S3 address.
        with contextlib.suppress(OSError, ValueError):
            path = snapshot_download(
                path, revision=model.revision, cache_dir=model.download_dir, local_files_only=True
            )
    return fingerprint(Path(path))


def _note_start(scheduler: Scheduler) -> None:
    """Covers every server with a host tier, since a store can be attached to it later."""
    if scheduler.enable_hierarchical_cache or scheduler.enable_lmcache:
        path = get_model().model_path
        _set_namespace(scheduler, _on_disk(path) or path)
        logger.info("Stored KV is keyed by the weights: %s", scheduler.coda_weights)


def _note_update_from_disk(
    result: UpdateWeightFromDiskReqOutput,
    updater: WeightUpdater,
    request: UpdateWeightFromDiskReqInput,
) -> None:
    if result.success and (name := _on_disk(request.model_path)):
        _set_namespace(updater.scheduler, name)


def _note_update(_result: object, updater: WeightUpdater, *_: object, **__: object) -> None:
    # Weights that were sent have no files. The ranks share this clock, and it never repeats.
    _set_namespace(updater.scheduler, f"{CLOCK.now_ms:.6f}")


def _set_namespace(scheduler: Scheduler, source: str) -> None:
    model = get_model()
    # With these flags, the same files give different weights or different KV.
    flags = model.quantization, model.json_model_override_args, model.load_format == "dummy"
    scheduler.coda_weights = blake2b(repr((source, flags)).encode(), digest_size=8).hexdigest()
    for req in scheduler.waiting_queue:
        _mark(scheduler, req)


def _mark(scheduler: Scheduler, req: Request, *_: object, **__: object) -> None:
    name = getattr(scheduler, "coda_weights", None)
    if name and (scheduler.enable_hicache_storage or scheduler.enable_lmcache):
        own_key = (req.extra_key or "").removesuffix(getattr(req, "coda_mark", ""))
        req.coda_mark = _MARK + name
        req.extra_key = own_key + req.coda_mark
