"""How much of a session's last prompt the next must repeat, in tokens or in blocks of them."""

from __future__ import annotations

# A template may render the end of the last turn anew, so a continuation can fork this far back.
FORK_TOKENS = 512
# But no further back than this part of the last prompt, or any short prompt would do.
_FORK_SHARE = 8
# The most tokens with which a template ends a message and opens the next.
CLOSING_TOKENS = 8


def earliest_fork(length: int, reach: int) -> int:
    return length - min(reach, length // _FORK_SHARE)


def least_repeated(length: int, history_length: int, reach: int) -> int:
    """Half of what the last prompt added must be there too, or two runs of a task would be one."""
    half_of_turn = min((history_length + length) // 2, length - CLOSING_TOKENS)
    return max(earliest_fork(length, reach), half_of_turn)


def continues(last_length: int, length: int, shared: int, reach: int) -> bool:
    return length > last_length and shared >= earliest_fork(last_length, reach)
