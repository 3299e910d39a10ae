"""Tiered-Aging state admission (paper, section 4.2): which ready request is prepared next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from typing import TypeVar

# One frontier place in this many goes to the requests whose match is oldest.
_REFRESH_SHARE = 8
# A chunked prefill keeps one part in this many of each batch.
_CHUNK_SHARE = 8
_OVERDUE_CHUNK_SHARE = 2


@dataclass(slots=True, eq=False)
class Candidate:
    """A logically ready request, as last matched against the cache."""

    ready_ms: float
    # Breaks ties between requests that became ready on the same tick.
    arrival: int
    cost_ms: float = 0.0
    # Device memory that the prompt still needs, and the part of it to compute.
    # Both are rounded up to whole pages.
    kv_tokens: int = 0
    prefill_tokens: int = 0
    # Rises with each change to the cache; a lower value is a staler match.
    cache_version: int = -1


C = TypeVar("C", bound=Candidate)


@dataclass(frozen=True, slots=True)
class TieredAging:
    tau_ms: float
    max_wait_ms: float

    def aged_cost_ms(self, candidate: Candidate, now_ms: float) -> float:
        """Equation 3. With no waiting it is equation 2's preference for the least work."""
        return candidate.cost_ms / (1 + (now_ms - candidate.ready_ms) / self.tau_ms)

    def is_overdue(self, candidate: Candidate, now_ms: float) -> bool:
        return now_ms - candidate.ready_ms >= self.max_wait_ms

    def order(self, feasible: Iterable[C], now_ms: float) -> list[C]:
        """Equation 4, applied until nobody is left, with Appendix A's tie-breaks.

        An admission only takes memory away, so walking this order and passing over
        whoever no longer fits is the same as deciding afresh after each one.
        """

        def precedence(c: Candidate) -> tuple[float, ...]:
            if self.is_overdue(c, now_ms):
                return 0, c.ready_ms, c.arrival
            return 1, self.aged_cost_ms(c, now_ms), c.cost_ms, c.kv_tokens, c.ready_ms, c.arrival

        return sorted(feasible, key=precedence)

    def frontier(
        self, waiting: Sequence[C], size: int, fits: Callable[[C], bool], now_ms: float
    ) -> list[C]:
        """At most `size` requests worth matching afresh, judged by their last match.

        Most places go to those that would be admitted first, which covers the oldest
        overdue request and a cheap newcomer alike. The rest rotate through the queue,
        to find requests whose prefix someone else has computed since.
        """
        if len(waiting) <= size:
            return list(waiting)
        leaders = self.order(filter(fits, waiting), now_ms)[: size - size // _REFRESH_SHARE]
        chosen = set(leaders)
        others = (c for c in waiting if c not in chosen)
        return leaders + nsmallest(size - len(leaders), others, lambda c: c.cache_version)

    def spare_chunk_tokens(self, chunked: Candidate, budget: int, page: int, now_ms: float) -> int:
        """How much of a batch's token budget a half-done prefill may give to others."""
        share = _OVERDUE_CHUNK_SHARE if self.is_overdue(chunked, now_ms) else _CHUNK_SHARE
        pages = budget // page
        return max(0, pages - max(1, pages // share)) * page

    def riders(
        self, ordered: Iterable[C], chunked: Candidate, spare_tokens: int, now_ms: float
    ) -> list[C]:
        """The requests of `ordered` that share a batch with the next chunk of `chunked`.

        Only one prefill can be half done, so a rider must fit in the batch whole.
        """
        chunked_cost_ms = self.aged_cost_ms(chunked, now_ms)
        riders = []
        for candidate in ordered:
            overdue = self.is_overdue(candidate, now_ms)
            if not overdue and self.aged_cost_ms(candidate, now_ms) >= chunked_cost_ms:
                break
            if candidate.prefill_tokens <= spare_tokens:
                spare_tokens -= candidate.prefill_tokens
                riders.append(candidate)
            elif overdue:
                # It is next once the chunked prefill ends, and nobody may pass it.
                break
        return riders
