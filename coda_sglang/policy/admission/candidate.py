"""What the decisions know of a request. They read it, and cannot change it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeVar

from coda_sglang.policy.admission.fetch import Fetch
from coda_sglang.policy.cost import Residency


class State(Enum):
    # It may start.
    QUEUED = auto()
    # It is parked, and first in line. Its price is kept fresh, and its KV is fetched unless the
    # door holds it.
    NEXT = auto()
    PARKED = auto()
    RUNNING = auto()
    FINISHED = auto()
    ABORTED = auto()

    @property
    def is_parked(self) -> bool:
        return self is State.PARKED or self is State.NEXT

    @property
    def is_offered(self) -> bool:
        """Whether it may start, or is next in line."""
        return self is State.QUEUED or self is State.NEXT


class Facts(NamedTuple):
    """What is known of a request when it arrives."""

    ready_ms: float
    # Breaks ties between requests that became ready on the same tick.
    arrival: int
    context_tokens: int = 0
    # The higher goes first, whichever way the server counts priorities.
    priority: int = 0
    user: int | None = None
    # The length of its task so far: the allowance of its finished requests, or their time if more.
    task_ms: float = 0.0
    # SGLang plans around such a length, and reserves nothing for the reply.
    has_exact_length: bool = False
    is_continuation: bool = False
    # Of its prompt, what the cache would have if its session were resident.
    history_tokens: int = 0
    # Of its prompt, what an earlier turn is sure to have computed.
    repeated_tokens: int = 0
    # Its prompt's checksums, which say what it has in common with other prompts.
    blocks: Sequence[int] = ()


class Price(NamedTuple):
    """What it takes to start a request, as the cache was at one time."""

    # Rises with each change to the cache; a lower value is a staler price.
    cache_version: int = -1
    # Where its KV is, leaving out what the store is only expected to have.
    matched: Residency = Residency()
    cost_ms: float = 0.0
    # The part of that which is a wait for the store.
    fetch_ms: float = 0.0
    # How long the next batch of its prefill would stop the running replies.
    stall_ms: float = 0.0
    # Device memory that the prompt still needs, and the part of it to compute, in whole pages.
    kv_tokens: int = 0
    prefill_tokens: int = 0
    # What SGLang reserves for the reply.
    decode_tokens: int = 0
    # What the cache lacks of its session's history. For a new session, that is its prompt.
    missing_tokens: int = 0
    # SGLang passes over a request whose KV is on its way from storage.
    is_loading: bool = False


class Progress(NamedTuple):
    """What has happened to a request so far."""

    admitted_ms: float | None = None
    output_tokens: int = 0
    # When SGLang last refused it for memory.
    refused_ms: float = -math.inf
    was_parked: bool = False
    # It goes first, so that it starts within the bound.
    is_due: bool = False
    was_paused: bool = False
    # How far its prefill had come when it was last set aside.
    set_aside_tokens: int = 0


class Candidate(Protocol):
    @property
    def facts(self) -> Facts: ...
    @property
    def price(self) -> Price: ...
    @property
    def state(self) -> State: ...
    @property
    def progress(self) -> Progress: ...
    @property
    def fetch(self) -> Fetch: ...


C = TypeVar("C", bound=Candidate)


def by_age(candidate: Candidate) -> tuple[float, int]:
    """The sort key for oldest first. A retry has the age of the request that it repeats."""
    return candidate.facts[:2]
