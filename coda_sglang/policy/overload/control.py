"""What the rest of Coda asks of overload control."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from coda_sglang.policy.admission.candidate import C
from coda_sglang.policy.admission.plan import Affords
from coda_sglang.policy.admission.state import State
from coda_sglang.policy.overload.rules import Rules


class Moment(NamedTuple):
    # When the next batch would start. The device may still be busy with the last one.
    now_ms: float
    # When the replies last advanced, and when the last prefill ends.
    decoded_ms: float = 0.0
    prefilled_ms: float = 0.0
    # Under attention data parallelism, the pause that the other groups' replies can bear.
    others_spare_ms: float = math.inf


class OverloadControl(Protocol):
    @property
    def is_on(self) -> bool: ...
    @property
    def engaged(self) -> bool: ...
    @property
    def average_load(self) -> float: ...
    @property
    def expected_wait_ms(self) -> float:
        """How long a new session that came now would be parked."""

    def review(
        self, running: Collection[C], waiting: Collection[C], now_ms: float
    ) -> dict[C, State]:
        """The state that each waiting request should have, and any running one that changes."""

    def affords(
        self, running: Collection[C], offered: Collection[C], moment: Moment
    ) -> Affords: ...

    def spare_ms(self, running: Collection[C], moment: Moment) -> float:
        """The longest pause that the running replies can bear."""

    def hit_densities(self, parked: Iterable[C], now_ms: float) -> dict[C, float]:
        """What the KV of each parked request is worth, on the scale of an idle session's."""

    def follow(self, rules: Rules) -> None:
        """New settings do not end an overload, or refill the budget."""


class NoControl:
    """The paper's rule: nobody is parked or paced."""

    is_on = engaged = False
    average_load = expected_wait_ms = 0.0

    def review(
        self, running: Collection[C], waiting: Collection[C], now_ms: float
    ) -> dict[C, State]:
        return dict.fromkeys(waiting, State.QUEUED)

    def affords(self, running: Collection[C], offered: Collection[C], moment: Moment) -> Affords:
        return lambda *_: True

    def spare_ms(self, running: Collection[C], moment: Moment) -> float:
        return math.inf

    def hit_densities(self, parked: Iterable[C], now_ms: float) -> dict[C, float]:
        return {}

    def follow(self, rules: Rules) -> None:
        pass
