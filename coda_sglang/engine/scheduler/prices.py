"""Turns one scheduler's waiting queue into the policy's values, and its answer into a plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from sglang.srt.environ import envs

from coda_sglang.config import CodaConfig
from coda_sglang.engine.scheduler.cache import CacheReader, Fingerprint
from coda_sglang.engine.scheduler.clock import SharedClock
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.cost import CostModel, Residency

_MAX_DECODE_RESERVE = envs.SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION.get()
# SGLang's reserve for running requests shrinks as they decode, which no event announces.
_RECHECK_MS = 250.0


@dataclass(frozen=True)
class Plan:
    """What one prefill pass tries to admit, in order."""

    picks: list[Any]
    # A cap on the next chunk of a half-done prefill, to leave room for the picks.
    chunk_limit: int | None = None


class Admission:
    def __init__(
        self, config: CodaConfig, costs: CostModel, cache: CacheReader, clock: SharedClock
    ) -> None:
        self.config = config
        self.costs = costs
        self.cache = cache
        self.clock = clock
        self.policy = TieredAging(config.tau_ms, config.max_wait_ms)
        # Set when the next pass may end differently although the cache has not changed.
        self.must_retry = False
        self._cache_version = 0
        # The last version at which the cache may have gained a prefix.
        self._growth_version = 0
        self._fingerprint = Fingerprint()
        self._decided_on: tuple[int, ...] = ()
        self._decided_ms = 0.0

    def needs_decision(self, waiting: int, running: int) -> bool:
        """Whether a pass could end differently from the last one."""
        self._observe_cache()
        state = (self._cache_version, waiting, running)
        now_ms = self.clock.now_ms
        is_recent = now_ms - self._decided_ms < _RECHECK_MS
        if is_recent and state == self._decided_on and not self.must_retry:
            return False
        self._decided_on, self._decided_ms, self.must_retry = state, now_ms, False
        return True

    def price_now(self, req: Any) -> None:
        self._observe_cache()
        self._price([req])

    def makes_room_for(self, ticket: Ticket) -> bool:
        """The paper's guard covers only requests that fit, so a large one could starve."""
        is_on = self.config.overload == "auto"
        return is_on and self.policy.is_overdue(ticket, self.clock.now_ms)

    def plan(
        self,
        waiting: Iterable[Any],
        chunked: Any,
        adder: Any,
        has_adapter: Callable[[Any], bool],
        *,
        is_idle: bool,
        backfill: Callable[[Ticket, list[Ticket]], list[Ticket]],
    ) -> Plan:
        """`backfill` chooses who may pass a request for which room is being made."""
        now_ms = self.clock.now_ms
        reqs = {req.coda: req for req in waiting}
        room_total, room_now = adder.rem_total_tokens, adder.cur_rem_tokens
        spare_tokens = None
        if chunked is not None:
            self._price_rest(chunked)
            room_total -= chunked.coda.kv_tokens
            room_now -= chunked.coda.kv_tokens
            # A hybrid's prefill is cut where a state is saved, even with no limit on chunks.
            if chunked.coda.prefill_tokens > (adder.rem_chunk_tokens or math.inf):
                spare_tokens = self.policy.spare_chunk_tokens(
                    chunked.coda, adder.rem_chunk_tokens, self.cache.page_size, now_ms
                )

        def fits(ticket: Ticket) -> bool:
            # An idle server asks SGLang about everyone, so that it can refuse for good.
            if is_idle:
                return True
            if not (ticket.may_fit(room_total, room_now) and has_adapter(reqs[ticket])):
                return False
            if now_ms - ticket.refused_ms < _RECHECK_MS and (
                # Room kept for a rider that SGLang refuses is lost to the chunk.
                spare_tokens is not None or self.makes_room_for(ticket)
            ):
                return False
            can_ride = spare_tokens is None or ticket.prefill_tokens <= spare_tokens
            return can_ride or self.policy.is_overdue(ticket, now_ms)

        ordered = self.policy.order(filter(fits, self._match_frontier(reqs, fits)), now_ms)
        blocked = [t for t in reqs if self.makes_room_for(t) and not fits(t)] if ordered else []
        if blocked:
            first = min(blocked, key=_age_order)
            older = [t for t in ordered if _age_order(t) < _age_order(first)]
            ordered = older + backfill(first, ordered[len(older) :])
        if spare_tokens is None:
            return Plan([reqs[ticket] for ticket in ordered])

        loaded = (ticket for ticket in ordered if not self.cache.is_loading(reqs[ticket]))
        riders = self.policy.riders(loaded, chunked.coda, spare_tokens, now_ms)
        given = sum(ticket.prefill_tokens for ticket in riders)
        page = self.cache.page_size
        chunk_limit = (adder.rem_chunk_tokens - given) // page * page if riders else None
        return Plan([reqs[ticket] for ticket in riders], chunk_limit)

    def _match_frontier(
        self, reqs: dict[Ticket, Any], fits: Callable[[Ticket], bool]
    ) -> list[Ticket]:
        if len(reqs) > self.config.frontier:
            self._price([req for ticket, req in reqs.items() if ticket.cache_version < 0])
        frontier = self.policy.frontier(list(reqs), self.config.frontier, fits, self.clock.now_ms)
        # Back to front, so that the likeliest picks are the last to be evicted. An eviction
        # alone cannot make a request fit.
        self._price(
            [
                reqs[ticket]
                for ticket in reversed(frontier)
                if ticket.cache_version < self._growth_version or fits(ticket)
            ]
        )
        return frontier

    def _observe_cache(self) -> None:
        fingerprint = self.cache.fingerprint()
        if fingerprint != self._fingerprint:
            self._cache_version += 1
            if not fingerprint.is_only_eviction_since(self._fingerprint):
                self._growth_version = self._cache_version
            self._fingerprint = fingerprint

    def _price(self, reqs: list[Any]) -> None:
        stale = [req for req in reqs if req.coda.cache_version != self._cache_version]
        for req, residency in zip(stale, self.cache.match(stale), strict=True):
            ticket, params = req.coda, req.sampling_params
            ticket.cache_version, ticket.residency = self._cache_version, residency
            reply = params.max_new_tokens - len(req.output_ids)
            ticket.decode_tokens = min(reply, _MAX_DECODE_RESERVE)
            ticket.has_exact_length = params.ignore_eos

        queued_restore_ms = self.costs.restore(self.cache.queued_restore_tokens())
        any_loading = bool(self.cache.storage_loads)
        for req in reqs:
            residency = req.coda.residency
            if any_loading and self.cache.is_loading(req):
                residency = self.cache.with_storage(req, residency)
            self._set_cost(req.coda, residency, queued_restore_ms)

    def _price_rest(self, chunked: Any) -> None:
        done = chunked.prefix_len
        rest = len(chunked.full_untruncated_fill_ids) - done
        self._set_cost(chunked.coda, Residency(device=done, uncached=rest), 0.0)

    def _set_cost(self, ticket: Ticket, residency: Residency, queued_restore_ms: float) -> None:
        page = self.cache.page_size
        ticket.cost_ms = self.costs.state_ms(residency, queued_restore_ms)
        ticket.prefill_tokens = -(-residency.uncached // page) * page
        ticket.kv_tokens = residency.host + residency.storage + ticket.prefill_tokens


def _age_order(ticket: Ticket) -> tuple[float, int]:
    return ticket.ready_ms, ticket.arrival
