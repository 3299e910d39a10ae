"""Carries out the policy's fetches from the storage tier, by SGLang's own prefetch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from coda_sglang.engine.contract import Request, Scheduler
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.prices import Prices
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.fetch import Fetch, Stage
from coda_sglang.policy.admission.fetching import Store, may_cut_short, plan_fetches


class FetchActions(NamedTuple):
    begun: Sequence[Ticket] = ()
    # These requests wait only for their fetch, so SGLang's prefetch policy may cut it short.
    polled: Sequence[Ticket] = ()
    given_up: Sequence[Ticket] = ()


# Returns the waiting requests in admission order. Sorting is left to the fetcher that needs it.
InOrder = Callable[[], Iterable[Ticket]]
CouldStart = Callable[[Ticket], bool]


class Fetcher:
    """This base class leaves fetching to SGLang, which fetches when a request is queued."""

    is_on = False

    def lets_sglang_fetch(self, req: Request) -> bool:
        return True

    def observe(self, waiting: Mapping[Ticket, Request], now_ms: float) -> None:
        """Updates each ticket's `fetch` from SGLang's state."""

    def plan(self, in_order: InOrder, could_start: CouldStart, now_ms: float) -> FetchActions:
        return FetchActions()

    def run(self, actions: FetchActions, waiting: Mapping[Ticket, Request]) -> None:
        """Carries out the plan, once all ranks have agreed on it."""

    def hand_back(self, waiting: Iterable[Ticket]) -> None:
        """Returns control to SGLang, and starts the fetches that this fetcher has delayed."""


@dataclass
class JustInTime(Fetcher):
    """Fetches just before admission. It reads no rank-local state, so all ranks fetch alike."""

    scheduler: Scheduler
    cache: CacheReader
    prices: Prices
    is_on = True
    _is_own_fetch: bool = False
    _delivered_ms: float = 0.0
    # The waiting requests that a plan has covered, as an ordered set.
    _planned: dict[Ticket, None] = field(default_factory=dict)

    def lets_sglang_fetch(self, req: Request) -> bool:
        """Only a request's first fetch is delayed. SGLang's retries of a fetch go through."""
        return self._is_own_fetch or req.storage_prefetch_retry_attempts > 0

    def observe(self, waiting: Mapping[Ticket, Request], now_ms: float) -> None:
        for ticket in list(self._planned):
            req, is_fetching = waiting.get(ticket), ticket.fetch.stage is Stage.LOADING
            if req is not None and is_fetching and not self.cache.is_loading(req):
                self._end(ticket, req, now_ms)
            elif req is None or not (is_fetching or ticket.state.is_offered):
                # The request has started or been parked, so a later fetch starts from scratch.
                ticket.fetch = Fetch(ticket.fetch.expected_tokens)
                del self._planned[ticket]

    def plan(self, in_order: InOrder, could_start: CouldStart, now_ms: float) -> FetchActions:
        tree_cache = self.scheduler.tree_cache
        store = Store(
            self.prices.costs,
            # Half of what the host tier has beyond its copy of the device's KV.
            (self.cache.capacity_tokens - self.cache.device_tokens) / 2,
            max(1, tree_cache.prefetch_threshold),
            tree_cache.cache_controller.prefetch_rate_limited(),
            self._delivered_ms,
        )
        begun = []
        for ticket, fetch in plan_fetches(in_order(), store, now_ms).items():
            if fetch.attempts > ticket.fetch.attempts:
                begun.append(ticket)
            ticket.fetch, self._planned[ticket] = fetch, None
        loading = [ticket for ticket in self._planned if ticket.price.is_loading]
        offered = [ticket for ticket in loading if ticket.state.is_offered]
        return FetchActions(
            begun,
            polled=[t for t in offered if may_cut_short(t, now_ms) and could_start(t)],
            given_up=[t for t in loading if t.fetch.stage is Stage.GIVEN_UP],
        )

    def run(self, actions: FetchActions, waiting: Mapping[Ticket, Request]) -> None:
        tree_cache = self.scheduler.tree_cache
        for ticket in actions.begun:
            # Earlier fetches of this pass may have reached SGLang's limit on prefetches in flight.
            if tree_cache.cache_controller.prefetch_rate_limited():
                ticket.fetch = ticket.fetch.deferred()
            else:
                self._begin([waiting[ticket]])
        for ticket in actions.given_up:
            if load := self.cache.storage_loads.get(waiting[ticket].cache_request_handle):
                tree_cache.cache_controller.terminate_prefetch(load.operation)
        # A poll also keeps what has arrived of a fetch that was given up.
        for ticket in (*actions.polled, *actions.given_up):
            tree_cache.check_prefetch_progress(waiting[ticket].cache_request_handle)

    def hand_back(self, waiting: Iterable[Ticket]) -> None:
        for ticket in waiting:
            ticket.fetch = Fetch()
        self._begin(req for req in self.scheduler.waiting_queue if not self.cache.is_loading(req))

    def _begin(self, reqs: Iterable[Request]) -> None:
        self._is_own_fetch = True
        try:
            for req in reqs:
                self.scheduler._prefetch_kvcache(req)
                # Or SGLang would compare later matches with the one from before this fetch.
                req.storage_prefetch_last_match_len = None
        finally:
            self._is_own_fetch = False

    def _end(self, ticket: Ticket, req: Request, now_ms: float) -> None:
        fetch, cached = ticket.fetch, self.prices.rematch(ticket, req).residency.cached
        ticket.fetch = fetch.ended(cached)
        if (tokens := cached - fetch.cached_before) > 0:
            # The store serves one fetch at a time, so this one began when the previous one ended.
            self.prices.observe_fetch(tokens, now_ms - max(fetch.began_ms, self._delivered_ms))
            self._delivered_ms = now_ms
