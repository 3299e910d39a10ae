"""Fits the cost models. Nothing here reads a validation sample."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, nnls

from coda_calibration.measurements import AttentionSample, Measurements, Role, TransferSample
from coda_sglang.attention.cohorts import BALANCED, COHORT
from coda_sglang.attention.cost import DurationModel, DurationWeights, GainModel, GainWeights
from coda_sglang.profile import Attention, Decode, Fit, Points, Prefill

# The largest relative difference from SGLang's output at which a path counts as correct. It is well
# above 16-bit rounding error, and far below the effect of a wrong row or a missed token.
MOST_DISAGREEMENT = 0.05
# The share of unseen shapes that an error bound is to cover.
_COVERAGE = 0.9
# A residual above this counts linearly, so that one disturbed measurement cannot steer a fit.
_OUTLIER = 0.05
# The largest error that a profile can state. A model with this error is useless.
_NO_BOUND = 0.999
_LEAST_MS = 1e-6
_DIGITS = 6

Array = NDArray[np.float64]


class _Sample(Protocol):
    @property
    def role(self) -> Role: ...


S = TypeVar("S", bound=_Sample)


def with_role(table: dict[str, S], *roles: Role) -> list[S]:
    return [sample for sample in table.values() if sample.role in roles]


def fit_curve(
    sizes: Sequence[int], ms: Sequence[float], knots: Iterable[int], *terms: Sequence[float]
) -> tuple[Points, list[float]]:
    """Fits a non-decreasing curve over size, plus a rate for each of the additive `terms`.

    The unknowns are the rises from one knot to the next. They and the rates cannot be negative.
    """
    at = sorted(set(knots))
    if len(at) == 1:
        at.append(at[0] + 1)
    rises = [np.interp(sizes, at[k : k + 2], (0, 1)) for k in range(len(at) - 1)]
    # Minimize relative errors, because times span several orders of magnitude.
    design = np.column_stack([np.ones(len(sizes)), *rises, *terms]) / np.array(ms)[:, None]
    scale = _scale(design)
    solution = nnls(design / scale, np.ones(len(sizes)), maxiter=10_000)[0] / scale
    heights = np.maximum(np.cumsum(solution[: len(at)]), _LEAST_MS)
    points = Points(sizes=tuple(at), ms=tuple(map(_rounded, heights)))
    return points, [_rounded(rate) for rate in solution[len(at) :]]


def fit_transfer(table: dict[str, TransferSample]) -> Points | None:
    if not (samples := with_role(table, "fitting")):
        return None
    sizes = [sample.tokens for sample in samples]
    return fit_curve(sizes, [median(sample.ms) for sample in samples], sizes)[0]


def fit_prefill(measurements: Measurements) -> Prefill:
    samples = with_role(measurements.prefill, "fitting")
    points, (by_pair, by_prefix) = fit_curve(
        [s.new for s in samples],
        [median(s.ms) for s in samples],
        [s.new for s in samples if not s.prefix],
        [s.new * (s.prefix + s.new / 2) for s in samples],
        [s.prefix for s in samples],
    )
    return Prefill(by_new_tokens=points, ms_per_token_pair=by_pair, ms_per_prefix_token=by_prefix)


def fit_decode(measurements: Measurements) -> Decode:
    samples = with_role(measurements.decode, "fitting")
    requests = [len(s.lengths) for s in samples]
    points, (by_token,) = fit_curve(
        requests, [median(s.ms) for s in samples], requests, [sum(s.lengths) for s in samples]
    )
    return Decode(by_requests=points, ms_per_context_token=by_token)


def worst_disagreement(measurements: Measurements, path: str) -> float:
    """A path that was never compared counts as wholly wrong."""
    return max((shape.get(path, 1.0) for shape in measurements.disagreement.values()), default=1.0)


def agreeing_paths(measurements: Measurements) -> list[str]:
    paths = measurements.deployment.paths
    return [path for path in paths if worst_disagreement(measurements, path) <= MOST_DISAGREEMENT]


def fit_attention(measurements: Measurements) -> Attention | None:
    samples = with_role(measurements.attention, "fitting", "calibration")
    paths, slots = agreeing_paths(measurements), measurements.deployment.slots

    def features(lengths: Sequence[int]) -> Array:
        return np.array(DurationModel.features(lengths, slots))

    def two_launches(sample: AttentionSample, cut: int) -> Array:
        ascending = sorted(sample.lengths)
        return features(ascending[:cut]) + features(ascending[cut:])

    single = _fit_duration([(s, [(features(s.lengths), s.single)]) for s in samples])
    if single is None:
        return None
    cohort = paired = balanced = None
    if COHORT in paths:
        cohort = _fit_duration(
            [(s, [(two_launches(s, cut), ms) for cut, ms in s.cuts.items()]) for s in samples]
        )
        paired = _fit_gain(samples, slots)
    if BALANCED in paths:
        balanced = _fit_duration(
            [(s, [(features(s.lengths), s.balanced)]) for s in samples if s.balanced]
        )
    requests = _span(len(s.lengths) for s in samples)
    return Attention(
        requests=requests,
        total_tokens=_span(sum(s.lengths) for s in samples),
        longest_tokens=_span(max(s.lengths) for s in samples),
        slots=slots,
        split_from_requests=requests[0],
        single=single,
        cohort=_if_bounded(cohort),
        paired=_if_bounded(paired),
        balanced=_if_bounded(balanced),
    )


def _fit_duration(
    shapes: Sequence[tuple[AttentionSample, Sequence[tuple[Array, list[float]]]]],
) -> Fit | None:
    # Each row is divided by its measured time, so a perfect prediction is 1.
    rows = [(s.role, np.array([x / median(ms) for x, ms in runs])) for s, runs in shapes if runs]
    if not (fitting := [shape for role, shape in rows if role == "fitting"]):
        return None
    design = np.concatenate(fitting)
    weights = _solve(design, np.ones(len(design)))
    misses = [
        float(np.abs(1 / np.maximum(shape @ weights, _LEAST_MS) - 1).max())
        for role, shape in rows
        if role == "calibration"
    ]
    return _bounded(DurationWeights._fields, weights, misses)


def _fit_gain(samples: Sequence[AttentionSample], slots: int) -> Fit | None:
    rows = [
        (
            s.role,
            np.array([GainModel.features(s.lengths, cut, slots) for cut in s.cuts]),
            np.array([s.gain(ms) for ms in s.cuts.values()]),
        )
        for s in samples
        if s.cuts
    ]
    if not (fitting := [(x, gains) for role, x, gains in rows if role == "fitting"]):
        return None
    weights = _solve(*(np.concatenate(column) for column in zip(*fitting, strict=True)))
    # Take one error for each shape, because the cuts of a shape share their noise.
    misses = [
        float((x @ weights - gains).max()) for role, x, gains in rows if role == "calibration"
    ]
    return _bounded(GainWeights._fields, weights, misses)


def _solve(design: Array, target: Array) -> Array:
    scale = _scale(design)
    scaled = design / scale
    start = np.linalg.lstsq(scaled, target, rcond=1e-6)[0]
    # The slight ridge keeps features that move together from taking huge opposite weights.
    stacked = np.vstack([scaled, 1e-3 * np.eye(len(scale))])
    wanted = np.concatenate([target, np.zeros(len(scale))])
    robust = least_squares(
        lambda x: stacked @ x - wanted, start, lambda _: stacked, loss="soft_l1", f_scale=_OUTLIER
    )
    return np.array([_rounded(weight) for weight in robust.x / scale])


def _bounded(names: Sequence[str], weights: Array, misses: Sequence[float]) -> Fit | None:
    """Returns the fit with a split-conformal error bound, or None if there are too few `misses`."""
    rank = math.ceil((len(misses) + 1) * _COVERAGE)
    if rank > len(misses):
        return None
    error = min(_rounded(max(0.0, sorted(misses)[rank - 1])), _NO_BOUND)
    return Fit(weights=dict(zip(names, weights.tolist(), strict=True)), error=error)


def _if_bounded(model: Fit | None) -> Fit | None:
    return model if model and model.error < _NO_BOUND else None


def _scale(design: Array) -> Array:
    largest: Array = np.abs(design).max(axis=0)
    return np.where(largest > 0, largest, 1.0)


def _span(values: Iterable[int]) -> tuple[int, int]:
    ascending = sorted(values)
    return ascending[0], ascending[-1]


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
