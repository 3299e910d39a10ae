"""Chooses a worker's parts from its settings, and joins them."""

from __future__ import annotations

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
from coda_sglang.engine.scheduler.worker import Metrics, Worker
from coda_sglang.policy.admission.order import Order, TieredAging
from coda_sglang.policy.cost import CostModel, DecodeCost
from coda_sglang.policy.overload.control import NoControl, OverloadControl
from coda_sglang.policy.overload.rotation import Rotation
from coda_sglang.policy.overload.traffic import Demand, Traffic
from coda_sglang.policy.overload.working_set import WorkingSet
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
    cache = CacheReader.of(scheduler)
    sessions = SessionTable(_REMEMBERED_CACHES * cache.capacity_tokens, fork_tokens)
    traffic = Traffic(
        costs[1], device_tokens=cache.device_tokens, request_slots=scheduler.max_running_requests
    )
    overload: OverloadControl = NoControl()
    if config.overload == "auto":
        working_set = WorkingSet(
            traffic, target_token_ms=config.target_token_ms, max_park_ms=config.max_park_s * 1e3
        )
        capacity = Demand(cache.capacity_states, cache.capacity_tokens)
        overload = Rotation(working_set, sessions, costs[0], capacity)
    reclaim: Reclaim = NoReclaim(cache.lru_limitation or "--coda-reclaim is lru")
    if config.reclaim == "tool-aware" and cache.lru_limitation is None:
        reclaim = ToolAwareReclaim(sessions, cache)
    replies = ReplyReader(scheduler.tokenizer, get_serving().tool_call_parser)
    return Worker(
        scheduler,
        config,
        cache,
        Prices(costs[0], cache),
        Changes(cache),
        Ledger(sessions, replies, traffic, overload, reclaim, counters),
        StepTimer(scheduler, traffic),
        order or TieredAging(config.tau_ms, config.max_wait_ms),
        overload,
        reclaim,
        metrics,
    )
