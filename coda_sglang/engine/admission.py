"""Turns one scheduler's waiting queue into the policy's values, and its answer into a plan."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.environ import envs

from coda_sglang.config import CodaConfig
from coda_sglang.engine.cache import CacheReader, Fingerprint
from coda_sglang.engine.clock import SharedClock
from coda_sglang.engine.counters import Counters
from coda_sglang.policy.admission import Candidate, TieredAging
from coda_sglang.policy.cost import CostModel, Residency

_MAX_DECODE_RESERVE = envs.SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION.get()
# SGLang's reserve for running requests shrinks as they decode, which no event announces.
_RECHECK_MS = 250.0


@dataclass(slots=True, eq=False)
class Ticket(Candidate):
    """Coda's state for one request. It lives on the request, so it cannot outlive it."""

    residency: Residency = field(default_factory=Residency)
    # What SGLang reserves for the reply. None where it projects an exact length instead.
    decode_tokens: int | None = 0
    # When SGLang last refused it for memory.
    refused_ms: float = -math.inf
    was_admitted: bool = False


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
        self.counters = Counters()
        # Set when a pass left out a request for a reason that may lapse without an event.
        self.must_retry = False
        self._arrivals = itertools.count()
        self._cache_version = 0
        # The last version at which the cache may have gained a prefix.
        self._growth_version = 0
        self._fingerprint = Fingerprint()
        self._decided_on: tuple[int, ...] = ()
        self._decided_ms = 0.0

    def enqueue(self, req: Any, queue_length: int) -> None:
        """Called for a new request, and again after each retraction."""
        if not hasattr(req, "coda"):
            req.coda = Ticket(ready_ms=self.clock.now_ms, arrival=next(self._arrivals))
        req.coda.cache_version = -1
        self.must_retry = True
        # Matching a burst as it arrives keeps it from landing on one decision.
        if queue_length > self.config.frontier:
            self._observe_cache()
            self._price([req])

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

    def plan(self, waiting: Any, chunked: Any, adder: Any, *, is_idle: bool) -> Plan:
        self.counters.decisions += 1
        now_ms = self.clock.now_ms
        reqs = {req.coda: req for req in waiting}

        room_total, room_now = adder.rem_total_tokens, adder.cur_rem_tokens
        spare_tokens = None
        if chunked is not None:
            self._price_rest(chunked)
            room_total -= chunked.coda.kv_tokens
            room_now -= chunked.coda.kv_tokens
            if chunked.coda.prefill_tokens > adder.rem_chunk_tokens:
                spare_tokens = self.policy.spare_chunk_tokens(
                    chunked.coda, adder.rem_chunk_tokens, self.cache.page_size, now_ms
                )

        def fits(ticket: Ticket) -> bool:
            # A necessary condition only: SGLang's adder has the last word. An idle server
            # asks it about everyone, so that it can refuse a request that will never fit.
            if spare_tokens is not None and (
                # Room kept for a rider that SGLang refuses is lost to the chunk.
                now_ms - ticket.refused_ms < _RECHECK_MS
                or (
                    ticket.prefill_tokens > spare_tokens
                    and not self.policy.is_overdue(ticket, now_ms)
                )
            ):
                return False
            return is_idle or may_fit(ticket, room_total, room_now)

        if len(reqs) > self.config.frontier:
            self._price([req for ticket, req in reqs.items() if ticket.cache_version < 0])
        frontier = self.policy.frontier(list(reqs), self.config.frontier, fits, now_ms)
        # Back to front, so that the likeliest picks are the last to be evicted. An eviction
        # alone cannot make a request fit.
        self._price(
            [
                reqs[t]
                for t in reversed(frontier)
                if t.cache_version < self._growth_version or fits(t)
            ]
        )
        ordered = self.policy.order(filter(fits, frontier), now_ms)
        if spare_tokens is None:
            return Plan([reqs[ticket] for ticket in ordered])

        loaded = (ticket for ticket in ordered if not self.cache.is_loading(reqs[ticket]))
        riders = self.policy.riders(loaded, chunked.coda, spare_tokens, now_ms)
        given = sum(ticket.prefill_tokens for ticket in riders)
        page = self.cache.page_size
        chunk_limit = (adder.rem_chunk_tokens - given) // page * page if riders else None
        return Plan([reqs[ticket] for ticket in riders], chunk_limit)

    def record(self, batch: Any, resumed: Any, waiting: Any) -> None:
        """Count the prefill batch that SGLang built. `resumed` was half done before it."""
        self.must_retry = True
        oldest_left = min((req.coda.arrival for req in waiting), default=math.inf)
        decoding = batch.decoding_reqs or ()
        for req in batch.reqs:
            if req is resumed or req in decoding:
                continue
            ticket = req.coda
            if ticket.was_admitted:
                self.counters.readmitted += 1
                continue
            ticket.was_admitted = True
            self.counters.count_admission(
                req,
                overdue=self.policy.is_overdue(ticket, self.clock.now_ms),
                ahead=ticket.arrival > oldest_left,
                beside_chunk=resumed is not None,
            )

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
            reply = min(params.max_new_tokens - len(req.output_ids), _MAX_DECODE_RESERVE)
            ticket.decode_tokens = None if params.ignore_eos else reply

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


def may_fit(ticket: Ticket, room_total: float, room_now: float) -> bool:
    if ticket.decode_tokens is None:
        return ticket.kv_tokens < room_now
    return ticket.kv_tokens + ticket.decode_tokens < room_total
