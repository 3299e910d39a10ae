"""Keeps a fault in one of Coda's decisions from stopping a server that can do without it."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Faults:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        # The type of each decision's last exception. Its message could quote a prompt.
        self.last: dict[str, str] = {}
        # Only in a server with one rank. Several ranks could no longer agree on a batch, and
        # a simulation or a calibration would report the fallback's figures as Coda's.
        self.is_tolerant = False

    def call(
        self, decision: str, function: Callable[..., T], *args: Any, **kwargs: Any
    ) -> T | None:
        """None if it raised."""
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if not self.is_tolerant:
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
