"""Which ready request is prepared next: Tiered-Aging (paper, section 4.2), within a rank."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from itertools import islice

from coda_sglang.policy.admission.candidate import C, Candidate, by_age

# One request in this many of the frontier is there because its price is the oldest.
_REFRESH_SHARE = 8

# For each request, how many of its user's run or wait ahead of it. One that is not listed has none.
UserRanks = Mapping[Candidate, int]
NO_USER_RANKS: UserRanks = {}


def frontier_size(most: int, free_slots: int) -> int:
    """No more can start than the batch has slots for, so pricing many more would be wasted."""
    return min(most, free_slots + _REFRESH_SHARE)


@dataclass(frozen=True, slots=True)
class TieredAging:
    tau_ms: float
    max_wait_ms: float
    # Tasks are about equal if their lengths so far, in this unit, have the same power of two.
    # With an infinite unit all are, which is the paper's order.
    task_unit_ms: float = math.inf

    def aged_cost_ms(self, candidate: Candidate, now_ms: float) -> float:
        """Equation 3. With no waiting it is equation 2's preference for the least work."""
        return candidate.price.cost_ms / (1 + (now_ms - candidate.facts.ready_ms) / self.tau_ms)

    def is_overdue(self, candidate: Candidate, now_ms: float) -> bool:
        """A request has one deadline: W_max, or the bound once it has been parked."""
        if candidate.progress.was_parked:
            return candidate.progress.is_due
        return now_ms - candidate.facts.ready_ms >= self.max_wait_ms

    def task_rank(self, candidate: Candidate) -> tuple[int, int]:
        """By priority, and then the shortest task. A running reply has one too."""
        facts = candidate.facts
        return -facts.priority, int(facts.task_ms / self.task_unit_ms).bit_length()

    def rank(
        self, candidate: Candidate, now_ms: float, user_ranks: UserRanks
    ) -> tuple[int, int, int]:
        """By priority, then by its user's turn, then the overdue, and then the shortest task."""
        priority, task = self.task_rank(candidate)
        return (
            priority,
            user_ranks.get(candidate, 0),
            -1 if self.is_overdue(candidate, now_ms) else task,
        )

    def order(
        self, feasible: Iterable[C], now_ms: float, user_ranks: UserRanks = NO_USER_RANKS
    ) -> list[C]:
        """Equation 4, applied until nobody is left, with Appendix A's tie-breaks.

        An admission only takes memory away, so walking this order and passing over
        whoever no longer fits is the same as deciding afresh after each one.
        """

        def precedence(c: Candidate) -> tuple[float, ...]:
            rank, price = self.rank(c, now_ms, user_ranks), c.price
            if rank[-1] < 0:
                return *rank, *by_age(c)
            return *rank, self.aged_cost_ms(c, now_ms), price.cost_ms, price.kv_tokens, *by_age(c)

        return sorted(feasible, key=precedence)

    def user_ranks(
        self, running: Collection[C], waiting: Collection[C], now_ms: float
    ) -> UserRanks:
        """Users take turns, so that one with many requests does not crowd out the rest."""
        user_ranks: dict[Candidate, int] = {}
        if len({request.facts.user for request in waiting}) > 1:
            ahead = Counter(request.facts.user for request in running)
            for request in self.order(waiting, now_ms):
                # A request with no user is a user of its own, and the bound holds for everyone.
                if request.facts.user is not None and not request.progress.is_due:
                    user_ranks[request] = ahead[request.facts.user]
                ahead[request.facts.user] += 1
        return user_ranks

    def frontier(
        self,
        waiting: Sequence[C],
        size: int,
        fits: Callable[[C], bool],
        now_ms: float,
        user_ranks: UserRanks,
    ) -> list[C]:
        """At most `size` requests worth matching afresh, judged by their last match.

        Most are those that would be admitted first, which covers the oldest
        overdue request and a cheap newcomer alike. The rest rotate through the queue,
        to find requests whose prefix someone else has computed since.
        """
        if len(waiting) <= size:
            return list(waiting)
        fitting = filter(fits, self.order(waiting, now_ms, user_ranks))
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
                continue
            if candidate.price.prefill_tokens <= spare_tokens:
                spare_tokens -= candidate.price.prefill_tokens
                riders.append(candidate)
            elif overdue and not candidate.progress.was_parked:
                # It is next once the chunked prefill ends, and nobody may pass it. A line of
                # parked requests would keep that up for minutes, so they are passed.
                break
        return riders
