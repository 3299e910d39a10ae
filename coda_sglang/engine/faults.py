"""Keeps a fault in one of Coda's decisions from stopping a server that can do without it."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class Faults:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        # The type of each decision's last exception. The message is dropped: it may quote a prompt.
        self.last: dict[str, str] = {}
        # Only a server tolerates faults. A simulation or a calibration would report the
        # fallback's figures as Coda's.
        self.is_tolerant = False
        self.has_other_ranks = False

    def call(
        self, decision: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """Returns the function's result, or None if it raised and faults are tolerated."""
        return self._call(decision, partial(function, *args, **kwargs), self.is_tolerant)

    def call_in_step(self, decision: str, function: Callable[[], T]) -> T | None:
        """Like `call`, but with several ranks a fault is fatal: a lone fallback would hang them."""
        return self._call(decision, function, self.is_tolerant and not self.has_other_ranks)

    def _call(self, decision: str, function: Callable[[], T], is_tolerant: bool) -> T | None:
        try:
            return function()
        except Exception as error:
            if not is_tolerant:
                logger.critical("Coda's %s failed, and this server cannot go on.", decision)
                raise
            if not self.counts[decision]:
                logger.exception(
                    "Coda's %s failed, and SGLang's own takes over. Further faults are only "
                    "counted, in /coda/status.",
                    decision,
                )
            self.counts[decision] += 1
            self.last[decision] = type(error).__name__
            return None


FAULTS = Faults()
