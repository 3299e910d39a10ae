"""What Coda reports: the start-up log, `GET /coda/status` and `Engine.get_server_info()`."""

from __future__ import annotations

import logging
from collections import Counter
from operator import itemgetter
from typing import Any

import msgspec
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_exec, get_parallel

from coda_sglang.engine.attention.selector import selector_of
from coda_sglang.engine.faults import FAULTS
from coda_sglang.engine.patches import Hook
from coda_sglang.engine.startup.deployment import device_name
from coda_sglang.engine.startup.validation import why_not_routing
from coda_sglang.policy.sessions.tool_calls import UNKNOWN

logger = logging.getLogger(__name__)

KEY = "coda"
_ROUTE = "/coda/status"
_MOST_TOOLS_SHOWN = 32


def _features(scheduler: Any) -> dict[str, dict[str, Any]]:
    tiers = {
        "device": not scheduler.tree_cache.disable,
        "host": scheduler.enable_hierarchical_cache,
        "storage": scheduler.enable_hicache_storage,
    }
    worker, attention = scheduler.coda, selector_of(scheduler)
    reclaim_off = worker.admission.cache.lru_limitation or "--coda-reclaim is lru"
    # The other two decisions follow requests through admission.
    aside = scheduler.coda_supervisor.reason_off
    return {
        "admission": _feature(
            aside,
            cost_model="estimated" if worker.config.profile is None else "measured",
            profile=worker.config.profile,
            tiers=[tier for tier, present in tiers.items() if present],
        ),
        "reclaim": _feature(
            aside if worker.reclaimer else reclaim_off, limitation=worker.replies.limitation
        ),
        "overload": _feature(aside if worker.overload else "--coda-overload is off"),
        "attention": _feature(attention.reason_off, paths=attention.planner.paths()),
        "routing": _feature(why_not_routing(scheduler.server_args)),
    }


def _feature(reason_off: str | None, **details: Any) -> dict[str, Any]:
    return {"enabled": reason_off is None, "reason": reason_off, **details}


def log_startup(scheduler: Any) -> None:
    admission = scheduler.coda.admission
    logger.info("Coda settings: %s", msgspec.to_builtins(admission.config))
    for name, feature in _features(scheduler).items():
        state = "on" if feature["enabled"] else f"off: {feature['reason']}"
        if feature["enabled"] and feature.get("limitation"):
            state += f", but {feature['limitation']}"
        logger.info("Coda %s is %s.", name, state)
    source = f"measured, in {admission.config.profile}"
    if admission.config.profile is None:
        device = device_name(scheduler)
        source = f"estimated from the model's shape and the device ({device}), not measured"
    logger.info(
        "Coda's costs are %s: "
        "for 1,000 tokens, %.1f ms to prefill and %.1f ms to restore from host memory.",
        source,
        admission.costs.prefill_ms(1000, 0),
        admission.costs.restore(1000),
    )
    if admission.cache.has_states:
        _advise_on_states()
    if not scheduler.enable_hierarchical_cache:
        logger.warning(
            "Coda works without HiCache, but evicted sessions must then be recomputed. "
            "Add --enable-hierarchical-cache to restore them from host memory instead."
        )


def _advise_on_states() -> None:
    mamba = get_exec().mamba
    flags = [] if mamba.enable_mamba_extra_buffer else ["--mamba-radix-cache-strategy extra_buffer"]
    if mamba.hybrid_cache_checkpoints_level < 3:
        flags.append("--hybrid-cache-checkpoints-level 3")
    if flags:
        logger.warning(
            "This model reuses its cache only up to a saved state, and saves one at the end of "
            "each reply. A turn that drops or rewrites that reply, as agents do with reasoning, "
            "is computed again from the start. Add %s to save states along the prompt too.",
            " and ".join(flags),
        )


def of_worker(scheduler: Any) -> dict[str, Any]:
    """It runs on one rank alone, so it changes nothing, not even for a request that has ended."""
    coda, queued = scheduler.coda, set(scheduler.waiting_queue)
    now_ms = coda.clock.now_ms
    waiting = [ticket for ticket, req in coda.waiting.items() if req in queued]
    parked_ms = [now_ms - ticket.ready_ms for ticket in waiting if ticket.is_parked]
    idle = (session.waits_on or UNKNOWN for session in coda.sessions if not session.open_requests)
    worker = {
        "dp_rank": get_parallel().dp_rank or 0,
        "waiting": len(scheduler.waiting_queue),
        "running": sum(not req.finished() for req in coda.running.values()),
        "tracked_requests": len(coda.waiting) + len(coda.running),
        "oldest_wait_ms": max((now_ms - ticket.ready_ms for ticket in waiting), default=0.0),
        "overloaded": coda.working_set.engaged,
        "load": coda.working_set.average_load,
        "tokens_per_step": coda.working_set.tokens_per_step,
        "parked": len(parked_ms),
        "longest_parked_ms": max(parked_ms, default=0.0),
        "sessions": len(coda.sessions),
        "idle_sessions": dict(Counter(idle).most_common(_MOST_TOOLS_SHOWN)),
        "tool_returns": dict(Counter(coda.sessions.idle.samples()).most_common(_MOST_TOOLS_SHOWN)),
        "reclaims": dict(coda.reclaimer.reclaims) if coda.reclaimer else {},
        "faults": dict(FAULTS.counts),
        "last_faults": dict(FAULTS.last),
        **msgspec.structs.asdict(coda.counters),
        **selector_of(scheduler).iterations(),
    }
    settings = msgspec.to_builtins(coda.config)
    return {"settings": settings, "features": _features(scheduler), "worker": worker}


def _of_server(internal_states: list[dict[str, Any]]) -> dict[str, Any]:
    reports = [state[KEY] for state in internal_states]
    if None in reports:
        raise RuntimeError("Coda could not report on a worker. The server's log has the cause.")
    return {
        "settings": reports[0]["settings"],
        "features": reports[0]["features"],
        # Workers answer in no fixed order.
        "workers": sorted((report["worker"] for report in reports), key=itemgetter("dp_rank")),
    }


def add_route() -> None:
    """SGLang's API-key middleware covers the whole app, and so this route too."""
    from sglang.srt.entrypoints import http_server

    async def coda_status() -> dict[str, Any]:
        tokenizer_manager = http_server.get_global_state().tokenizer_manager
        return _of_server(await tokenizer_manager.get_internal_state())

    if all(getattr(route, "path", None) != _ROUTE for route in http_server.app.routes):
        http_server.app.add_api_route(_ROUTE, coda_status, response_model=None)


def _add_to_engine_info(info: dict[str, Any], _engine: Any) -> None:
    # The same process may go on to start an Engine with another policy.
    if KEY in info["internal_states"][0]:
        info[KEY] = _of_server(info["internal_states"])


ENGINE_INFO_HOOK = Hook(
    "entrypoints.engine.Engine.get_server_info", HookType.AFTER, _add_to_engine_info
)
