"""Keeps the KV of earlier weights from coming back from storage after a weight update.

A store's keys name the tokens, and not the weights. Emptying it would not do, since other servers
may share it. So after an update, requests go into a cache namespace of their own.
"""

from __future__ import annotations

from coda_sglang.engine import patches
from coda_sglang.engine.contract import Request, Scheduler, WeightUpdater
from coda_sglang.engine.scheduler.clock import CLOCK

_MARK = "|coda-weights="


def install() -> None:
    patches.install(
        {
            patches.WEIGHTS: _note_update,
            patches.WEIGHTS_SENT: _note_update,
            patches.QUEUEING: _mark,
        }
    )


def _note_update(_result: object, updater: WeightUpdater, *_: object, **__: object) -> None:
    # The ranks share this clock. A count, or the caller's version, would repeat after a restart.
    updater.scheduler.coda_weights = f"{CLOCK.now_ms:.6f}"
    for req in updater.scheduler.waiting_queue:
        _mark(updater.scheduler, req)


def _mark(scheduler: Scheduler, req: Request, *_: object, **__: object) -> None:
    weights = getattr(scheduler, "coda_weights", None)
    if weights is not None and scheduler.enable_hicache_storage:
        req.extra_key = (req.extra_key or "").partition(_MARK)[0] + _MARK + weights
