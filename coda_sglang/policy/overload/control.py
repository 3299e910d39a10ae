"""What the rest of Coda asks of overload control."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple, Protocol

from coda_sglang.policy.admission.candidate import C, Candidate, Standing
from coda_sglang.policy.admission.plan import Affords


class Moment(NamedTuple):
    now_ms: float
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
    @property
    def expected_wait_ms(self) -> float:
        """How long a new session that came now would be parked."""

    def review(
        self, running: Collection[C], waiting: Collection[C], now_ms: float
    ) -> dict[C, Standing]:
        """The standing that each waiting request should have."""

    def affords(
        self, running: Collection[C], offered: Collection[C], moment: Moment
    ) -> Affords: ...

    def hit_density(self, parked: Candidate, now_ms: float) -> float:
        """What the KV of a parked request is worth, on the scale of an idle session's."""


class NoControl:
    """The paper's rule: nobody is parked or paced."""

    reason_off = "--coda-overload is off"
    engaged = keeps_pace = False
    average_load = expected_wait_ms = 0.0

    def review(
        self, running: Collection[C], waiting: Collection[C], now_ms: float
    ) -> dict[C, Standing]:
        return dict.fromkeys(waiting, Standing.READY)

    def affords(self, running: Collection[C], offered: Collection[C], moment: Moment) -> Affords:
        return lambda *_: True

    def hit_density(self, parked: Candidate, now_ms: float) -> float:
        return 0.0
