"""What a request needs from elsewhere: KV from storage, or memory on a decode server."""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import NamedTuple


class Stage(Enum):
    # The request needs no fetch at present.
    NONE = auto()
    # The host tier has no room for this request's KV beside that of the requests ahead of it.
    NO_ROOM = auto()
    # SGLang would decline another fetch.
    STORE_BUSY = auto()
    LOADING = auto()
    # Storage has taken too long, so the missing KV will be computed.
    GIVEN_UP = auto()
    # On a prefill server: before the call, during it, and once the decode server has the memory.
    UNCALLED = auto()
    CALLED = auto()
    RESERVED = auto()


class Fetch(NamedTuple):
    # The tokens that earlier requests computed, assumed to be in storage until a fetch has ended.
    expected_tokens: int = 0
    stage: Stage = Stage.NONE
    attempts: int = 0
    # When the request began to wait for storage, and when its last fetch began.
    wait_began_ms: float = math.inf
    began_ms: float = math.inf
    # The request's cached tokens when its last fetch began, and when that fetch ended.
    cached_before: int = 0
    cached_after: float = math.inf

    @property
    def is_awaited(self) -> bool:
        """Whether the request cannot start yet."""
        return self.stage in _AWAITED

    @property
    def is_called(self) -> bool:
        """Whether the request holds, or is about to hold, a decode server's memory."""
        return self.stage in _CALLED

    def deferred(self) -> Fetch:
        """Undoes a planned fetch that was never sent, so that it does not count as an attempt."""
        return self._replace(stage=Stage.STORE_BUSY, attempts=self.attempts - 1)

    def ended(self, held_tokens: int) -> Fetch:
        return Fetch(attempts=self.attempts, cached_after=held_tokens)


_AWAITED = Stage.NO_ROOM, Stage.STORE_BUSY, Stage.LOADING, Stage.UNCALLED, Stage.CALLED
_CALLED = Stage.CALLED, Stage.RESERVED
