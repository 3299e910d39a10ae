"""The operations that calibration times on a deployment. Each returns one time a run, in ms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from coda_calibration.measurements import Deployment


class Prefills(NamedTuple):
    """Prefill times, with the actual sizes. The cache matches whole pages, or may be disabled."""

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
        """Times the paths in two passes, the second in reverse, so that drift favours none."""

    def disagreement(self, lengths: Sequence[int], cut: int) -> dict[str, float]: ...
