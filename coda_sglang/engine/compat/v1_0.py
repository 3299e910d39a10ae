"""SGLang 1.0."""

from __future__ import annotations

from typing import Any

from sglang.srt.managers.scheduler_components import prefill_admission

POLICY_INITIALIZER = "init_schedule_planner"
AddReqResult: Any = prefill_admission.AddReqResult
Adder: Any = prefill_admission.PrefillAdder


def check_model(scheduler: Any) -> None:
    """Refuse a model whose cache Coda cannot drive on this line. Here there is none."""


def disable_stock_ranking(scheduler: Any) -> None:
    """Even `fcfs` matches the waiting queue now and then, which Coda's frontier already does."""
    scheduler.schedule_planner.calc_priority = lambda waiting, *_, **__: waiting


def reorder(waiting_queue: Any, reqs: list[Any]) -> None:
    waiting_queue.reorder(reqs)


def drop_match(scheduler: Any, req: Any) -> None:
    """Undo what the admission loop's match staged for a request that stays queued."""
    scheduler._drop_unadmitted_match(req)
