"""What the decisions know of a request."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeVar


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
    context_tokens: int = 0
    # What SGLang reserves for the reply, unless it can plan around an exact length.
    decode_tokens: int = 0
    has_exact_length: bool = False
    # When SGLang last refused it for memory.
    refused_ms: float = -math.inf
    admitted_ms: float | None = None
    output_tokens: int = 0
    # How long the next batch of its prefill would stop the running replies.
    stall_ms: float = 0.0
    # The part of its cost that is a wait for the store.
    fetch_ms: float = 0.0
    # Its priority, turned so that the higher goes first.
    rank: int = 0
    user: int | None = None
    # How many requests of its user run, or wait ahead of it.
    place: int = 0
    # Overload control's marks. A parked request is considered only when it is next, or due: it
    # must go first to start within the bound.
    is_parked: bool = False
    is_next: bool = False
    is_due: bool = False
    # Coda has yet to fetch its KV from storage, or is doing so.
    awaits_fetch: bool = False
    # SGLang passes over a request whose KV is on its way from storage, or whose LoRA adapter
    # has no place.
    is_loading: bool = False
    has_adapter: bool = True

    @property
    def is_offered(self) -> bool:
        return not self.is_parked or self.is_next or self.is_due

    @property
    def footprint_tokens(self) -> int:
        return self.context_tokens + self.decode_tokens


C = TypeVar("C", bound=Candidate)


def by_age(candidate: Candidate) -> tuple[float, int]:
    """The sort key for oldest first. A retry has the age of the request that it repeats."""
    return candidate.ready_ms, candidate.arrival


def by_turn(candidate: Candidate) -> tuple[int, int, float, int]:
    """The highest priority first, then users in turn, then the oldest."""
    return -candidate.rank, candidate.place, candidate.ready_ms, candidate.arrival
