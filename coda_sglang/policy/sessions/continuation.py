"""The one rule for when a prompt continues a session, in tokens or in blocks of them."""

from __future__ import annotations

# A template may render the end of the last turn anew, so a continuation can fork this far back.
FORK_TOKENS = 512
# But no further back than this part of the last prompt, or any short prompt would do.
_FORK_SHARE = 8
# The most tokens with which a template ends a message and opens the next.
CLOSING_TOKENS = 8


def earliest_fork(length: int, reach: int) -> int:
    return length - min(reach, length // _FORK_SHARE)


def least_shared(last_length: int, length: int, reach: int) -> int | None:
    """How much of a session's last prompt the next must repeat. None if it is too short."""
    if length < last_length:
        return None
    # A prompt of equal length is either the same one or another session's.
    return earliest_fork(last_length, reach) if length > last_length else last_length


def continues(last_length: int, length: int, shared: int, reach: int) -> bool:
    return length > last_length and shared >= earliest_fork(last_length, reach)
