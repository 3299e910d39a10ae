"""Hashes a prompt's prefixes, so that a router can find a session without its tokens.

A session's *marks* are the few prefix hashes under which it is indexed.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Generic, TypeVar
from zlib import crc32

import numpy as np

from coda_sglang.policy.sessions.continuation import FORK_TOKENS, earliest_fork

BLOCK_TOKENS = 64
_FORK_BLOCKS = FORK_TOKENS // BLOCK_TOKENS
# The depths of earlier marks grow by this ratio, so an early fork is located to within it.
_MARK_SPACING = 1.2


def _scramble(values: np.typing.NDArray[np.uint64]) -> np.typing.NDArray[np.uint64]:
    for _ in range(2):
        values = (values ^ values >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return values


_WEIGHTS = _scramble(np.arange(1, BLOCK_TOKENS + 1, dtype=np.uint64)) | np.uint64(1)


def prefix_hashes(
    tokens: array[int] | np.typing.NDArray[np.uint64],
    namespace: Hashable,
    block: int = BLOCK_TOKENS,
) -> list[int]:
    """Returns a hash of the prefix that ends with each whole block, then one of the whole prompt.

    The hashes are equal in every process. A prompt of under one block has none. The simulator
    passes a smaller `block`, as each of its tokens stands for several.
    """
    count = len(tokens) // block
    if not count:
        return []
    values = np.frombuffer(tokens, np.uint64)
    blocks, rest = values[: count * block], values[count * block :]
    sums = np.empty(count + 1, np.uint64)
    sums[:-1] = np.einsum("ij,j->i", blocks.reshape(count, block), _WEIGHTS[:block])
    sums[-1] = crc32(rest.tobytes())
    places = np.arange(len(sums), dtype=np.uint64) + np.uint64(
        crc32(repr(namespace).encode()) << 32
    )
    hashes: list[int] = np.cumsum(_scramble(sums + _scramble(places))).tolist()
    return hashes


def whole_blocks(hashes: Sequence[int]) -> int:
    return max(0, len(hashes) - 1)


def marks_of(hashes: Sequence[int], first_blocks: int, branch_blocks: int = 0) -> tuple[int, ...]:
    """Returns the marks of a session whose first known prompt had `first_blocks` blocks.

    Most of a first prompt may be a system prompt that all sessions share, so only its end is
    marked. If even that mark is in the shared part, the next session branches from it, at
    `branch_blocks`. That session takes the mark too, and a mark with several owners identifies none
    of them.
    """
    blocks = whole_blocks(hashes)
    depths = {min(branch_blocks, blocks), *range(_fork_depth(blocks), len(hashes) + 1)}
    depth = _fork_depth(first_blocks)
    while depth < blocks:
        depths.add(depth)
        depth = int(depth * _MARK_SPACING) + 1
    return tuple(hashes[depth - 1] for depth in sorted(depths) if depth)


def _fork_depth(blocks: int) -> int:
    """A fork may lie inside a block, so it is always looked for one block back."""
    return min(earliest_fork(blocks, _FORK_BLOCKS), max(0, blocks - 1))


Owner = TypeVar("Owner", bound=Hashable)


class MarkIndex(Generic[Owner]):
    def __init__(self) -> None:
        self._owners: defaultdict[int, list[Owner]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._owners)

    def add(self, owner: Owner, marks: Iterable[int]) -> None:
        for mark in marks:
            self._owners[mark].append(owner)

    def remove(self, owner: Owner, marks: Iterable[int]) -> None:
        for mark in marks:
            self._owners[mark].remove(owner)
            if not self._owners[mark]:
                del self._owners[mark]

    def matches(self, hashes: Sequence[int]) -> Iterator[tuple[int, list[Owner]]]:
        """Yields each marked prefix of a prompt, longest first: its blocks, and its owners."""
        owners = self._owners
        marked = compress(range(1, len(hashes) + 1), map(owners.__contains__, hashes))
        for depth in reversed([*marked]):
            yield depth, owners[hashes[depth - 1]]
