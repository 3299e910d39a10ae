"""Shares the waiting out by user, so that one with many requests does not crowd out the rest.

A request with no user counts as a user of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from coda_sglang.policy.admission.candidate import C, Candidate
from coda_sglang.policy.admission.order import Turns

# An agent with a sub-agent and a side request has three times the requests of a plain one.
_HEAVY_RATIO = 3


def _requests_by_user(requests: Iterable[Candidate]) -> Counter[int]:
    return Counter(request.facts.user for request in requests if request.facts.user is not None)


def turns_of(
    running: Collection[C], waiting: Collection[C], in_order: Callable[[Iterable[C]], list[C]]
) -> Turns:
    turns: dict[Candidate, int] = {}
    # One user alone is in no contest.
    if len({request.facts.user for request in waiting}) > 1:
        ahead = _requests_by_user(running)
        for request in in_order(waiting):
            if (user := request.facts.user) is not None:
                # The bound on a wait holds for everyone.
                turns[request] = 0 if request.state.is_due else ahead[user]
                ahead[user] += 1
    return turns


def heavy_users(requests: Collection[Candidate]) -> set[int]:
    """Those with far more requests than the other users have on average."""
    counts = _requests_by_user(requests)
    others = len(counts) + len(requests) - counts.total() - 1
    return {
        user
        for user, count in counts.items()
        if count * others > _HEAVY_RATIO * (len(requests) - count)
    }
