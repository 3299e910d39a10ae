"""Coda's router as a Serve request router. No other file uses that API, which is alpha."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass
from typing import Any

import msgspec
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from coda_sglang.config import CodaConfig
from coda_sglang.fleet.messages import SNAPSHOT_KEY, Call
from coda_sglang.policy.routing.router import Router
from coda_sglang.policy.routing.rule import CodaRouting
from coda_sglang.policy.routing.telemetry import Snapshot

# Serve's controller collects routing stats, and its loop turns no faster than this.
_STATS_PERIOD_S = 0.1


def router_config(config: CodaConfig) -> RequestRouterConfig:
    return RequestRouterConfig(
        request_router_class=f"{__name__}.{CodaRequestRouter.__name__}",
        request_router_kwargs={"max_load": config.route_max_load, "min_hit": config.route_min_hit},
        request_routing_stats_period_s=_STATS_PERIOD_S,
    )


@dataclass
class _Known:
    number: int
    snapshot: bytes | None = None


class CodaRequestRouter(RequestRouter):
    """Serve calls it from one event loop, so a decision reads one version of each snapshot."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._router = Router(CodaRouting())
        self._known: dict[Any, _Known] = {}
        self._numbers = itertools.count()

    def initialize_state(self, **bounds: float) -> None:
        self._router.rule = CodaRouting.of(bounds["max_load"], bounds["min_hit"])

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        """Serve calls this when a replica comes or goes, and when any one's stats change."""
        for gone in self._known.keys() - {replica.replica_id for replica in replicas}:
            self._router.forget(self._known.pop(gone).number)
        for replica in replicas:
            if replica.replica_id not in self._known:
                self._known[replica.replica_id] = _Known(next(self._numbers))
            known, encoded = (
                self._known[replica.replica_id],
                replica.routing_stats.get(SNAPSHOT_KEY),
            )
            # Serve repeats a silent replica's last stats, which must not pass for news.
            if encoded is not None and encoded != known.snapshot:
                known.snapshot = encoded
                snapshot = msgspec.msgpack.decode(encoded, type=Snapshot)
                self._router.update(
                    msgspec.structs.replace(snapshot, worker=known.number), _now_ms()
                )
        super().update_replicas(replicas)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        # If the choice does not answer, Serve should pause before it asks again.
        pending_request.routing_context.should_backoff = True
        call: Call = pending_request.args[0]
        if call.prompt is None:
            return [candidate_replicas]
        numbered = {self._known[r.replica_id].number: r for r in candidate_replicas}
        decision = self._router.route_hashed(
            call.rid,
            call.prompt.length,
            call.prompt.hashes,
            numbered,
            _now_ms(),
            None,
            call.client_id,
        )
        return [[numbered[decision.worker]]]


def _now_ms() -> float:
    return time.monotonic() * 1e3
