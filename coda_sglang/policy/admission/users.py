"""Shares the waiting out by user, so that one with many requests does not crowd out the rest.

A request with no user counts as a user of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from coda_sglang.policy.admission.candidate import C, Candidate

# An agent with a sub-agent and a side request has three times the requests of a plain one.
_HEAVY_RATIO = 3


def _requests_by_user(requests: Iterable[Candidate]) -> Counter[int]:
    return Counter(request.user for request in requests if request.user is not None)


def places(
    running: Collection[C], waiting: Collection[C], in_order: Callable[[Iterable[C]], list[C]]
) -> dict[C, int]:
    """For each waiting request, how many of its user's run or wait ahead of it."""
    place = dict.fromkeys(waiting, 0)
    # One user alone is in no contest.
    if len({request.user for request in waiting}) > 1:
        ahead = _requests_by_user(running)
        for request in in_order(waiting):
            if request.user is not None:
                # The bound on a wait holds for everyone.
                place[request] = 0 if request.is_due else ahead[request.user]
                ahead[request.user] += 1
    return place


def heavy_users(requests: Collection[Candidate]) -> set[int]:
    """Those with far more requests than the other users have on average."""
    counts = _requests_by_user(requests)
    others = len(counts) + len(requests) - counts.total() - 1
    return {
        user
        for user, count in counts.items()
        if count * others > _HEAVY_RATIO * (len(requests) - count)
    }
