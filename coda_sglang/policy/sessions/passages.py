"""Recognises a session's text in a prompt where it has moved, after a change further up."""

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
    """One for the passage that starts at each token: the sum of its cubes."""
    values = np.frombuffer(tokens, np.uint64)
    sums = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values * values * values, out=sums[1:])
    return sums[_PASSAGE_TOKENS:] - sums[:-_PASSAGE_TOKENS]


def _passage_before(tokens: array[int], end: int) -> array[int]:
    return tokens[end - _PASSAGE_TOKENS : end]


def _endings(session: Session) -> tuple[int, ...]:
    """Of its last prompt and of its reply. A client may drop the first, or a template the other."""
    if session.endings is None:
        spans = (0, session.prompt_len), (session.prompt_len, len(session.tokens))
        ends = (end - CLOSING_TOKENS for start, end in spans if end - start >= _LEAST_SPAN)
        session.endings = tuple(int(_hashes(_passage_before(session.tokens, e))[0]) for e in ends)
    return session.endings


def moved_into(prompt: array[int], sessions: Sequence[Session]) -> Iterator[Session]:
    """Those whose last turn `prompt` repeats past the point where they part, and goes on from."""
    # Of those that end alike, the last is taken.
    owners = {ending: session for session in sessions for ending in _endings(session)}
    # A prompt that stops where another did has only a common ending.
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
    """How many of the session's tokens past `shared` the prompt has too, in whole passages."""
    repeated = _are_among(session.tokens[shared:], _hashes(prompt[shared:]))
    return _PASSAGE_TOKENS * int(repeated.sum())


def _repeats_history(session: Session, hashes: Hashes, shared: int) -> bool:
    """Two sessions may end on one stock phrase, so a third of the last prompt must be there too.

    The rest may have been reasoning, and dropped. Most of a first prompt is in every session of the
    same agent, so only its end counts.
    """
    start = max(shared, (session.first_prompt_len - _LEAST_SPAN) * session.has_continued)
    repeated = _are_among(session.tokens[start : session.prompt_len], hashes[shared:])
    return bool(repeated.any() and 3 * repeated.sum() >= len(repeated))


def _are_among(tokens: array[int], hashes: Hashes) -> np.typing.NDArray[np.bool_]:
    """Cuts `tokens` into passages, and says of each whether `hashes` has it."""
    passages = _hashes(tokens)[::_PASSAGE_TOKENS]
    return np.isin(passages, hashes[_likely_places(passages, hashes)])


def _likely_places(wanted: Hashes, hashes: Hashes) -> np.typing.NDArray[np.intp]:
    """A table of the wanted hashes' last bits rules out nearly all places at once."""
    may_match = np.zeros(2**16, bool)
    may_match[wanted.astype(np.uint16)] = True
    return np.flatnonzero(may_match.take(hashes.astype(np.uint16)))
