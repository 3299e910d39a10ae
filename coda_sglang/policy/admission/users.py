"""Shares the waiting out by user, so that one with many requests does not crowd out the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from coda_sglang.policy.admission.candidate import C, Candidate


def requests_by_user(requests: Iterable[Candidate]) -> Counter[int | None]:
    return Counter(request.user for request in requests if request.user is not None)


def give_places(
    running: Collection[C], waiting: Collection[C], in_order: Callable[[Iterable[C]], list[C]]
) -> None:
    """A request with no user counts as a user of its own. One user alone is in no contest."""
    for request in waiting:
        request.place = 0
    if len({request.user for request in waiting}) > 1:
        ahead = requests_by_user(running)
        for request in in_order(c for c in waiting if c.user is not None):
            # The bound on a wait holds for everyone.
            request.place = 0 if request.is_due else ahead[request.user]
            ahead[request.user] += 1
