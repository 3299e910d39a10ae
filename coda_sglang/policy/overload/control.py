"""What the rest of Coda asks of overload control."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from coda_sglang.policy.admission.candidate import C, Candidate
from coda_sglang.policy.admission.order import Order

Affords = Callable[[Candidate, Sequence[Candidate]], bool]


class Moment(NamedTuple):
    now_ms: float
    # What the running requests hold of the device, with shared KV counted once.
    held_tokens: int = 0
    # When the last decode step ended, and the last prefill.
    decoded_ms: float = 0.0
    prefilled_ms: float = 0.0


class OverloadControl(Protocol):
    @property
    def reason_off(self) -> str | None: ...
    @property
    def engaged(self) -> bool: ...
    @property
    def keeps_pace(self) -> bool:
        """Whether it keeps the batch small enough for the target."""

    @property
    def average_load(self) -> float: ...

    def mark(self, running: Collection[C], waiting: Collection[C], moment: Moment) -> None:
        """Sets which waiting requests are parked, next and due."""

    def victim(self, running: Collection[C], now_ms: float) -> C | None:
        """A running request to take off the device, because nothing else would keep the bound."""

    def order(self, usual: Order) -> Order: ...
    def affords(
        self, running: Collection[C], offered: Collection[C], moment: Moment
    ) -> Affords: ...


class NoControl:
    """The paper's rule: nobody is parked or paced."""

    reason_off = "--coda-overload is off"
    engaged = keeps_pace = False
    average_load = 0.0

    def mark(self, running: Collection[C], waiting: Collection[C], moment: Moment) -> None:
        pass

    def victim(self, running: Collection[C], now_ms: float) -> C | None:
        return None

    def order(self, usual: Order) -> Order:
        return usual

    def affords(self, running: Collection[C], offered: Collection[C], moment: Moment) -> Affords:
        return lambda *_: True
