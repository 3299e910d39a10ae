"""The policy's read-only view of a request."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeVar

from coda_sglang.policy.admission.fetch import Fetch
from coda_sglang.policy.cost import Residency


class State(Enum):
    # The request may start.
    QUEUED = auto()
    # Parked at the head of the queue. Its price is kept fresh, and its KV is fetched unless the
    # door holds the request.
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
        """Whether a scheduling pass may price the request and fetch its KV."""
        return self is State.QUEUED or self is State.NEXT


class Facts(NamedTuple):
    """What is known of a request when it arrives."""

    ready_ms: float
    # Breaks ties between requests that became ready on the same tick.
    arrival: int
    context_tokens: int = 0
    # A higher value goes first, even if the server's flags say that lower values do.
    priority: int = 0
    user: int | None = None
    # `Task.length_ms` of the request's task, at arrival.
    task_ms: float = 0.0
    # The request sets `ignore_eos`, so SGLang reserves no memory for its reply.
    has_exact_length: bool = False
    is_continuation: bool = False
    # The prompt tokens that would be cached if the session were resident.
    history_tokens: int = 0
    # The prompt tokens that an earlier request is certain to have computed.
    repeated_tokens: int = 0
    # Checksums of the prompt's blocks, used to count a shared prefix once.
    blocks: Sequence[int] = ()


class Price(NamedTuple):
    """The time and memory needed to start a request, as of one version of the cache."""

    # Rises with each change to the cache; a lower value is a staler price.
    cache_version: int = -1
    # Where the KV was found. KV that is only expected to be in storage counts as uncached.
    matched: Residency = Residency()
    cost_ms: float = 0.0
    # The part of `cost_ms` that is spent fetching from storage.
    fetch_ms: float = 0.0
    # How long the request's next prefill chunk would stall the running decodes.
    stall_ms: float = 0.0
    # The device memory that the prompt still needs, and the part to be prefilled, in whole pages.
    kv_tokens: int = 0
    prefill_tokens: int = 0
    # The memory that SGLang reserves for the reply.
    decode_tokens: int = 0
    # The history tokens that the cache lacks. A new session's history is its whole prompt.
    missing_tokens: int = 0
    # The KV is being fetched from storage, so SGLang would skip the request.
    is_loading: bool = False


class Progress(NamedTuple):
    """What has happened to a request so far."""

    admitted_ms: float | None = None
    output_tokens: int = 0
    # When SGLang last refused to admit the request for lack of memory.
    refused_ms: float = -math.inf
    was_parked: bool = False
    # The request is near the bound, so it goes first.
    is_due: bool = False
    was_paused: bool = False
    # The tokens that were already computed when the request's prefill was last set aside.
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
