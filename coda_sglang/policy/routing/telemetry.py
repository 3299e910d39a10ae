"""The messages between a worker and a router. They hold hashes and counts, and no tokens."""

from __future__ import annotations

from base64 import b64decode, b64encode
from typing import NamedTuple

import msgspec

LABEL_HEADER = "x-coda-label"


class Label(NamedTuple):
    """A fleet router's id and hashes for a request, which the worker uses in its snapshots."""

    rid: str
    # None if the scheduler gets the tokens and namespace that the router hashed, and can hash them.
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
    # The tokens that are on the device or in host memory.
    cached_tokens: int
    # For a hybrid model, whose hits end at a saved state: each state's position, in blocks.
    state_blocks: tuple[int, ...] | None = None


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    worker: int
    version: int
    # Running and waiting requests, parked ones included.
    load: int = 0
    decode_lengths: tuple[int, ...] = ()
    # Recent requests that `load` has counted, so that the router stops counting them itself.
    seen_requests: frozenset[int] = frozenset()
    sessions: tuple[HeldSession, ...] = ()
    # Hashed session ids of the requests that are open.
    open_clients: frozenset[int] = frozenset()
    # An operator has switched Coda off.
    is_disabled: bool = False
    # Overload control is parking requests.
    is_overloaded: bool = False
    # A hybrid's cache can run out of states first. This is its token capacity per state.
    tokens_per_state: float = 0.0
