"""What Coda reports: the start-up log, `GET /coda/status` and `Engine.get_server_info()`."""

from __future__ import annotations

import logging
from operator import itemgetter
from typing import Any

import msgspec
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_parallel

from coda_sglang.engine.deployment import device_name
from coda_sglang.engine.hooks import Hook

logger = logging.getLogger(__name__)

KEY = "coda"
_ROUTE = "/coda/status"
_NOT_BUILT = "this version of Coda does not have it"


def _features(scheduler: Any) -> dict[str, dict[str, Any]]:
    tiers = {
        "device": not scheduler.tree_cache.disable,
        "host": scheduler.enable_hierarchical_cache,
        "storage": scheduler.enable_hicache_storage,
    }
    admission = {
        "enabled": True,
        "reason": None,
        "cost_model": "estimated",
        "tiers": [tier for tier, present in tiers.items() if present],
    }
    missing = ("reclaim", "overload", "attention", "routing")
    return {"admission": admission} | {
        name: {"enabled": False, "reason": _NOT_BUILT} for name in missing
    }


def log_startup(scheduler: Any) -> None:
    admission = scheduler.coda
    logger.info("Coda settings: %s", msgspec.to_builtins(admission.config))
    for name, feature in _features(scheduler).items():
        state = "on" if feature["enabled"] else f"off: {feature['reason']}"
        logger.info("Coda %s is %s.", name, state)
    logger.info(
        "Coda's costs are estimated from the model's shape and the device (%s), not measured: "
        "for 1,000 tokens, %.1f ms to prefill and %.1f ms to restore from host memory.",
        device_name(scheduler),
        admission.costs.prefill_ms(1000, 0),
        admission.costs.restore(1000),
    )
    if not scheduler.enable_hierarchical_cache:
        logger.warning(
            "Coda works without HiCache, but evicted sessions must then be recomputed. "
            "Add --enable-hierarchical-cache to restore them from host memory instead."
        )


def of_worker(scheduler: Any) -> dict[str, Any]:
    admission, waiting = scheduler.coda, list(scheduler.waiting_queue)
    started = [*scheduler.running_batch.reqs, scheduler.chunked_req]
    if scheduler.last_batch is not None:
        started += scheduler.last_batch.reqs
    running = {req for req in started if req is not None and not req.finished()} - set(waiting)
    now_ms = admission.clock.now_ms
    worker = {
        "dp_rank": get_parallel().dp_rank or 0,
        "waiting": len(waiting),
        "running": len(running),
        "tracked_requests": sum(hasattr(req, "coda") for req in (*waiting, *running)),
        "oldest_wait_ms": max((now_ms - req.coda.ready_ms for req in waiting), default=0.0),
        **msgspec.structs.asdict(admission.counters),
        # Attention always runs as one launch.
        "cohort_iterations": 0,
    }
    settings = msgspec.to_builtins(admission.config)
    return {"settings": settings, "features": _features(scheduler), "worker": worker}


def _of_server(internal_states: list[dict[str, Any]]) -> dict[str, Any]:
    reports = [state[KEY] for state in internal_states]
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
