"""Carries out the policy's fetches from the storage tier, by SGLang's own prefetch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from coda_sglang.engine.contract import Request, Scheduler
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.prices import Prices
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.fetch import Fetch, Stage
from coda_sglang.policy.admission.fetching import Store, has_had_its_time, plan_fetches


class FetchActions(NamedTuple):
    """What is to be asked of the store."""

    begun: Sequence[Ticket] = ()
    # These would start but for their fetch, so SGLang's prefetch policy may end it.
    polled: Sequence[Ticket] = ()
    given_up: Sequence[Ticket] = ()


class Fetcher(Protocol):
    @property
    def is_on(self) -> bool: ...
    def lets_sglang_fetch(self, req: Request) -> bool: ...
    def observe(self, waiting: Mapping[Ticket, Request], now_ms: float) -> None: ...
    def plan(self, in_turn: Callable[[], Iterable[Ticket]], now_ms: float) -> None: ...
    def fetch_actions(
        self, could_start: Callable[[Ticket], bool], now_ms: float
    ) -> FetchActions: ...
    def run(self, fetch_actions: FetchActions, waiting: Mapping[Ticket, Request]) -> None: ...

    def hand_back(self, waiting: Iterable[Ticket]) -> None:
        """SGLang fetches from now on, and has missed its moment for the queued requests."""


class NoFetcher:
    """SGLang's own timing."""

    is_on = False

    def lets_sglang_fetch(self, req: Request) -> bool:
        return True

    def fetch_actions(self, could_start: Callable[[Ticket], bool], now_ms: float) -> FetchActions:
        return FetchActions()

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    observe = plan = run = hand_back = _ignore


@dataclass
class JustInTime:
    """It goes by the shared clock and SGLang's record of loads, so all ranks fetch alike."""

    scheduler: Scheduler
    cache: CacheReader
    prices: Prices
    is_on = True
    _is_asking: bool = False
    _delivered_ms: float = 0.0
    # The waiting requests that have had their turn, and those whose fetch is yet to be begun.
    _followed: dict[Ticket, None] = field(default_factory=dict)
    _to_begin: list[Ticket] = field(default_factory=list)

    def lets_sglang_fetch(self, req: Request) -> bool:
        """Only its first fetch is held back. SGLang's retries of a fetch go through."""
        return self._is_asking or req.storage_prefetch_retry_attempts > 0

    def observe(self, waiting: Mapping[Ticket, Request], now_ms: float) -> None:
        for ticket in list(self._followed):
            req, is_fetching = waiting.get(ticket), ticket.fetch.stage is Stage.LOADING
            if req is not None and is_fetching and not self.cache.is_loading(req):
                self._end(ticket, req, now_ms)
            elif req is None or not (is_fetching or ticket.state.is_offered):
                # It has started or been parked, so it begins afresh if its turn comes again.
                ticket.fetch = Fetch(ticket.fetch.expected_tokens)
                del self._followed[ticket]

    def plan(self, in_turn: Callable[[], Iterable[Ticket]], now_ms: float) -> None:
        tree_cache = self.scheduler.tree_cache
        store = Store(
            self.prices.costs,
            # Half of what the host tier has beyond its copy of the device's KV.
            (self.cache.capacity_tokens - self.cache.device_tokens) / 2,
            max(1, tree_cache.prefetch_threshold),
            tree_cache.cache_controller.prefetch_rate_limited(),
            self._delivered_ms,
        )
        self._to_begin = []
        for ticket, fetch in plan_fetches(in_turn(), store, now_ms).items():
            if fetch.attempts > ticket.fetch.attempts:
                self._to_begin.append(ticket)
            ticket.fetch, self._followed[ticket] = fetch, None

    def fetch_actions(self, could_start: Callable[[Ticket], bool], now_ms: float) -> FetchActions:
        loading = [ticket for ticket in self._followed if ticket.price.is_loading]
        return FetchActions(
            self._to_begin,
            [
                t
                for t in loading
                if t.state.is_offered and has_had_its_time(t, now_ms) and could_start(t)
            ],
            [t for t in loading if t.fetch.stage is Stage.GIVEN_UP],
        )

    def run(self, fetch_actions: FetchActions, waiting: Mapping[Ticket, Request]) -> None:
        tree_cache = self.scheduler.tree_cache
        for ticket in fetch_actions.begun:
            # The fetches before it may have used up what SGLang lets the store work on at once.
            if tree_cache.cache_controller.prefetch_rate_limited():
                ticket.fetch = ticket.fetch.put_off()
            else:
                self._begin([waiting[ticket]])
        for ticket in fetch_actions.given_up:
            if load := self.cache.storage_loads.get(waiting[ticket].cache_request_handle):
                tree_cache.cache_controller.terminate_prefetch(load.operation)
        # A poll also keeps what has arrived of a fetch that was given up.
        for ticket in (*fetch_actions.polled, *fetch_actions.given_up):
            tree_cache.check_prefetch_progress(waiting[ticket].cache_request_handle)

    def hand_back(self, waiting: Iterable[Ticket]) -> None:
        for ticket in waiting:
            ticket.fetch = Fetch()
        self._begin(req for req in self.scheduler.waiting_queue if not self.cache.is_loading(req))

    def _begin(self, reqs: Iterable[Request]) -> None:
        self._is_asking = True
        try:
            for req in reqs:
                self.scheduler._prefetch_kvcache(req)
                # Or SGLang would compare later matches with the one from before this fetch.
                req.storage_prefetch_last_match_len = None
        finally:
            self._is_asking = False

    def _end(self, ticket: Ticket, req: Request, now_ms: float) -> None:
        fetch, cached = ticket.fetch, self.prices.rematch(ticket, req).residency.cached
        ticket.fetch = fetch.ended(cached)
        if (tokens := cached - fetch.held_before) > 0:
            # Fetches take turns, so this one began when the last one ended.
            self.prices.observe_fetch(tokens, now_ms - max(fetch.began_ms, self._delivered_ms))
            self._delivered_ms = now_ms
