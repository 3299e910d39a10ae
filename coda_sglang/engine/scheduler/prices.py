"""Matches requests against the cache, and estimates the cost of starting each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from sglang.srt.environ import envs

from coda_sglang.engine.contract import Batch, Request
from coda_sglang.engine.scheduler.cache import CacheReader, Match
from coda_sglang.engine.scheduler.changes import Changes
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.candidate import Price, by_age
from coda_sglang.policy.cost import CostModel, Curve, Residency

_MAX_DECODE_RESERVE = envs.SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION.get()
# The store's speed is averaged over fetches of about this many times the device's pool.
_POOLS_REMEMBERED = 4


@dataclass
class Prices:
    costs: CostModel
    cache: CacheReader
    changes: Changes
    chunk_tokens: int | None

    def refresh(self, reqs: Mapping[Ticket, Request]) -> None:
        if not reqs:
            return
        cache, version = self.cache, self.changes.cache_version
        queued_restore_ms = self.costs.restore(cache.queued_restore_tokens())
        any_loading = bool(cache.storage_loads)
        # `is_valid` can miss a change to the cache, so the oldest match is always redone.
        stalest = min(reqs, key=lambda t: (t.match.serial if t.match else -1, t.facts.arrival))
        # A match marks KV as used, so every rank uses one order, with the oldest request last.
        for ticket in sorted(reqs, key=by_age, reverse=True):
            req, match, last = reqs[ticket], ticket.match, ticket.price
            is_current = last.cache_version == version
            is_trusted = is_current or not (ticket is stalest or last.is_loading)
            if match is None or not (is_trusted and cache.is_valid(match, req, is_current)):
                match = self.rematch(ticket, req)
            expected, is_loading = match.residency, any_loading and cache.is_loading(req)
            if ticket.fetch.expected_tokens:
                expected = _with_stored(expected, ticket.fetch.expected_tokens)
            elif is_loading:
                expected = cache.with_storage(req, expected)
            reply_tokens = req.sampling_params.max_new_tokens - len(req.output_ids)
            ticket.price = self._costs_of(expected, queued_restore_ms)._replace(
                cache_version=version,
                matched=match.residency,
                decode_tokens=min(reply_tokens, _MAX_DECODE_RESERVE),
                missing_tokens=max(0, ticket.facts.history_tokens - expected.cached),
                is_loading=is_loading,
            )

    def rematch(self, ticket: Ticket, req: Request) -> Match:
        ticket.match = self.cache.match(req)
        return ticket.match

    def refresh_chunked(self, ticket: Ticket, chunked: Request) -> None:
        """Prices a chunked prefill by the tokens that it has yet to compute."""
        rest = len(chunked.full_untruncated_fill_ids) - chunked.prefix_len
        residency, last = Residency(device=chunked.prefix_len, uncached=rest), ticket.price
        ticket.match = None
        ticket.price = self._costs_of(residency, 0.0)._replace(
            cache_version=last.cache_version,
            matched=residency,
            decode_tokens=last.decode_tokens,
        )

    def of_prefill_ms(self, batch: Batch | None) -> float:
        """The time to compute a batch's prompts."""
        if batch is None or not batch.forward_mode.is_extend():
            return 0.0
        prompts = len(batch.reqs) - len(batch.decoding_reqs or ())
        return self.costs.batch_ms(batch.extend_lens[:prompts], batch.prefix_lens[:prompts])

    def prefill_ms(self, tokens: int) -> float:
        return self.costs.prefill_ms(tokens, 0)

    def observe_fetch(self, tokens: int, took_ms: float) -> None:
        """Updates the estimate of the store's speed. A larger fetch has more weight."""
        load = self.costs.load
        weight = min(1.0, tokens / self.cache.device_tokens) / _POOLS_REMEMBERED
        scale = 1 + weight * (took_ms / load(tokens) - 1) if load(tokens) else 1
        self.costs = replace(
            self.costs, load=Curve(load.tokens, tuple(ms * scale for ms in load.ms))
        )

    def _costs_of(self, residency: Residency, queued_restore_ms: float) -> Price:
        """The part of a price that follows from where the KV is."""
        costs, page = self.costs, self.cache.page_size
        cost_ms = stall_ms = costs.state_ms(residency, queued_restore_ms)
        first_chunk = min(residency.uncached, self.chunk_tokens or residency.uncached)
        if first_chunk < residency.uncached or residency.storage_outstanding:
            next_batch = residency._replace(uncached=first_chunk, storage_outstanding=0)
            stall_ms = costs.state_ms(next_batch, queued_restore_ms)
        prefill_tokens = -(-residency.uncached // page) * page
        return Price(
            cost_ms=cost_ms,
            fetch_ms=costs.load(residency.storage_outstanding),
            stall_ms=stall_ms,
            kv_tokens=residency.host + residency.storage + prefill_tokens,
            prefill_tokens=prefill_tokens,
        )


def _with_stored(matched: Residency, stored_tokens: int) -> Residency:
    storage = max(0, min(stored_tokens - matched.cached, matched.uncached - 1))
    return matched._replace(
        storage=storage, storage_outstanding=storage, uncached=matched.uncached - storage
    )
