"""What the rest of Coda asks of overload control."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Protocol

from coda_sglang.policy.admission.candidate import C, Candidate


class OverloadControl(Protocol):
    @property
    def reason_off(self) -> str | None: ...
    @property
    def engaged(self) -> bool: ...
    @property
    def average_load(self) -> float: ...

    def parks(self, arriving: Candidate, others: Iterable[Candidate]) -> bool: ...

    def releases(
        self, running: Collection[C], waiting: Collection[C], now_ms: float, anyone_left: bool
    ) -> list[C]:
        """The parked requests whose turn has come. Asked on every step."""


class NoControl:
    """The paper's rule: nobody is parked."""

    reason_off = "--coda-overload is off"
    engaged = False
    average_load = 0.0

    def parks(self, arriving: Candidate, others: Iterable[Candidate]) -> bool:
        return False

    def releases(
        self, running: Collection[C], waiting: Collection[C], now_ms: float, anyone_left: bool
    ) -> list[C]:
        return []
