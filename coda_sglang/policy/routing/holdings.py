"""Which of a worker's sessions its router is told of, and by which marks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from coda_sglang.policy.routing.prefixes import MarkIndex, marks_of, whole_blocks
from coda_sglang.policy.routing.telemetry import HeldSession
from coda_sglang.policy.sessions.session import Session
from coda_sglang.policy.sessions.table import MAX_SESSIONS


class Remains(NamedTuple):
    """What the cache still has of an idle session's last prompt."""

    tokens: int
    # Whether other sessions have all of that too.
    is_shared: bool
    # For a hybrid model, the tokens before each saved state.
    states: Sequence[int] | None = None


class _Holding(NamedTuple):
    held: HeldSession
    # The whole blocks of its first prompt, those that it shared with another session's, and
    # those of its last prompt.
    first_blocks: int
    branch_blocks: int
    blocks: int


@dataclass
class Holdings:
    min_hit_share: float
    # Least recently active first.
    _of: dict[Session, _Holding] = field(default_factory=dict)
    _index: MarkIndex[Session] = field(default_factory=MarkIndex)

    @property
    def sessions(self) -> list[Session]:
        return list(self._of)

    @property
    def reported(self) -> tuple[HeldSession, ...]:
        return tuple(holding.held for holding in self._of.values() if holding.held.marks)

    def note_prompt(self, session: Session, hashes: Sequence[int], tokens: int) -> None:
        """Whatever the cache lacks of it is about to be computed, so it counts as held."""
        if session in self._of:
            _, first_blocks, branch_blocks, _ = self._drop(session)
        else:
            first_blocks = whole_blocks(hashes)
            branch_blocks, _ = next(self._index.matches(hashes), (0, []))
        held = HeldSession(marks_of(hashes, first_blocks, branch_blocks), tokens, tokens)
        self._of[session] = _Holding(held, first_blocks, branch_blocks, whole_blocks(hashes))
        self._index.add(session, held.marks)
        if len(self._of) > MAX_SESSIONS:
            self._drop(next(iter(self._of)))

    def note_remains(self, session: Session, remains: Remains) -> None:
        holding = self._of[session]
        length = holding.held.prompt_tokens
        cached, state_blocks = min(remains.tokens, length), None
        # A preamble outlives its sessions, and may be most of a short one.
        if (cached < length and remains.is_shared) or cached <= self.min_hit_share * length:
            self._drop(session)
            return
        if remains.states is not None:
            # As a share of the prompt, since a fleet's blocks may be of text.
            shares = (min(1, end / length) for end in remains.states)
            state_blocks = tuple(math.ceil(share * holding.blocks) for share in shares)
        held = HeldSession(holding.held.marks, length, cached, state_blocks)
        self._of[session] = holding._replace(held=held)

    def _drop(self, session: Session) -> _Holding:
        holding = self._of.pop(session)
        self._index.remove(session, holding.held.marks)
        return holding
