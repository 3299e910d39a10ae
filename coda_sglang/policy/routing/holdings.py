"""Tracks the sessions that a worker reports to its router as cached, with their marks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from coda_sglang.policy.routing.prefixes import MarkIndex, marks_of, whole_blocks
from coda_sglang.policy.routing.telemetry import HeldSession
from coda_sglang.policy.sessions.session import Session
from coda_sglang.policy.sessions.table import MAX_SESSIONS


class CachedPrefix(NamedTuple):
    """What the cache still has of an idle session's last prompt."""

    tokens: int
    # Whether another session shares all of those tokens.
    is_shared: bool
    # For a hybrid model, the tokens before each saved state.
    states: Sequence[int] | None = None


class _Holding(NamedTuple):
    held: HeldSession
    # In whole blocks: the first prompt, its prefix shared with another session, and the last
    # prompt.
    first_blocks: int
    branch_blocks: int
    blocks: int


@dataclass
class Holdings:
    min_hit_share: float
    # Least recently active first.
    _held: dict[Session, _Holding] = field(default_factory=dict)
    _index: MarkIndex[Session] = field(default_factory=MarkIndex)

    @property
    def sessions(self) -> list[Session]:
        return list(self._held)

    @property
    def reported(self) -> tuple[HeldSession, ...]:
        return tuple(holding.held for holding in self._held.values() if holding.held.marks)

    def note_prompt(self, session: Session, hashes: Sequence[int], tokens: int) -> None:
        """Records a new prompt as fully cached, since its missing KV is about to be computed."""
        if session in self._held:
            _, first_blocks, branch_blocks, _ = self._drop(session)
        else:
            first_blocks = whole_blocks(hashes)
            branch_blocks, _ = next(self._index.matches(hashes), (0, []))
        held = HeldSession(marks_of(hashes, first_blocks, branch_blocks), tokens, tokens)
        self._held[session] = _Holding(held, first_blocks, branch_blocks, whole_blocks(hashes))
        self._index.add(session, held.marks)
        if len(self._held) > MAX_SESSIONS:
            self._drop(next(iter(self._held)))

    def note_cached(self, session: Session, remains: CachedPrefix) -> None:
        holding = self._held[session]
        length = holding.held.prompt_tokens
        cached, state_blocks = min(remains.tokens, length), None
        # A shared system prompt outlives its sessions, and may be most of a short session.
        if (cached < length and remains.is_shared) or cached <= self.min_hit_share * length:
            self._drop(session)
            return
        if remains.states is not None:
            # Positions are scaled to the prompt, since a fleet's blocks may be of text.
            shares = (min(1, end / length) for end in remains.states)
            state_blocks = tuple(math.ceil(share * holding.blocks) for share in shares)
        held = HeldSession(holding.held.marks, length, cached, state_blocks)
        self._held[session] = holding._replace(held=held)

    def _drop(self, session: Session) -> _Holding:
        holding = self._held.pop(session)
        self._index.remove(session, holding.held.marks)
        return holding
