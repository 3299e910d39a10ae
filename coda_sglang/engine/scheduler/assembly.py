"""Builds a `Worker` from the settings, and reconfigures it when they change."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import msgspec
from sglang.srt.runtime_context import get_serving

from coda_sglang.config import CodaConfig
from coda_sglang.engine.contract import Scheduler
from coda_sglang.engine.observe.counters import Counters
from coda_sglang.engine.observe.metrics import Metrics
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.changes import Changes
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.engine.scheduler.ledger import Ledger
from coda_sglang.engine.scheduler.outlook import Outlook
from coda_sglang.engine.scheduler.prices import Prices
from coda_sglang.engine.scheduler.priorities import Priorities
from coda_sglang.engine.scheduler.ranks import pipeline_passes
from coda_sglang.engine.scheduler.reclaim import NoReclaim, Reclaim, ToolAwareReclaim
from coda_sglang.engine.scheduler.replies import ReplyReader
from coda_sglang.engine.scheduler.steps import StepTimer
from coda_sglang.engine.scheduler.storage import Fetcher
from coda_sglang.engine.scheduler.worker import Worker
from coda_sglang.engine.startup.modes import side_of
from coda_sglang.policy.admission.control import Control, NoControl
from coda_sglang.policy.admission.door import Door
from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.admission.rules import Rules, Target
from coda_sglang.policy.admission.traffic import Demand, Traffic
from coda_sglang.policy.cost import CostModel, DecodeCost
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
    kind: type[Worker] = Worker,
    order: TieredAging | None = None,
    fork_tokens: int = FORK_TOKENS,
) -> Worker:
    cache = CacheReader.of(scheduler)
    sessions = SessionTable(_REMEMBERED_CACHES * cache.capacity_tokens, fork_tokens)
    traffic = Traffic(
        costs[1], device_tokens=cache.device_tokens, request_slots=scheduler.max_running_requests
    )
    reclaim: Reclaim = NoReclaim(cache.lru_limitation or "--coda-reclaim is lru")
    if config.reclaim == "tool-aware" and cache.lru_limitation is None:
        reclaim = ToolAwareReclaim(sessions, cache)
    replies = ReplyReader(scheduler.tokenizer, get_serving().tool_call_parser)
    sign = -1 if scheduler.schedule_low_priority_values_first else 1
    priorities = Priorities(sign, scheduler.enable_priority_scheduling)
    changes = Changes(scheduler, cache)
    ledger = Ledger(
        sessions,
        replies,
        traffic,
        _target(config),
        reclaim,
        counters,
        priorities,
        cache.page_size,
        # A split server's forecast covers only its own half of the wait.
        may_refuse=not side_of(scheduler.server_args),
    )
    worker = kind(
        scheduler,
        config,
        cache,
        Prices(costs[0], cache, changes, scheduler.chunked_prefill_size),
        changes,
        ledger,
        StepTimer(traffic, cache.tree_cache.protected_size, pipeline_passes()),
        order or TieredAging(config.tau_ms, config.max_wait_ms),
        NoControl(),
        Fetcher(),
        Outlook(ledger),
        metrics,
    )
    configure(worker, {})
    return worker


def configure(worker: Worker, changes: Mapping[str, object]) -> None:
    """Applies `changes` to the worker's settings, and updates the parts that depend on them."""
    ledger, has_storage = worker.ledger, worker.scheduler.enable_hicache_storage
    worker.given = msgspec.structs.replace(worker.given, **changes)
    config = worker.config = worker.given.resolved(has_storage)
    task_unit_ms = math.inf
    if config.enabled and config.overload == "auto":
        if not worker.overload.is_on:
            worker.overload = Control(_rules(config), _door(worker))
        worker.overload.rules = worker.adapt_rules(_rules(config))
        task_unit_ms = _target(config).allowance_ms(0, 0)
    else:
        worker.overload = NoControl()
        ledger.unpark(CLOCK.now_ms)
    if type(fetcher := worker.new_fetcher()) is not type(worker.fetcher):
        former, worker.fetcher = worker.fetcher, fetcher
        former.hand_back(ledger.waiting)
    worker.order = replace(worker.order, task_unit_ms=task_unit_ms)
    ledger.configure(_target(config), CLOCK.now_ms, config.enabled, worker.fetcher.is_on)
    worker.changes.decide_again()


def _target(config: CodaConfig) -> Target:
    return Target(
        config.target_base_s * 1e3, 1e3 / config.target_prefill_tps, config.target_token_ms
    )


def _rules(config: CodaConfig) -> Rules:
    return Rules(_target(config), (config.max_park_s or math.inf) * 1e3, config.park_budget)


def _door(worker: Worker) -> Door:
    ledger, cache = worker.ledger, worker.cache
    return Door(
        ledger.traffic,
        ledger.sessions,
        Demand(cache.capacity_states, 0 if cache.tree_cache.disable else cache.capacity_tokens),
        worker.prices.prefill_ms,
        has_store=worker.scheduler.enable_hicache_storage,
    )
