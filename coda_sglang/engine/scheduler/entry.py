"""Every patch of SGLang's scheduler. Only a scheduler process that runs Coda imports this."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_observability, get_parallel, get_serving

from coda_sglang.config import POLICY_NAME, CodaConfig
from coda_sglang.engine import compat
from coda_sglang.engine.faults import FAULTS
from coda_sglang.engine.observe import status
from coda_sglang.engine.observe.metrics import WorkerMetrics
from coda_sglang.engine.patches import Hook
from coda_sglang.engine.routing.dispatch import is_group_leader
from coda_sglang.engine.scheduler.adder import adder_class_for
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.engine.scheduler.replies import ReplyReader
from coda_sglang.engine.scheduler.supervisor import Supervisor
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.engine.startup import validation
from coda_sglang.engine.startup.arguments import config_of
from coda_sglang.engine.startup.deployment import costs_of
from coda_sglang.policy.cost import CostModel, DecodeCost


def new_worker(scheduler: Any, config: CodaConfig, costs: tuple[CostModel, DecodeCost]) -> Worker:
    cache = CacheReader.of(scheduler)
    replies = ReplyReader(scheduler.tokenizer, get_serving().tool_call_parser)
    return Worker(
        config, costs, cache, replies, CLOCK, request_slots=scheduler.max_running_requests
    )


def _init_policy(init_stock_policy: Callable[[Any], None], scheduler: Any) -> None:
    scheduler.coda = None
    if scheduler.schedule_policy != POLICY_NAME:
        init_stock_policy(scheduler)
        return
    scheduler.schedule_policy = "fcfs"
    try:
        init_stock_policy(scheduler)
    finally:
        scheduler.schedule_policy = POLICY_NAME
    compat.check_model(scheduler)
    compat.disable_stock_ranking(scheduler)
    build = partial(new_worker, scheduler, config_of(scheduler.server_args), costs_of(scheduler))
    aside = validation.why_not_admitting(scheduler.server_args)
    scheduler.coda, scheduler.coda_supervisor = build(), Supervisor(scheduler, build, aside)
    scheduler.coda_adder_class = adder_class_for(scheduler)
    if get_parallel().tp_rank == 0:
        status.log_startup(scheduler)
    if is_group_leader() and get_observability().enable_metrics:
        scheduler.coda.metrics = WorkerMetrics(partial(status.of_worker, scheduler))


def _begin_serving(_scheduler: Any) -> None:
    FAULTS.is_tolerant = get_parallel().tp_size == 1


def _enqueue(_result: None, scheduler: Any, req: Any, *_: Any, **__: Any) -> None:
    queue = scheduler.waiting_queue
    # SGLang may have refused it instead.
    if scheduler.coda is not None and len(queue) and queue[-1] is req:
        scheduler.coda_supervisor.call(scheduler.coda.enqueue, req)


def _queue_limit(is_refused: Callable[..., bool], scheduler: Any, req: Any) -> bool:
    limit = scheduler.max_queued_requests
    if scheduler.coda is not None and limit is not None:
        allowance = scheduler.coda_supervisor.call(scheduler.coda.queue_allowance, req)
        scheduler.max_queued_requests += allowance or 0
    try:
        return is_refused(scheduler, req)
    finally:
        scheduler.max_queued_requests = limit


def _forget_sessions(flushed: bool, scheduler: Any, *_: Any, **__: Any) -> None:
    if flushed and scheduler.coda is not None:
        scheduler.coda_supervisor.call(scheduler.coda.forget_sessions)


def _adder_class(stock_class: type, scheduler: Any) -> Any:
    is_stock = scheduler.coda is None or scheduler.coda_supervisor.reason_off
    return stock_class if is_stock else scheduler.coda_adder_class


def _prefill_pass(run_pass: Callable[..., Any], scheduler: Any, running_batch: Any) -> Any:
    if scheduler.coda is None:
        return run_pass(scheduler, running_batch)
    supervisor, resumed = scheduler.coda_supervisor, scheduler.chunked_req
    supervisor.before_pass(running_batch)
    supervisor.call(_begin_step, scheduler, running_batch)
    plan = run_pass(scheduler, running_batch)
    worker = scheduler.coda
    if plan.batch_to_run is not None:
        supervisor.call(worker.record, plan.batch_to_run, resumed)
    if worker.metrics is not None:
        FAULTS.call("metrics", worker.metrics.refresh, CLOCK.now_ms)
    return plan


def _begin_step(scheduler: Any, running_batch: Any) -> None:
    worker, resumed, last_batch = scheduler.coda, scheduler.chunked_req, scheduler.last_batch
    after_decode = (
        last_batch is not None
        and last_batch.forward_mode.is_decode()
        # An attention group's step lasts as long as any other group's prefill.
        and not last_batch.is_extend_in_batch
    )
    worker.begin_step(scheduler.waiting_queue, scheduler.forward_ct, after_decode=after_decode)
    if waiting := len(scheduler.waiting_queue):
        # SGLang skips the pass while this latch is set. Coda holds it for as long as nothing
        # changes, where SGLang would hold it until a running request ends.
        changed = worker.admission.needs_decision(waiting, len(running_batch.reqs))
        running_batch.batch_is_full = not changed and resumed is None
    else:
        running_batch.batch_is_full = False


def _add_status(output: Any, scheduler: Any, _request: Any) -> None:
    if scheduler.coda is not None:
        output.internal_state[status.KEY] = FAULTS.call("status", status.of_worker, scheduler)


_SCHEDULER = "managers.scheduler.Scheduler"
_RECEIVER = "managers.scheduler_components.request_receiver.SchedulerRequestReceiver"

HOOKS = (
    # SGLang has no registry of schedule policies, and refuses a name it does not know.
    Hook(f"{_SCHEDULER}.{compat.POLICY_INITIALIZER}", HookType.AROUND, _init_policy),
    Hook(f"{_SCHEDULER}.run_event_loop", HookType.BEFORE, _begin_serving),
    # Its own ready time is rank-local, and starts again after a retraction.
    Hook(f"{_SCHEDULER}._add_request_to_queue", HookType.AFTER, _enqueue),
    Hook(f"{_RECEIVER}._broadcast_reqs_across_ranks", HookType.AROUND, CLOCK.ride_broadcast),
    # Its loop stops at the first request that does not fit...
    Hook(f"{_SCHEDULER}.get_prefill_adder_class", HookType.AFTER, _adder_class),
    # ...and then admits nobody until a running request ends.
    Hook(f"{_SCHEDULER}.get_new_batch_prefill", HookType.AROUND, _prefill_pass),
    # Parked requests stay in its queue, and would use up --max-queued-requests.
    Hook(f"{_SCHEDULER}._abort_on_queued_limit", HookType.AROUND, _queue_limit),
    Hook(f"{_SCHEDULER}.flush_cache", HookType.AFTER, _forget_sessions),
    Hook(f"{_SCHEDULER}.get_internal_state", HookType.AFTER, _add_status),
)
