"""What was left out of a trace, or estimated, so that none of it passes in silence."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)


@dataclass
class Notes:
    _counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    _firsts: dict[tuple[str, str], str] = field(default_factory=dict)

    def add(self, what: str, why: str, where: object, count: int = 1) -> None:
        """`what` is a heading such as "Files left out"."""
        if count:
            self._counts[what, why] += count
            self._firsts.setdefault((what, why), str(where))

    def tell(self) -> None:
        for (what, why), count in sorted(self._counts.items()):
            logger.warning(
                "coda: %s: %d, %s. The first is %s", what, count, why, self._firsts[what, why]
            )
