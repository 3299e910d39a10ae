"""Counts the KV of several prompts as a radix cache stores it: a common prefix only once."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from zlib import crc32


def blocks_of(prompt: array[int], namespace: Hashable, block_tokens: int) -> array[int]:
    """For each block, a checksum of the prompt up to its end. They are equal on every rank."""
    checksum, tokens, blocks = crc32(repr(namespace).encode()), memoryview(prompt), array("L")
    for start in range(0, len(prompt), block_tokens):
        blocks.append(checksum := crc32(tokens[start : start + block_tokens], checksum))
    return blocks


@dataclass
class Footprint:
    prompts: int = 0
    blocks: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, prompts: Iterable[Sequence[int]]) -> Footprint:
        footprint = cls()
        for blocks in prompts:
            footprint.add(blocks)
        return footprint

    def add(self, blocks: Sequence[int]) -> None:
        self.prompts += 1
        self.blocks.update(blocks)

    def lacks(self, blocks: Sequence[int]) -> int:
        """How many blocks it would grow by."""
        return len(set(blocks) - self.blocks)
