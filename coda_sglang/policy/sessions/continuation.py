"""How much of a session's last prompt the next must repeat, in tokens or in blocks of them."""

from __future__ import annotations

# A chat template may re-render the last prompt's end, so a continuation may fork this far back.
FORK_TOKENS = 512
# The fork must also be within one part in this many of the end, or any short prompt would match.
_FORK_SHARE = 8
# The most tokens with which a template ends a message and opens the next.
CLOSING_TOKENS = 8


def earliest_fork(length: int, reach: int) -> int:
    return length - min(reach, length // _FORK_SHARE)


def least_repeated(length: int, history_length: int, reach: int) -> int:
    """Requires half of what the last prompt added too, or two runs of one task would match."""
    half_of_new_part = min((history_length + length) // 2, length - CLOSING_TOKENS)
    return max(earliest_fork(length, reach), half_of_new_part)
