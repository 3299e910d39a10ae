"""Fetches a request's KV from the storage tier shortly before its admission.

SGLang fetches when a request is queued. After a long wait that copy has been evicted, and has
pushed out others on its way.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from coda_sglang.engine.contract import Request, Scheduler
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.prices import Prices
from coda_sglang.engine.scheduler.ticket import Ticket

_MOST_FETCHES = 4
# A fetch is given up once a prefill would have been quicker, but never before this.
_LEAST_PATIENCE_MS = 10_000.0
_BUSY_PATIENCE_MS = 30_000.0


class Fetcher(Protocol):
    @property
    def is_on(self) -> bool: ...
    def lets_sglang_fetch(self, req: Request) -> bool: ...
    def fetch(
        self, in_turn: Iterable[Ticket], reqs: Mapping[Ticket, Request], now_ms: float
    ) -> None: ...

    def hand_back(self, waiting: Mapping[Ticket, Request]) -> None:
        """SGLang fetches from now on, and has missed its moment for these."""


class NoFetcher:
    """SGLang's own timing."""

    is_on = False

    def lets_sglang_fetch(self, req: Request) -> bool:
        return True

    def fetch(
        self, in_turn: Iterable[Ticket], reqs: Mapping[Ticket, Request], now_ms: float
    ) -> None:
        pass

    def hand_back(self, waiting: Mapping[Ticket, Request]) -> None:
        pass


@dataclass
class JustInTime:
    """It goes by the shared clock and SGLang's record of loads, so all ranks fetch alike."""

    scheduler: Scheduler
    cache: CacheReader
    prices: Prices
    is_on = True
    _asking: Request | None = None
    _asked_ms: float = 0.0
    _ended_ms: float = 0.0
    _followed: set[Ticket] = field(default_factory=set)

    def lets_sglang_fetch(self, req: Request) -> bool:
        return req is self._asking

    def fetch(
        self, in_turn: Iterable[Ticket], reqs: Mapping[Ticket, Request], now_ms: float
    ) -> None:
        """The first in turn are fetched for as long as the host tier can keep them all.

        They are the most recently used, so it evicts everything else first.
        """
        room = (self.cache.capacity_tokens - self.cache.device_tokens) / 2
        followed, self._followed = self._followed, set()
        for ticket in in_turn:
            req = reqs[ticket]
            if ticket.fetch_began_ms is not None:
                self._follow(ticket, req, ticket.fetch_began_ms, now_ms, ticket in followed)
            if ticket not in followed:
                # While it was out of turn, a fetch may have ended and been evicted unseen.
                ticket.fetched_tokens = math.inf
                ticket.fetches = 0 if ticket.is_parked else ticket.fetches
            self._followed.add(ticket)
            is_wanted = ticket.fetch_began_ms is None and self._is_missing(ticket)
            is_put_off = is_wanted and (room < 0 or self._is_store_busy(now_ms))
            if is_wanted and not is_put_off:
                self._ask(ticket, req, now_ms)
            ticket.awaits_fetch = ticket.fetch_began_ms is not None or is_put_off
            room -= ticket.kv_tokens - ticket.prefill_tokens

    def hand_back(self, waiting: Mapping[Ticket, Request]) -> None:
        for ticket, req in waiting.items():
            ticket.awaits_fetch, ticket.fetch_began_ms, ticket.stored_tokens = False, None, 0
            if not self.cache.is_loading(req):
                self.scheduler._prefetch_kvcache(req)

    def _is_store_busy(self, now_ms: float) -> bool:
        """SGLang would decline a fetch. A store that stays so is not waited for."""
        is_limited = self.scheduler.tree_cache.cache_controller.prefetch_rate_limited()
        return is_limited and now_ms - self._asked_ms < _BUSY_PATIENCE_MS

    def _is_missing(self, ticket: Ticket) -> bool:
        least, (device, host, _, uncached, *_) = self._least_tokens, ticket.residency
        is_less = device + host + least <= ticket.fetched_tokens
        return is_less and uncached >= least and ticket.fetches < _MOST_FETCHES

    @property
    def _least_tokens(self) -> int:
        return max(1, self.scheduler.tree_cache.prefetch_threshold)

    def _ask(self, ticket: Ticket, req: Request, now_ms: float) -> None:
        self._asking, ticket.fetches = req, ticket.fetches + 1
        # SGLang may have begun it while Coda was off.
        if not self.cache.is_loading(req):
            self.scheduler._prefetch_kvcache(req)
        # Or SGLang would compare later matches with the one from before this fetch.
        self._asking = req.storage_prefetch_last_match_len = None
        if self.cache.is_loading(req):
            ticket.fetch_began_ms = self._asked_ms = now_ms
            ticket.held_before_fetch = ticket.residency.device + ticket.residency.host
        else:
            self._end(ticket)

    def _follow(
        self, ticket: Ticket, req: Request, began_ms: float, now_ms: float, is_timed: bool
    ) -> None:
        if not self.cache.is_loading(req):
            (ticket.residency,), ticket.cache_version = self.cache.match([req]), -1
            tokens = ticket.residency.device + ticket.residency.host - ticket.held_before_fetch
            if is_timed and tokens > 0:
                # Fetches take turns.
                self.prices.observe_fetch(tokens, now_ms - max(began_ms, self._ended_ms))
            self._ended_ms = now_ms
            self._end(ticket)
            return
        device, host, _, uncached, *_ = ticket.residency
        if now_ms - began_ms > max(
            _LEAST_PATIENCE_MS, self.prices.costs.prefill_ms(uncached, device + host)
        ):
            tree = self.scheduler.tree_cache
            tree.cache_controller.terminate_prefetch(
                tree.ongoing_prefetch[req.cache_request_handle].operation
            )
            # What has arrived is kept.
            tree.check_prefetch_progress(req.cache_request_handle)
            ticket.fetches = _MOST_FETCHES

    def _end(self, ticket: Ticket) -> None:
        ticket.fetch_began_ms, ticket.stored_tokens = None, 0
        ticket.fetched_tokens = ticket.residency.device + ticket.residency.host
