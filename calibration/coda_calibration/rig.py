"""What calibration can ask of a deployment. Each answer has one time for each run, in ms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from coda_calibration.measurements import Deployment


class Prefills(NamedTuple):
    """With the sizes that ran: the cache matches whole pages, or may be off."""

    new: int
    prefix: int
    ms: list[float]


class Rig(Protocol):
    def describe(self) -> Deployment: ...
    def prefill(self, new: int, prefix: int, runs: int) -> Prefills: ...
    def decode(self, lengths: Sequence[int], runs: int) -> list[float]: ...
    def restore(self, tokens: int, runs: int) -> list[float]: ...
    def load(self, tokens: int, runs: int) -> list[float]: ...

    def attention(
        self, lengths: Sequence[int], cuts: Sequence[int], paths: Sequence[str], runs: int
    ) -> list[dict[str, list[float]]]:
        """Two passes over the paths, the second in reverse, so that a drift favours none."""

    def disagreement(self, lengths: Sequence[int], cut: int) -> dict[str, float]: ...
