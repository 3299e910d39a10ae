"""Counts the prompt tokens that are computed again, by cause. It keeps positions, and no text."""

from __future__ import annotations

import logging
from collections import deque
from typing import NamedTuple

from coda_sglang.policy.sessions.rewrites import TOP, Rewrite

logger = logging.getLogger(__name__)

# A client that trims its history breaks a prefix now and then, which is no cause for a warning.
_BREAKS, _ARRIVALS = 8, 64


class Lost(NamedTuple):
    evicted: int = 0
    # The client or the chat template changed these tokens.
    rewritten: int = 0
    # A hybrid model still had the KV of these tokens, but no saved state to resume from.
    no_state: int = 0

    @classmethod
    def of(cls, reusable: int, cached: int, kv_held: int, rewritten: int, computed: int) -> Lost:
        """`reusable` is the length of this prompt's prefix that an earlier request computed."""
        missing = max(0, reusable - cached)
        no_state = min(missing, max(0, kv_held - cached))
        return cls(missing - no_state, min(rewritten, computed - missing), no_state)


class BrokenPrefixWarning:
    """Logs one warning if a client keeps changing the start of its prompts."""

    def __init__(self) -> None:
        self._was_broken: deque[bool] = deque(maxlen=_ARRIVALS)
        self._is_given = False

    def observe(self, rewrite: Rewrite | None, prompt_tokens: int) -> None:
        self._was_broken.append(rewrite is not None and rewrite.kind == TOP)
        if rewrite and sum(self._was_broken) >= _BREAKS and not self._is_given:
            self._is_given = True
            logger.warning(
                "Long prompts keep missing the cache: the last repeats an earlier one, but for "
                "a change at token %d of %d. A client may be putting a time or an id near the "
                "top of each prompt. See Broken prefixes in Coda's docs/monitoring.md.",
                rewrite.at_token,
                prompt_tokens,
            )
