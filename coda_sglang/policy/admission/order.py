"""Tiered-Aging state admission (paper, section 4.2): which ready request is prepared next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from itertools import islice
from typing import Protocol

from coda_sglang.policy.admission.candidate import C, Candidate, by_age

# One request in this many of the frontier is there because its price is the oldest.
_REFRESH_SHARE = 8

# For each request, how many of its user's run or wait ahead of it. One that is not listed has none.
Turns = Mapping[Candidate, int]
NO_TURNS: Turns = {}


def frontier_size(most: int, free_slots: int) -> int:
    """No more can start than the batch has slots for, so pricing many more would be wasted."""
    return min(most, free_slots + _REFRESH_SHARE)


class Order(Protocol):
    """Ranks requests."""

    def is_overdue(self, candidate: Candidate, now_ms: float) -> bool: ...
    def order(self, feasible: Iterable[C], now_ms: float, turns: Turns = NO_TURNS) -> list[C]: ...
    def frontier(
        self,
        waiting: Sequence[C],
        size: int,
        fits: Callable[[C], bool],
        now_ms: float,
        turns: Turns,
    ) -> list[C]: ...
    def riders(
        self, ordered: Iterable[C], chunked: Candidate, spare_tokens: int, now_ms: float
    ) -> list[C]: ...


class FirstCome:
    """The order that changes nothing."""

    def is_overdue(self, candidate: Candidate, now_ms: float) -> bool:
        return False

    def order(self, feasible: Iterable[C], now_ms: float, turns: Turns = NO_TURNS) -> list[C]:
        return sorted(feasible, key=by_age)

    def frontier(
        self,
        waiting: Sequence[C],
        size: int,
        fits: Callable[[C], bool],
        now_ms: float,
        turns: Turns,
    ) -> list[C]:
        return nsmallest(size, waiting, by_age)

    def riders(
        self, ordered: Iterable[C], chunked: Candidate, spare_tokens: int, now_ms: float
    ) -> list[C]:
        return []


@dataclass(frozen=True, slots=True)
class TieredAging:
    tau_ms: float
    max_wait_ms: float

    def aged_cost_ms(self, candidate: Candidate, now_ms: float) -> float:
        """Equation 3. With no waiting it is equation 2's preference for the least work."""
        if not candidate.state.ages:
            return candidate.price.cost_ms
        return candidate.price.cost_ms / (1 + (now_ms - candidate.facts.ready_ms) / self.tau_ms)

    def is_overdue(self, candidate: Candidate, now_ms: float) -> bool:
        if not candidate.state.ages:
            return candidate.state.is_due
        return now_ms - candidate.facts.ready_ms >= self.max_wait_ms

    def order(self, feasible: Iterable[C], now_ms: float, turns: Turns = NO_TURNS) -> list[C]:
        """Equation 4, applied until nobody is left, with Appendix A's tie-breaks.

        An admission only takes memory away, so walking this order and passing over
        whoever no longer fits is the same as deciding afresh after each one.
        """

        def precedence(c: Candidate) -> tuple[float, ...]:
            turn, price = (-c.facts.priority, turns.get(c, 0)), c.price
            if self.is_overdue(c, now_ms):
                return *turn, 0, *by_age(c)
            aged_ms = self.aged_cost_ms(c, now_ms)
            return *turn, 1, aged_ms, price.cost_ms, price.kv_tokens, *by_age(c)

        return sorted(feasible, key=precedence)

    def frontier(
        self,
        waiting: Sequence[C],
        size: int,
        fits: Callable[[C], bool],
        now_ms: float,
        turns: Turns,
    ) -> list[C]:
        """At most `size` requests worth matching afresh, judged by their last match.

        Most are those that would be admitted first, which covers the oldest
        overdue request and a cheap newcomer alike. The rest rotate through the queue,
        to find requests whose prefix someone else has computed since.
        """
        if len(waiting) <= size:
            return list(waiting)
        fitting = filter(fits, self.order(waiting, now_ms, turns))
        leaders = list(islice(fitting, size - size // _REFRESH_SHARE))
        chosen = set(leaders)
        others = (c for c in waiting if c not in chosen)
        return leaders + nsmallest(
            size - len(leaders), others, lambda c: (c.price.cache_version, c.facts.arrival)
        )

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
            is_cheaper = self.aged_cost_ms(candidate, now_ms) < chunked_cost_ms
            if (candidate.facts.priority, overdue or is_cheaper) <= (chunked.facts.priority, False):
                break
            if candidate.price.prefill_tokens <= spare_tokens:
                spare_tokens -= candidate.price.prefill_tokens
                riders.append(candidate)
            elif overdue and not candidate.state.is_parked:
                # It is next once the chunked prefill ends, and nobody may pass it. A line of
                # parked requests would keep that up for minutes, so they are passed.
                break
        return riders
