"""The states of a request, and every way from one to another."""

from __future__ import annotations

from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple


class State(Enum):
    # It waits, and competes by its cost.
    QUEUED = auto()
    # It waits at the door, for the cache and the batch to have room for its session.
    COLD = auto()
    # It waits in line, behind those who can still be on time.
    LATE = auto()
    # It is first in that line, and starts when nobody on time is waiting.
    NEXT = auto()
    # It goes first, to start within the bound.
    DUE = auto()
    RUNNING = auto()
    # It runs after being parked, and its prefill takes only the time that the replies can spare.
    YIELDING = auto()
    # It runs after falling due, and its prefill may stop the replies to keep the bound.
    HURRYING = auto()
    FINISHED = auto()
    ABORTED = auto()

    # These are cached because every decision reads them for each waiting request.
    @cached_property
    def is_parked(self) -> bool:
        return self in (State.COLD, State.LATE, State.NEXT, State.DUE)

    @cached_property
    def is_offered(self) -> bool:
        """Whether a decision considers starting it."""
        return self in (State.QUEUED, State.NEXT, State.DUE)

    @cached_property
    def is_running(self) -> bool:
        return self in (State.RUNNING, State.YIELDING, State.HURRYING)

    @cached_property
    def ages(self) -> bool:
        """Whether waiting makes its cost count for less. A parked request has the bound instead."""
        return self in (State.QUEUED, State.RUNNING)

    @cached_property
    def is_due(self) -> bool:
        return self in (State.DUE, State.HURRYING)

    @cached_property
    def yields(self) -> bool:
        return self in (State.NEXT, State.YIELDING)


class Exits(NamedTuple):
    """Where a state leads. A request can also finish or be aborted in any of them."""

    # What overload control may turn it into.
    on_review: tuple[State, ...]
    # When SGLang starts a waiting request, or sends a running one back to the queue.
    on_move: State


_WAITING = State.QUEUED, State.COLD, State.LATE, State.NEXT, State.DUE
TRANSITIONS = {
    State.QUEUED: Exits(_WAITING, State.RUNNING),
    # These two start only while Coda is switched off.
    State.COLD: Exits(_WAITING, State.RUNNING),
    State.LATE: Exits(_WAITING, State.RUNNING),
    State.NEXT: Exits(_WAITING, State.YIELDING),
    State.DUE: Exits(_WAITING, State.HURRYING),
    State.RUNNING: Exits((State.RUNNING,), State.QUEUED),
    State.YIELDING: Exits((State.RUNNING,), State.NEXT),
    State.HURRYING: Exits((State.RUNNING, State.YIELDING), State.DUE),
}
