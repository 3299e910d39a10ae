"""Which waiting requests' LoRA adapters have a place beside those in use."""

from __future__ import annotations

from collections.abc import Iterable

from coda_sglang.engine.contract import Request, Scheduler


def mark_adapters(
    scheduler: Scheduler, running: Iterable[Request], waiting: Iterable[Request]
) -> None:
    if scheduler.enable_lora:
        in_use = {req.lora_id for req in running}
        can_load = scheduler.tp_worker.model_runner.lora_manager.validate_lora_batch
        for req in waiting:
            req.coda.has_adapter = req.lora_id in in_use or can_load(in_use | {req.lora_id})
