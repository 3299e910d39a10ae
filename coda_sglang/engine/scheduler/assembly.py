"""Chooses a worker's parts from its settings, and joins them."""

from __future__ import annotations

import math
from functools import partial

from sglang.srt.runtime_context import get_serving

from coda_sglang.config import CodaConfig
from coda_sglang.engine.contract import Scheduler
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.changes import Changes
from coda_sglang.engine.scheduler.counters import Counters
from coda_sglang.engine.scheduler.ledger import Ledger
from coda_sglang.engine.scheduler.prices import Prices
from coda_sglang.engine.scheduler.reclaim import NoReclaim, Reclaim, ToolAwareReclaim
from coda_sglang.engine.scheduler.replies import ReplyReader
from coda_sglang.engine.scheduler.steps import StepTimer
from coda_sglang.engine.scheduler.storage import Fetcher, JustInTime, NoFetcher
from coda_sglang.engine.scheduler.worker import Metrics, Worker
from coda_sglang.policy.admission.order import Order, TieredAging
from coda_sglang.policy.cost import CostModel, DecodeCost
from coda_sglang.policy.overload.control import NoControl, OverloadControl
from coda_sglang.policy.overload.gauge import Gauge
from coda_sglang.policy.overload.pacing import Pacing
from coda_sglang.policy.overload.target import Target
from coda_sglang.policy.overload.traffic import Demand, Traffic
from coda_sglang.policy.sessions.continuation import FORK_TOKENS
from coda_sglang.policy.sessions.table import SessionTable

# Sessions are remembered for this many times the tokens that the cache holds.
_REMEMBERED_CACHES = 4


def assemble(
    scheduler: Scheduler,
    config: CodaConfig,
    costs: tuple[CostModel, DecodeCost],
    counters: Counters,
    metrics: Metrics,
    *,
    order: Order | None = None,
    fork_tokens: int = FORK_TOKENS,
) -> Worker:
    has_storage = scheduler.enable_hicache_storage
    config, cache = config.resolved(has_storage), CacheReader.of(scheduler)
    sessions = SessionTable(_REMEMBERED_CACHES * cache.capacity_tokens, fork_tokens)
    traffic = Traffic(
        costs[1], device_tokens=cache.device_tokens, request_slots=scheduler.max_running_requests
    )
    prices = Prices(costs[0], cache, scheduler.chunked_prefill_size)
    overload: OverloadControl = NoControl()
    fetcher: Fetcher = NoFetcher()
    if config.overload == "auto":
        overload = _pacing(config, prices, traffic, cache, has_storage)
        if has_storage:
            fetcher = JustInTime(scheduler, cache, prices)
    reclaim: Reclaim = NoReclaim(cache.lru_limitation or "--coda-reclaim is lru")
    if config.reclaim == "tool-aware" and cache.lru_limitation is None:
        reclaim = ToolAwareReclaim(sessions, cache)
    replies = ReplyReader(scheduler.tokenizer, get_serving().tool_call_parser)
    sign = -1 if scheduler.schedule_low_priority_values_first else 1
    sign *= scheduler.enable_priority_scheduling
    return Worker(
        scheduler,
        config,
        cache,
        prices,
        Changes(cache),
        Ledger(
            sessions,
            replies,
            traffic,
            _target(config),
            overload,
            reclaim,
            counters,
            fetcher.is_on,
            sign,
        ),
        StepTimer(scheduler, traffic),
        order or TieredAging(config.tau_ms, config.max_wait_ms),
        overload,
        reclaim,
        fetcher,
        metrics,
    )


def _target(config: CodaConfig) -> Target:
    return Target(
        config.target_base_s * 1e3, 1e3 / config.target_prefill_tps, config.target_token_ms
    )


def _pacing(
    config: CodaConfig, prices: Prices, traffic: Traffic, cache: CacheReader, has_storage: bool
) -> Pacing:
    return Pacing(
        _target(config),
        (config.max_park_s or math.inf) * 1e3,
        traffic,
        Gauge(
            traffic, config.target_token_ms, Demand(cache.capacity_states, cache.capacity_tokens)
        ),
        partial(prices.refill_ms, has_storage=has_storage),
    )
