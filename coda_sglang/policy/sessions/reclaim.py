"""Tool-aware reclaim (paper, section 6): whose KV leaves the cache first."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import TypeVar

from coda_sglang.policy.sessions.session import Session

EVICTION_CLASSES = ("dead", "idle", "parked", "waiting")

T = TypeVar("T")


def reclaim_order(
    densities: Mapping[Session, float], waiting: Collection[Session]
) -> list[Session]:
    """Returns the eviction order: by priority and then hit density, and `waiting` sessions last.

    KV of no listed session is evicted before all of these, such as that of a rewritten history.
    """
    order = [
        *sorted(densities, key=lambda session: (session.priority, densities[session])),
        *waiting,
    ]
    return list(dict.fromkeys(reversed(order)))[::-1]


def eviction_class(session: Session, is_parked: bool) -> str:
    """Returns the category, one of `STANDINGS`, under which the session's eviction is counted."""
    if session.open_requests:
        return "parked" if is_parked else "waiting"
    return "dead" if session.is_superseded else "idle"


def touches(current: Sequence[T], wanted: Sequence[T]) -> list[T]:
    """Returns the fewest items to mark as used, in order, to turn an LRU order into `wanted`.

    Both orders are oldest first. Items that are not wanted must end up older than all that are.
    """
    keep = set(wanted)
    newest_kept = list(takewhile(keep.__contains__, reversed(current)))
    remaining = reversed(newest_kept)
    # Each `in` consumes the iterator up to the item, so this is the longest subsequence.
    in_place = sum(1 for _ in takewhile(lambda item: item in remaining, wanted))
    return list(wanted[in_place:])
