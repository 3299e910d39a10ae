"""Recognises a session's text in a prompt after an earlier edit has shifted its position.

A *passage* is a run of a fixed number of tokens. Passages are compared by a rolling hash.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from coda_sglang.policy.sessions.continuation import CLOSING_TOKENS
from coda_sglang.policy.sessions.session import Session, common_length

_PASSAGE_TOKENS = 48
_LEAST_SPAN = _PASSAGE_TOKENS + CLOSING_TOKENS

Hashes = np.typing.NDArray[np.uint64]


def _hashes(tokens: array[int]) -> Hashes:
    """Returns a hash of the passage that starts at each token: the sum of its tokens' cubes."""
    values = np.frombuffer(tokens, np.uint64)
    sums = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values * values * values, out=sums[1:])
    return sums[_PASSAGE_TOKENS:] - sums[:-_PASSAGE_TOKENS]


def _endings(session: Session) -> tuple[int, ...]:
    """Hashes the last passage of the prompt and of the reply, since either may be dropped."""
    if session.endings is None:
        spans = (0, session.prompt_len), (session.prompt_len, len(session.tokens))
        ends = (end - CLOSING_TOKENS for start, end in spans if end - start >= _LEAST_SPAN)
        passages = (session.tokens[end - _PASSAGE_TOKENS : end] for end in ends)
        session.endings = tuple(int(_hashes(passage)[0]) for passage in passages)
    return session.endings


def moved_into(prompt: array[int], sessions: Sequence[Session]) -> Iterator[Session]:
    """Yields the sessions whose ending is in `prompt`, after an edit and before new tokens."""
    # Among sessions with the same ending, the most recently active is taken.
    owners = {ending: session for session in sessions for ending in _endings(session)}
    # A match at the very end of the prompt is a common ending, and not a continuation.
    hashes = _hashes(prompt)[: -CLOSING_TOKENS - 1]
    if not owners or not len(hashes):
        return
    places = _likely_places(np.fromiter(owners, np.uint64), hashes)
    found = zip(hashes[places].tolist(), places.tolist(), strict=True)
    last_places = {owners[ending]: place for ending, place in found if ending in owners}
    for session, place in last_places.items():
        shared = common_length(session.tokens, prompt)
        if place >= shared and _repeats_history(session, hashes, shared):
            yield session


def moved_tokens(session: Session, prompt: array[int], shared: int) -> int:
    """Counts the session's tokens past `shared` that the prompt also has, in whole passages."""
    repeated = _passages_found(session.tokens[shared:], _hashes(prompt[shared:]))
    return _PASSAGE_TOKENS * int(repeated.sum())


def _repeats_history(session: Session, hashes: Hashes, shared: int) -> bool:
    """Whether the prompt has a third of the session's last prompt, and not just its ending.

    The rest may have been reasoning that the client dropped. Most of a first prompt is common to
    all sessions of an agent, so only its end counts.
    """
    start = max(shared, (session.first_prompt_len - _LEAST_SPAN) * session.has_continued)
    repeated = _passages_found(session.tokens[start : session.prompt_len], hashes[shared:])
    return bool(repeated.any() and 3 * repeated.sum() >= len(repeated))


def _passages_found(tokens: array[int], hashes: Hashes) -> np.typing.NDArray[np.bool_]:
    """Cuts `tokens` into passages, and says of each whether `hashes` has it."""
    passages = _hashes(tokens)[::_PASSAGE_TOKENS]
    return np.isin(passages, hashes[_likely_places(passages, hashes)])


def _likely_places(wanted: Hashes, hashes: Hashes) -> np.typing.NDArray[np.intp]:
    """Returns the positions in `hashes` whose low 16 bits match those of a wanted hash."""
    may_match = np.zeros(2**16, bool)
    may_match[wanted.astype(np.uint16)] = True
    return np.flatnonzero(may_match.take(hashes.astype(np.uint16)))
