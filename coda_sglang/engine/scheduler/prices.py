"""Matches requests against the cache, and writes what each would cost on its ticket."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sglang.srt.environ import envs

from coda_sglang.engine.contract import Request
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.cost import CostModel, Curve, Residency

_MAX_DECODE_RESERVE = envs.SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION.get()
# The store's speed is averaged over fetches of about this many times the device's pool.
_POOLS_REMEMBERED = 4


@dataclass
class Prices:
    costs: CostModel
    cache: CacheReader
    chunk_tokens: int | None

    def refresh(self, reqs: Sequence[Request], cache_version: int) -> None:
        stale = [req for req in reqs if req.coda.cache_version != cache_version]
        for req, residency in zip(stale, self.cache.match(stale), strict=True):
            ticket, params = req.coda, req.sampling_params
            ticket.cache_version, ticket.residency = cache_version, residency
            reply = params.max_new_tokens - len(req.output_ids)
            ticket.decode_tokens = min(reply, _MAX_DECODE_RESERVE)
            ticket.has_exact_length = params.ignore_eos
            cached, shared = residency.device + residency.host, ticket.session.shared_tokens
            ticket.missing_tokens = max(0, ticket.history_tokens - cached)
            ticket.shared_tokens = cached if shared is None else shared

        queued_restore_ms = self.costs.restore(self.cache.queued_restore_tokens())
        any_loading = bool(self.cache.storage_loads)
        for req in reqs:
            residency = req.coda.residency
            req.coda.is_loading = any_loading and self.cache.is_loading(req)
            if req.coda.stored_tokens:
                residency = _with_stored(residency, req.coda.stored_tokens)
            elif req.coda.is_loading:
                residency = self.cache.with_storage(req, residency)
            self._set_cost(req.coda, residency, queued_restore_ms)

    def of_rest(self, chunked: Request) -> Ticket:
        ticket: Ticket = chunked.coda
        rest = len(chunked.full_untruncated_fill_ids) - chunked.prefix_len
        self._set_cost(ticket, Residency(device=chunked.prefix_len, uncached=rest), 0.0)
        return ticket

    def prefill_ms(self, tokens: int) -> float:
        return self.costs.prefill_ms(tokens, 0)

    def refill_ms(self, tokens: int) -> tuple[float, float]:
        """The device's time and the store's to get a context back from storage."""
        return self.costs.state_ms(Residency(storage=tokens)), self.costs.load(tokens)

    def observe_fetch(self, tokens: int, took_ms: float) -> None:
        """No data sheet says how fast a store is. A larger fetch says more of it."""
        load = self.costs.load
        weight = min(1.0, tokens / self.cache.device_tokens) / _POOLS_REMEMBERED
        scale = 1 + weight * (took_ms / load(tokens) - 1) if load(tokens) else 1
        self.costs = replace(
            self.costs, load=Curve(load.tokens, tuple(ms * scale for ms in load.ms))
        )

    def _set_cost(self, ticket: Ticket, residency: Residency, queued_restore_ms: float) -> None:
        page = self.cache.page_size
        ticket.cost_ms = self.costs.state_ms(residency, queued_restore_ms)
        ticket.fetch_ms = self.costs.load(residency.storage_outstanding)
        ticket.prefill_tokens = -(-residency.uncached // page) * page
        ticket.kv_tokens = residency.host + residency.storage + ticket.prefill_tokens
        later = max(0, residency.uncached - (self.chunk_tokens or residency.uncached))
        now = residency._replace(uncached=residency.uncached - later, storage_outstanding=0)
        is_all = not later and not residency.storage_outstanding
        ticket.stall_ms = ticket.cost_ms if is_all else self.costs.state_ms(now, queued_restore_ms)


def _with_stored(matched: Residency, stored_tokens: int) -> Residency:
    storage = max(0, min(stored_tokens - matched.device - matched.host, matched.uncached - 1))
    return matched._replace(
        storage=storage, storage_outstanding=storage, uncached=matched.uncached - storage
    )
