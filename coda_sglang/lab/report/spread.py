"""A metric over the seeds of one policy at one load."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from coda_sglang.lab.load.results import Run


@dataclass(frozen=True)
class Spread:
    """The mean and the range. A few seeds are too few for a confidence interval."""

    mean: float
    low: float
    high: float


def spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return Spread(fmean(known), min(known), max(known)) if known else None


def metric_spread(runs: Iterable[Run], metric: str) -> Spread | None:
    return spread(getattr(run.metrics, metric) for run in runs)
