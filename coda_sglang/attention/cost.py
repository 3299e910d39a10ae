"""What a decode step's attention costs: Appendix A's duration and paired-gain models.

Both are linear in their weights. A fit gets its design matrix from `features`, which evaluates
the very formula that the planner does. Logarithms are to base 2.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import hypot, inf, log2, sqrt
from operator import add, mul
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Domain:
    """The shapes that were measured, as closed ranges. Nothing is predicted outside them."""

    requests: tuple[int, int]
    total_tokens: tuple[int, int]
    longest_tokens: tuple[int, int]

    def __post_init__(self) -> None:
        for name in ("requests", "total_tokens", "longest_tokens"):
            low, high = getattr(self, name)
            if not 1 <= low <= high:
                raise ValueError(f"{name} must be a range from 1 or more, not {low} to {high}")

    def holds(self, requests: float, total: float, longest: float) -> bool:
        return (
            self.requests[0] <= requests <= self.requests[1]
            and self.total_tokens[0] <= total <= self.total_tokens[1]
            and self.longest_tokens[0] <= longest <= self.longest_tokens[1]
        )


# A launch's requests, total length, sum of squared lengths and longest length. They are floats
# because Python multiplies those several times faster than large integers.
Launch = tuple[float, float, float, float]


class Batch:
    """A batch's context lengths in ascending order, as one launch and as cohorts."""

    __slots__ = ("lengths", "whole")

    def __init__(self, ascending: Iterable[int]) -> None:
        self.lengths = lengths = list(map(float, ascending))
        self.whole: Launch = float(len(lengths)), sum(lengths), hypot(*lengths) ** 2, lengths[-1]

    def shorter_cohorts(self, cuts: range) -> list[Launch]:
        first, added = self.lengths[: cuts.start], self.lengths[cuts.start : cuts.stop - 1]
        totals = accumulate(added, initial=sum(first))
        squares = accumulate(map(mul, added, added), initial=hypot(*first) ** 2)
        return list(zip(map(float, cuts), totals, squares, [first[-1], *added], strict=True))


class DurationWeights(NamedTuple):
    constant: float = 0.0
    # The paper's features.
    requests: float = 0.0
    log_total: float = 0.0
    longest: float = 0.0
    variation: float = 0.0
    # Reading the KV once.
    total: float = 0.0
    # Requests times the longest context: the work of a kernel that pads.
    padded: float = 0.0
    # The longest context over the work slots that the other requests leave to it.
    tail: float = 0.0


@dataclass(frozen=True, slots=True)
class DurationModel:
    """Predicts the milliseconds of one attention launch, summed over all layers."""

    weights: DurationWeights
    domain: Domain
    # Held-out measurements lie within this share of the prediction.
    error: float = 0.0
    # FlashInfer shares 2 x SMs / KV heads work slots among a launch's requests.
    slots: int = 1

    @staticmethod
    def features(lengths: Sequence[int], slots: int = 1) -> list[float]:
        whole = [Batch(sorted(lengths)).whole]
        units = (DurationWeights(**{name: 1.0}) for name in DurationWeights._fields)
        return [DurationModel(unit, ANY_SHAPE, slots=slots)._linear(whole)[0] for unit in units]

    def whole_ms(self, batch: Batch) -> float:
        return self._ms([batch.whole])[0]

    def split_ms(self, batch: Batch, cuts: range) -> list[float]:
        """Returns, for each cut, the sum of its two cohorts' times."""
        count, total, squares, longest = batch.whole
        shorter = batch.shorter_cohorts(cuts)
        longer = [(count - n, total - t, squares - s, longest) for n, t, s, _ in shorter]
        return list(map(add, self._ms(shorter), self._ms(longer)))

    def _ms(self, launches: list[Launch]) -> list[float]:
        """Predicts each launch's time. It is infinite outside the domain, or if not positive."""
        times, holds = self._linear(launches), self.domain.holds
        # The launches are nested, so the domain holds them all if it holds these two.
        ends = launches[0], launches[-1]
        if min(times) > 0 and all(holds(n, total, longest) for n, total, _, longest in ends):
            return times
        return [
            ms if ms > 0 and holds(n, total, longest) else inf
            for ms, (n, total, _, longest) in zip(times, launches, strict=True)
        ]

    def _linear(self, launches: list[Launch]) -> list[float]:
        weights, slots = self.weights, float(self.slots)
        constant, by_request, by_log, by_longest, by_variation, by_token, padded, tail = weights
        return [
            constant
            + by_request * n
            + by_log * log2(total)
            # Rounding can take a uniform batch's variance just under zero.
            + by_variation * sqrt(abs(n * squares - total * total)) / total
            + by_token * total
            + (by_longest + padded * n + (tail / (slots - n + 1.0) if slots > n else tail))
            * longest
            for n, total, squares, longest in launches
        ]


class GainWeights(NamedTuple):
    constant: float = 0.0
    # The paper's features, of the whole batch...
    requests: float = 0.0
    log_total: float = 0.0
    log_longest: float = 0.0
    variation: float = 0.0
    log_ratio: float = 0.0
    # ...and of the cut. The longer cohort's longest context is the batch's.
    cut_fraction: float = 0.0
    log_short_total: float = 0.0
    log_long_total: float = 0.0
    log_short_longest: float = 0.0
    # The shares of the batch's `padded` and `tail` (see DurationWeights) left after the cut.
    padded_share: float = 0.0
    tail_share: float = 0.0


@dataclass(frozen=True, slots=True)
class GainModel:
    """Predicts the share of attention time that a cut saves, the second launch's cost included."""

    weights: GainWeights
    domain: Domain
    # Held-out gains fall no further than this below the prediction.
    error: float = 0.0
    slots: int = 1

    @staticmethod
    def features(lengths: Sequence[int], cut: int, slots: int = 1) -> list[float]:
        batch, cuts = Batch(sorted(lengths)), range(cut, cut + 1)
        units = (GainWeights(**{name: 1.0}) for name in GainWeights._fields)
        return [GainModel(unit, ANY_SHAPE, slots=slots).gains(batch, cuts)[0] for unit in units]

    def gains(self, batch: Batch, cuts: range) -> list[float]:
        count, total, squares, longest = batch.whole
        if not self.domain.holds(count, total, longest):
            return [-inf] * len(cuts)
        weights, slots = self.weights, float(self.slots)
        shared = (
            weights.constant
            + weights.requests * count
            + weights.log_total * log2(total)
            + weights.log_longest * log2(longest)
            + weights.variation * sqrt(abs(count * squares - total * total)) / total
            + weights.log_ratio * log2(longest / batch.lengths[0])
        )
        by_cut, padded = weights.cut_fraction / count, weights.padded_share / (count * longest)
        tail = weights.tail_share * max(slots - count + 1, 1) / longest
        gains = []
        for cut, short_total, _, short_longest in batch.shorter_cohorts(cuts):
            rest = count - cut
            gains.append(
                shared
                + by_cut * cut
                + weights.log_short_total * log2(short_total)
                + weights.log_long_total * log2(total - short_total)
                + weights.log_short_longest * log2(short_longest)
                + (padded * cut + (tail / (slots - cut + 1.0) if slots > cut else tail))
                * short_longest
                + (padded * rest + (tail / (slots - rest + 1.0) if slots > rest else tail))
                * longest
            )
        return gains


@dataclass(frozen=True, slots=True)
class AttentionCosts:
    """A profile's attention models. A path with no model is never chosen."""

    # The whole batch on SGLang's own back end.
    single: DurationModel
    # One cohort's launch. The paper uses `single` for this too.
    cohort: DurationModel | None = None
    # If present, this model chooses the cut in place of `cohort`.
    paired: GainModel | None = None
    balanced: DurationModel | None = None
    # The smallest batch that a split can speed up. Smaller batches get no second CUDA graph.
    split_from_requests: int = 1


ANY_SHAPE = Domain((1, 1 << 29), (1, 1 << 62), (1, 1 << 29))
