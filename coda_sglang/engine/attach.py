"""Joins Coda to a scheduler. Only a scheduler process that runs Coda imports this."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from sglang.srt.managers.io_struct import SetInternalStateReqOutput
from sglang.srt.runtime_context import get_observability, get_parallel

from coda_sglang.config import (
    ACTION_KEY,
    POLICY_NAME,
    QUEUED,
    UNSTARTED,
    StartupError,
    live_changes,
)
from coda_sglang.engine import compat, patches
from coda_sglang.engine.attention.selector import selector_of
from coda_sglang.engine.contract import BatchPlan, Request, Scheduler
from coda_sglang.engine.faults import FAULTS
from coda_sglang.engine.observe.counters import Counters
from coda_sglang.engine.observe.metrics import NoMetrics, WorkerMetrics
from coda_sglang.engine.scheduler import actions, disk, weights, write_back
from coda_sglang.engine.scheduler.assembly import assemble
from coda_sglang.engine.scheduler.clock import CLOCK, is_group_leader
from coda_sglang.engine.scheduler.outlook import log_on_leader
from coda_sglang.engine.scheduler.rankers import Rankers
from coda_sglang.engine.scheduler.refusals import past_queue_limit
from coda_sglang.engine.scheduler.supervisor import Supervisor
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.engine.split import decode, prefill
from coda_sglang.engine.startup import validation
from coda_sglang.engine.startup.arguments import config_of
from coda_sglang.engine.startup.deployment import costs_of
from coda_sglang.engine.status import queue
from coda_sglang.engine.status import worker as status
from coda_sglang.http.queue import Action

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import (
        GetInternalStateReq,
        GetInternalStateReqOutput,
        SetInternalStateReq,
    )
    from sglang.srt.server_args import ServerArgs

_WORKERS = {None: Worker, "prefill": prefill.PrefillWorker, "decode": decode.DecodeWorker}


def install(server_args: ServerArgs) -> None:
    weights.install()
    disk.install()
    patches.install(
        {
            patches.POLICY: _start,
            patches.SERVING: _begin_serving,
            patches.CLOCK: CLOCK.wrap_broadcast,
            patches.QUEUED: _enqueue,
            patches.STEP: _plan_step,
            patches.PASS: lambda stock, scheduler, running: scheduler.coda.run_pass(stock, running),
            patches.ADDER: lambda stock, scheduler: scheduler.coda.adder_class(stock),
            patches.QUEUE_LIMIT: past_queue_limit,
            patches.FETCH: _fetch,
            patches.FLUSH: _forget_sessions,
            patches.STATUS: _add_status,
            patches.CHANGE: _change_settings,
        }
    )
    if server_args.pp_size > 1:
        patches.install({patches.RELAY: CLOCK.relay})
    if side := validation.admitting_side(server_args):
        patches.install({patches.PREFILL_STEP: _plan_step, patches.DECODE_STEP: _plan_step})
        prefill.install() if side == "prefill" else decode.install()


def _start(init_stock_policy: Callable[[Scheduler], None], scheduler: Scheduler) -> None:
    write_back.install()
    scheduler.coda_rankers = Rankers(scheduler, init_stock_policy)
    compat.check_model(scheduler)
    exports = is_group_leader() and get_observability().enable_metrics
    metrics = WorkerMetrics(partial(status.of_worker, scheduler)) if exports else NoMetrics()
    args = scheduler.server_args
    parts = scheduler, config_of(args), costs_of(scheduler), Counters(), metrics
    aside, kind = validation.why_not_admitting(args), _WORKERS[validation.admitting_side(args)]
    scheduler.coda = Supervisor(scheduler, partial(assemble, *parts, kind=kind), aside)
    if get_parallel().tp_rank == get_parallel().pp_rank == 0:
        status.log_startup(scheduler)


def _begin_serving(_scheduler: Scheduler) -> None:
    parallel = get_parallel()
    FAULTS.is_tolerant, FAULTS.has_other_ranks = True, parallel.tp_size * parallel.pp_size > 1


def _enqueue(_result: None, scheduler: Scheduler, req: Request, *_: object, **__: object) -> None:
    if compat.has_just_queued(scheduler, req):
        scheduler.coda.enqueue(req)


def _plan_step(
    stock: Callable[..., BatchPlan], scheduler: Scheduler, *args: object, **more: object
) -> BatchPlan:
    supervisor: Supervisor = scheduler.coda
    planned = supervisor.plan_step(partial(stock, scheduler, *args, **more))
    selector_of(scheduler).observe(planned.batch_to_run)
    return planned


def _fetch(
    fetch: Callable[..., object], scheduler: Scheduler, req: Request, *args: object
) -> object:
    return fetch(scheduler, req, *args) if scheduler.coda.lets_sglang_fetch(req) else None


def _forget_sessions(flushed: bool, scheduler: Scheduler, *_: object, **__: object) -> None:
    if flushed:
        scheduler.coda.call(scheduler.coda.worker.ledger.sessions.clear)
        scheduler.coda.call(scheduler.coda.worker.ledger.reclaim.clear)


def _add_status(
    output: GetInternalStateReqOutput, scheduler: Scheduler, request: GetInternalStateReq
) -> None:
    if request.rid is None:
        output.internal_state[POLICY_NAME] = FAULTS.call("status", status.of_worker, scheduler)
    elif request.rid == QUEUED:
        listing = FAULTS.call("status", queue.listing_of, scheduler)
        output.internal_state = {POLICY_NAME: msgspec.to_builtins(listing)}
    elif request.rid == UNSTARTED:
        waiting = compat.waiting_in(scheduler)
        output.internal_state = {POLICY_NAME: [req.rid for req in waiting if not req.output_ids]}
    else:
        output.internal_state = {POLICY_NAME: status.of_request(scheduler, request.rid)}


def _change_settings(
    stock: Callable[..., object], scheduler: Scheduler, request: SetInternalStateReq
) -> object:
    supervisor, given = scheduler.coda, request.server_args
    if given.keys() not in ({ACTION_KEY}, {POLICY_NAME}):
        return stock(scheduler, request)
    try:
        if ACTION_KEY in given:
            action = msgspec.convert(given[ACTION_KEY], Action)
            has_acted = supervisor.call(actions.act, supervisor.worker, action)
            return SetInternalStateReqOutput(updated=bool(has_acted))
        changes = live_changes(given[POLICY_NAME])
    except (StartupError, msgspec.ValidationError):
        return SetInternalStateReqOutput(updated=False)
    supervisor.change_settings(changes)
    listed = " ".join(f"{name}={value}" for name, value in changes.items())
    log_on_leader(f"Coda's settings were changed: {listed}.")
    return SetInternalStateReqOutput(updated=True)
