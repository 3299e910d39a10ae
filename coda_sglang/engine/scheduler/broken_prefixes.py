"""Warns, once, of a client that keeps changing the top of its prompts."""

from __future__ import annotations

import logging
from collections import deque

logger = logging.getLogger(__name__)

# A client that trims its history breaks a prefix now and then, which is no cause for a warning.
_BREAKS, _ARRIVALS = 8, 64


class BrokenPrefixWarning:
    def __init__(self) -> None:
        self._was_broken: deque[bool] = deque(maxlen=_ARRIVALS)
        self._is_given = False

    def observe(self, broken_at: int | None, prompt_tokens: int) -> None:
        if self._is_given:
            return
        self._was_broken.append(broken_at is not None)
        if sum(self._was_broken) >= _BREAKS:
            self._is_given = True
            logger.warning(
                "Long prompts keep missing the cache: the last repeats an earlier one, but for "
                "a change at token %d of %d. A client may be putting a time or an id near the "
                "top of each prompt. See Broken prefixes in Coda's docs/monitoring.md.",
                broken_at,
                prompt_tokens,
            )
