"""Which waiting requests' LoRA adapters cannot be loaded beside those in use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from coda_sglang.engine.contract import Request, Scheduler

T = TypeVar("T")


def without_adapter(
    scheduler: Scheduler, running: Iterable[Request], waiting: Mapping[T, Request]
) -> set[T]:
    if not scheduler.enable_lora:
        return set()
    in_use = {req.lora_id for req in running}
    can_load = scheduler.tp_worker.model_runner.lora_manager.validate_lora_batch
    return {
        key
        for key, req in waiting.items()
        if req.lora_id not in in_use and not can_load(in_use | {req.lora_id})
    }
