"""What a request needs from elsewhere: KV from storage, or memory on a decode server."""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import NamedTuple


class Stage(Enum):
    # Nothing is to be fetched for it now.
    NONE = auto()
    # The host tier could not keep its KV beside that of the requests before it.
    NO_ROOM = auto()
    # SGLang would decline another fetch.
    STORE_BUSY = auto()
    LOADING = auto()
    # The store has taken too long, so what is missing will be computed.
    GIVEN_UP = auto()
    # On a prefill server: the decode server is yet to be asked for memory, has been, or has it.
    UNCALLED = auto()
    CALLED = auto()
    RESERVED = auto()


class Fetch(NamedTuple):
    # Until the store has answered, what an earlier turn computed is taken to be in it.
    expected_tokens: int = 0
    stage: Stage = Stage.NONE
    attempts: int = 0
    # Since when the store has kept it waiting, and when its last fetch began.
    wanted_ms: float = math.inf
    began_ms: float = math.inf
    # What the cache held of it when its last fetch began, and when that ended.
    held_before: int = 0
    held_after: float = math.inf

    @property
    def is_awaited(self) -> bool:
        """Whether the request cannot start yet."""
        return self.stage in _AWAITED

    @property
    def is_called(self) -> bool:
        """Whether waiting would now hold a decode server's memory, so that it cannot be parked."""
        return self.stage in _CALLED

    def put_off(self) -> Fetch:
        """The store was not asked after all, so this says nothing of what it has."""
        return self._replace(stage=Stage.STORE_BUSY, attempts=self.attempts - 1)

    def ended(self, held_tokens: int) -> Fetch:
        return Fetch(attempts=self.attempts, held_after=held_tokens)


_AWAITED = Stage.NO_ROOM, Stage.STORE_BUSY, Stage.LOADING, Stage.UNCALLED, Stage.CALLED
_CALLED = Stage.CALLED, Stage.RESERVED
