"""What one worker reports: its part of the status, and the start-up log."""

from __future__ import annotations

import logging
from collections import Counter

import msgspec
from sglang.srt.runtime_context import get_parallel

from coda_sglang.engine import compat
from coda_sglang.engine.attention.selector import selector_of
from coda_sglang.engine.contract import Scheduler
from coda_sglang.engine.faults import FAULTS
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.engine.startup.deployment import device_name
from coda_sglang.engine.startup.modes import side_of
from coda_sglang.engine.startup.validation import why_not_routing
from coda_sglang.engine.status.advice import warnings_for
from coda_sglang.policy.sessions.tool_calls import UNKNOWN

logger = logging.getLogger(__name__)

_MOST_TOOLS_SHOWN = 32
_UNPRICED = "LMCache's hits are not priced, so they count as prompts to compute"
_OVERLOAD_OFF = "--coda-overload is off"


def _features(scheduler: Scheduler) -> dict[str, dict[str, object]]:
    tiers = {
        "device": not scheduler.tree_cache.disable,
        "host": scheduler.enable_hierarchical_cache,
        "storage": scheduler.enable_hicache_storage,
    }
    worker: Worker = scheduler.coda.worker
    attention = selector_of(scheduler)
    is_prefill = side_of(scheduler.server_args) == "prefill"
    no_steps = "a prefill server runs no decode step" if is_prefill else None
    # Reclaim and overload control depend on admission, so they are off whenever it is.
    admission_off = scheduler.coda.why_not_ordering
    return {
        "admission": _feature(
            admission_off,
            cost_model="estimated" if worker.config.profile is None else "measured",
            profile=worker.config.profile,
            device=device_name(scheduler),
            limitation=_UNPRICED if scheduler.enable_lmcache else None,
            tiers=[tier for tier, present in tiers.items() if present],
        ),
        "reclaim": _feature(
            worker.ledger.reclaim.reason_off or admission_off,
            limitation=worker.ledger.replies.limitation,
        ),
        "overload": _feature(admission_off or (None if worker.overload.is_on else _OVERLOAD_OFF)),
        "attention": _feature(
            no_steps or attention.reason_off,
            paths=attention.planner.paths(),
            limitation=attention.limitation,
        ),
        "routing": _feature(
            why_not_routing(scheduler.server_args)
            or (None if worker.config.enabled else admission_off)
        ),
    }


def _feature(reason_off: str | None, **details: object) -> dict[str, object]:
    return {"enabled": reason_off is None, "reason": reason_off, **details}


def log_startup(scheduler: Scheduler) -> None:
    worker: Worker = scheduler.coda.worker
    logger.info("Coda settings: %s", msgspec.to_builtins(worker.config))
    for name, feature in _features(scheduler).items():
        state = "on" if feature["enabled"] else f"off: {feature['reason']}"
        if feature["enabled"] and feature.get("limitation"):
            state += f", but {feature['limitation']}"
        logger.info("Coda %s is %s.", name, state)
    source = f"measured, in {worker.config.profile}"
    if worker.config.profile is None:
        device = device_name(scheduler)
        source = f"estimated from the model's shape and the device ({device}), not measured"
    logger.info(
        "Coda's costs are %s: "
        "for 1,000 tokens, %.1f ms to prefill and %.1f ms to restore from host memory.",
        source,
        worker.prices.costs.prefill_ms(1000, 0),
        worker.prices.costs.restore(1000),
    )
    for warning in warnings_for(scheduler):
        logger.warning(warning)


def of_worker(scheduler: Scheduler) -> dict[str, object]:
    """Returns the worker's status. Only one rank runs this, so ended requests stay tracked."""
    coda: Worker = scheduler.coda.worker
    ledger, queued, now_ms = coda.ledger, set(compat.waiting_in(scheduler)), CLOCK.now_ms
    waiting = [ticket for ticket, req in ledger.waiting.items() if req in queued]
    parked_ms = [now_ms - ticket.facts.ready_ms for ticket in waiting if ticket.state.is_parked]
    sessions = [session for session in ledger.sessions if not session.is_superseded]
    idle = (session.waits_on or UNKNOWN for session in sessions if not session.open_requests)
    running = sum(not compat.has_ended(req) for req in ledger.running.values())
    worker = {
        **_identity(scheduler),
        "waiting": len(queued),
        "running": running,
        "tracked_requests": len(ledger.waiting) + len(ledger.running),
        "oldest_wait_ms": max((now_ms - ticket.facts.ready_ms for ticket in waiting), default=0.0),
        "overloaded": bool(parked_ms),
        "load": ledger.traffic.average_load,
        "demand": coda.outlook.demand.workers,
        "cache_tokens": coda.cache.capacity_tokens,
        "tokens_per_step": ledger.traffic.tokens_per_step,
        "parked": len(parked_ms),
        "longest_parked_ms": max(parked_ms, default=0.0),
        "expected_wait_ms": coda.outlook.new_task_wait_ms(coda.order, coda.overload, now_ms),
        "sessions": len(sessions),
        "idle_sessions": dict(Counter(idle).most_common(_MOST_TOOLS_SHOWN)),
        "tool_returns": dict(
            Counter(ledger.sessions.idle.samples()).most_common(_MOST_TOOLS_SHOWN)
        ),
        "reclaims": dict(coda.ledger.reclaim.reclaims),
        "faults": dict(FAULTS.counts),
        "last_faults": dict(FAULTS.last),
        **msgspec.to_builtins(ledger.counters),
        **selector_of(scheduler).iterations(),
    }
    settings = msgspec.to_builtins(coda.config)
    return {"settings": settings, "features": _features(scheduler), "worker": worker}


def of_request(scheduler: Scheduler, rid: str) -> dict[str, object] | None:
    worker: Worker = scheduler.coda.worker
    log = worker.ledger.request_logs.find(rid, CLOCK.now_ms)
    return log and log | _identity(scheduler)


def _identity(scheduler: Scheduler) -> dict[str, object]:
    return {"dp_rank": get_parallel().dp_rank or 0, "side": side_of(scheduler.server_args)}
