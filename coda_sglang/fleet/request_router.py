"""Coda's router as a Serve request router. No other file uses that API, which is alpha."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from typing import Any

import msgspec
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from coda_sglang.config import CodaConfig
from coda_sglang.fleet.messages import SNAPSHOT_KEY, HttpRequest
from coda_sglang.policy.routing.router import Router
from coda_sglang.policy.routing.rule import CodaRouting
from coda_sglang.policy.routing.telemetry import Snapshot

# Serve's controller collects routing stats, and its loop runs no more often than this.
_STATS_PERIOD_S = 0.1


def router_config(config: CodaConfig) -> RequestRouterConfig:
    return RequestRouterConfig(
        request_router_class=f"{__name__}.{CodaRequestRouter.__name__}",
        request_router_kwargs={"max_load": config.route_max_load, "min_hit": config.route_min_hit},
        request_routing_stats_period_s=_STATS_PERIOD_S,
    )


class CodaRequestRouter(RequestRouter):
    """Serve calls it from one event loop, so a decision reads one version of each snapshot."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._router = Router(CodaRouting())
        # Both maps are keyed by replica id. The router knows a replica by its number.
        self._numbers = defaultdict[Any, int](itertools.count().__next__)
        self._snapshots: dict[Any, bytes] = {}

    def initialize_state(self, **bounds: float) -> None:
        self._router.rule = CodaRouting.of(bounds["max_load"], bounds["min_hit"])

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        """Serve calls this when a replica comes or goes, and when any one's stats change."""
        for gone in self._numbers.keys() - {replica.replica_id for replica in replicas}:
            self._router.forget(self._numbers.pop(gone))
            self._snapshots.pop(gone, None)
        for replica in replicas:
            number = self._numbers[replica.replica_id]
            encoded = replica.routing_stats.get(SNAPSHOT_KEY)
            # Serve repeats a silent replica's last stats, which must not count as a new report.
            if encoded is not None and encoded != self._snapshots.get(replica.replica_id):
                self._snapshots[replica.replica_id] = encoded
                snapshot = msgspec.msgpack.decode(encoded, type=Snapshot)
                self._router.update(msgspec.structs.replace(snapshot, worker=number), _now_ms())
        super().update_replicas(replicas)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        # If the chosen replica does not answer, Serve should pause before it asks again.
        pending_request.routing_context.should_backoff = True
        forwarded: HttpRequest = pending_request.args[0]
        if forwarded.prompt is None:
            return [candidate_replicas]
        numbered = {self._numbers[r.replica_id]: r for r in candidate_replicas}
        length, hashes, _ = forwarded.prompt
        decision = self._router.route_hashed(
            forwarded.rid, length, hashes, numbered, _now_ms(), client_id=forwarded.client_id
        )
        return [[numbered[decision.worker]]]


def _now_ms() -> float:
    return time.monotonic() * 1e3
