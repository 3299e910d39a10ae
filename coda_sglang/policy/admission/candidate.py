"""What the decisions know of a request."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar


class Standing(Enum):
    """What overload control has decided for a request. All but the first are *parked*."""

    READY = auto()
    # It waits at the door, for the cache and the batch to have room for its session.
    COLD = auto()
    # It waits in line, behind those who can still be on time.
    LATE = auto()
    # It is first in that line, and starts when nobody on time is waiting.
    NEXT = auto()
    # It goes first, to start within the bound.
    DUE = auto()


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
    # The start of its context that other sessions have too, such as a system prompt.
    shared_tokens: int = 0
    # What the cache lacks of its session's history. For a new session, that is its prompt.
    missing_tokens: int = 0
    # What SGLang reserves for the reply, unless it can plan around an exact length.
    decode_tokens: int = 0
    has_exact_length: bool = False
    # When SGLang last refused it for memory.
    refused_ms: float = -math.inf
    admitted_ms: float | None = None
    output_tokens: int = 0
    was_paused: bool = False
    # How long the next batch of its prefill would stop the running replies.
    stall_ms: float = 0.0
    # The part of its cost that is a wait for the store.
    fetch_ms: float = 0.0
    # Its priority, turned so that the higher goes first.
    rank: int = 0
    user: int | None = None
    # How many requests of its user run, or wait ahead of it.
    place: int = 0
    standing: Standing = Standing.READY
    # Coda has yet to fetch its KV from storage, or is doing so.
    awaits_fetch: bool = False
    # SGLang passes over a request whose KV is on its way from storage, or whose LoRA adapter
    # has no place.
    is_loading: bool = False
    has_adapter: bool = True

    @property
    def is_parked(self) -> bool:
        return self.standing is not Standing.READY

    @property
    def is_due(self) -> bool:
        return self.standing is Standing.DUE

    @property
    def is_offered(self) -> bool:
        """Whether a decision considers it."""
        return self.standing is not Standing.COLD and self.standing is not Standing.LATE

    @property
    def footprint_tokens(self) -> int:
        return self.context_tokens + self.decode_tokens


C = TypeVar("C", bound=Candidate)


def by_age(candidate: Candidate) -> tuple[float, int]:
    """The sort key for oldest first. A retry has the age of the request that it repeats."""
    return candidate.ready_ms, candidate.arrival


def by_rank_and_age(candidate: Candidate) -> tuple[int, float, int]:
    return -candidate.rank, candidate.ready_ms, candidate.arrival


def by_turn(candidate: Candidate) -> tuple[int, int, float, int]:
    """The highest priority first, then users in turn, then the oldest."""
    return -candidate.rank, candidate.place, candidate.ready_ms, candidate.arrival
