"""Puts the gateway and the replicas together as Serve deployments."""

from __future__ import annotations

import hashlib
from importlib.metadata import version
from typing import Any

import msgspec
from ray import serve

from coda_sglang.fleet.config import FleetConfig
from coda_sglang.fleet.gateway import Gateway
from coda_sglang.fleet.replica import Replica
from coda_sglang.fleet.request_router import router_config

_COMMON = {
    # Serve would queue requests above its limit, out of sight of Coda's admission.
    "max_ongoing_requests": 1_000_000,
    # A replica that is being removed first serves what it has, parked requests included.
    "graceful_shutdown_timeout_s": 900,
    "health_check_period_s": 2,
    # Serve's proxy and SGLang each log the request already.
    "logging_config": {"enable_access_log": False},
}
# Nothing in either deployment blocks its event loop, so Serve's extra threads only add latency.
_ONE_EVENT_LOOP = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}
_LARGE_BODIES = {
    # Above 100 KB, Ray would pass a body through the object stores of both nodes.
    "RAY_max_direct_call_object_size": str(8 << 20),
    # Without these, glibc would map fresh pages for every copy of a large body.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def application(config: FleetConfig, *, routes_by_coda: bool = True) -> Any:
    """Without `routes_by_coda`, the fleet uses Serve's default router, as a benchmark baseline."""
    routing = {"request_router_config": router_config(config.coda())} if routes_by_coda else {}
    replicas = _bind(
        Replica,
        config.replica_keywords,
        num_replicas=config.replicas,
        ray_actor_options={
            "num_cpus": config.cpus_per_replica,
            "num_gpus": config.gpus_per_replica,
            "runtime_env": {"env_vars": _ONE_EVENT_LOOP},
        },
        **routing,
    )
    return _bind(
        Gateway,
        config.gateway_settings,
        replicas,
        num_replicas=config.gateways,
        ray_actor_options={
            "num_cpus": 0,
            "runtime_env": {"env_vars": _ONE_EVENT_LOOP | _LARGE_BODIES},
        },
    )


def _bind(actor: type, settings: object, *children: Any, **options: Any) -> Any:
    # With no version, Serve restarts every replica at each `serve.run`, even to add one.
    identity = msgspec.json.encode([version("coda-sglang"), settings], order="sorted")
    deployment = serve.deployment(actor).options(
        version=hashlib.sha256(identity).hexdigest()[:16], _internal=True, **_COMMON, **options
    )
    return deployment.bind(settings, *children)
