"""What a worker tells a router. It holds hashes and counts, and no token."""

from __future__ import annotations

from base64 import b64decode, b64encode
from typing import NamedTuple

import msgspec

LABEL_HEADER = "x-coda-label"


class Label(NamedTuple):
    """How a router on another machine knows a request, and so how to report it there."""

    rid: str
    # Where that router did not see the tokens and the namespace that the scheduler will.
    hashes: list[int] | None = None

    def encode(self) -> str:
        return b64encode(msgspec.msgpack.encode(self)).decode()

    @classmethod
    def decode(cls, text: str) -> Label:
        return msgspec.msgpack.decode(b64decode(text), type=cls)


class HeldSession(msgspec.Struct, frozen=True, array_like=True):
    """A session's last prompt, and how much of it the worker's cache still holds."""

    marks: tuple[int, ...]
    prompt_tokens: int
    # On the device or in host memory.
    cached_tokens: int
    # For a hybrid model, whose hits end at a saved state: the blocks of the prompt before each.
    state_blocks: tuple[int, ...] | None = None


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    worker: int
    version: int
    # Running and waiting requests, the parked among them.
    load: int = 0
    decode_lengths: tuple[int, ...] = ()
    # Lets a router stop counting a request that it sent, now that `load` does.
    seen_requests: frozenset[int] = frozenset()
    sessions: tuple[HeldSession, ...] = ()
    # Hashed session ids of the requests that are open.
    open_clients: frozenset[int] = frozenset()
    # An operator has switched Coda off.
    is_disabled: bool = False
    # Overload control is parking requests.
    is_overloaded: bool = False
    # A hybrid model's cache can run out of states first. This is its tokens for each state.
    tokens_per_state: float = 0.0
