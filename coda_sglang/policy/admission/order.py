"""Orders waiting requests: by group, and within a group by Tiered-Aging (paper, section 4.2)."""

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

# A request's user rank: how many of its user's requests run or wait ahead of it. The default is 0.
UserRanks = Mapping[Candidate, int]
NO_USER_RANKS: UserRanks = {}


def frontier_size(most: int, free_slots: int) -> int:
    """Returns how many requests to price. Few more than the free slots are worth pricing."""
    return min(most, free_slots + _REFRESH_SHARE)


@dataclass(frozen=True, slots=True)
class TieredAging:
    tau_ms: float
    max_wait_ms: float
    # Tasks count as equally long if their lengths, in this unit, lie within the same power of two.
    # With an infinite unit all tasks are equal, which is the paper's order.
    task_unit_ms: float = math.inf

    def aged_cost_ms(self, candidate: Candidate, now_ms: float) -> float:
        """Equation 3. With no waiting it is equation 2's preference for the least work."""
        return candidate.price.cost_ms / (1 + (now_ms - candidate.facts.ready_ms) / self.tau_ms)

    def is_overdue(self, candidate: Candidate, now_ms: float) -> bool:
        """Whether the request has waited W_max or, if it was ever parked, whether it is due."""
        if candidate.progress.was_parked:
            return candidate.progress.is_due
        return now_ms - candidate.facts.ready_ms >= self.max_wait_ms

    def task_key(self, candidate: Candidate) -> tuple[int, int]:
        """The sort key for highest priority first, then shortest task."""
        facts = candidate.facts
        return -facts.priority, int(facts.task_ms / self.task_unit_ms).bit_length()

    def group_key(
        self, candidate: Candidate, now_ms: float, user_ranks: UserRanks
    ) -> tuple[int, int, int]:
        """The sort key for priority, then user rank, then overdue requests, then shortest task."""
        priority, task = self.task_key(candidate)
        urgency = -1 if self.is_overdue(candidate, now_ms) else task
        return priority, user_ranks.get(candidate, 0), urgency

    def order(
        self, feasible: Iterable[C], now_ms: float, user_ranks: UserRanks = NO_USER_RANKS
    ) -> list[C]:
        """Sorts the requests by repeated use of equation 4, with Appendix A's tie-breaks.

        An admission only takes memory away, so walking this order and skipping the requests that
        stop fitting is the same as deciding afresh after each admission.
        """

        def sort_key(c: Candidate) -> tuple[float, ...]:
            group, price = self.group_key(c, now_ms, user_ranks), c.price
            if group[-1] < 0:
                return *group, *by_age(c)
            return *group, self.aged_cost_ms(c, now_ms), price.cost_ms, price.kv_tokens, *by_age(c)

        return sorted(feasible, key=sort_key)

    def user_ranks(
        self, running: Collection[C], waiting: Collection[C], now_ms: float
    ) -> UserRanks:
        """Interleaves users, so that a user with many requests does not crowd out the rest."""
        user_ranks: dict[Candidate, int] = {}
        if len({request.facts.user for request in waiting}) > 1:
            ahead = Counter(request.facts.user for request in running)
            for request in self.order(waiting, now_ms):
                # A request with no user gets 0. So does a due one, as the bound applies to all.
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
        """Returns at most `size` requests to match against the cache again, by their last prices.

        Most are those that would be admitted first, which covers the oldest overdue request and a
        cheap newcomer alike. The rest rotate through the queue, to find requests whose prefix
        another request has computed since.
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
        """Returns the requests of `ordered` that share a batch with the next chunk of `chunked`.

        SGLang chunks only one prefill at a time, so a rider must fit in the batch whole.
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
                # This request starts next, so no later one may pass it. That does not apply to
                # requests that were parked, as a queue of them would block riders for minutes.
                break
        return riders
