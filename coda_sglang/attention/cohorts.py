"""Compatibility-aware execution admission (section 4.3): how one decode step's attention runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import inf
from typing import NamedTuple

from coda_sglang.attention.cost import (
    ANY_SHAPE,
    AttentionCosts,
    Batch,
    DurationModel,
    DurationWeights,
)

SINGLE, COHORT, BALANCED = "single", "cohort", "balanced"
WHY_SINGLE = BATCH_SIZE, SIMILAR_LENGTHS, NO_GAIN = "batch_size", "similar_lengths", "no_gain"
# These back ends give every request the same number of thread blocks, so a decode step takes as
# long as if every context were the longest.
UNBALANCED_BACKENDS = "trtllm_mha", "trtllm_mla"

# Appendix A's cohort parameters.
MIN_REQUESTS = 4
MIN_RATIO = 1.5
MIN_COHORT = 2
MIN_COHORT_PERCENT = 35
LAUNCH_MS = 0.3
MIN_GAIN = 0.05

# With no profile, a forced split takes the cut that leaves the least padding.
_PADDING = DurationModel(DurationWeights(padded=1.0), ANY_SHAPE)


class Plan(NamedTuple):
    path: str = SINGLE
    # Equation 6: the batch's rows in each cohort, shortest context first.
    short: Sequence[int] = ()
    long: Sequence[int] = ()
    # For SINGLE, one of `WHY_SINGLE`.
    reason: str = ""


def feasible_cuts(requests: int) -> range:
    """The paper's K(t): the sizes that the shorter cohort may have."""
    least = max(MIN_COHORT, -(-requests * MIN_COHORT_PERCENT // 100))
    return range(least, requests - least + 1)


class Planner:
    """`mode` is --coda-attention, and `supported` holds the paths that the back end can run."""

    def __init__(
        self,
        mode: str,
        costs: AttentionCosts | None = None,
        supported: Collection[str] = (COHORT, BALANCED),
    ) -> None:
        self._costs = costs if mode == "auto" else None
        # The batch sizes at which each path may be chosen.
        sizes: dict[str, tuple[int, int]] = {}
        if mode == COHORT:
            sizes[COHORT] = MIN_REQUESTS, ANY_SHAPE.requests[1]
        elif mode == BALANCED:
            sizes[BALANCED] = ANY_SHAPE.requests
        elif mode == "auto" and costs is not None:
            if costs.paired or costs.cohort:
                low, high = (costs.paired or costs.single).domain.requests
                sizes[COHORT] = max(low, MIN_REQUESTS, costs.split_from_requests), high
            if costs.balanced:
                sizes[BALANCED] = costs.balanced.domain.requests
        self._sizes = {path: span for path, span in sizes.items() if path in supported}

    def paths(self, fewest: int = 1, most: int = ANY_SHAPE.requests[1]) -> list[str]:
        """The paths besides SINGLE that a batch of between `fewest` and `most` requests may get."""
        return [p for p, (low, high) in self._sizes.items() if max(low, fewest) <= min(high, most)]

    @property
    def is_always_balanced(self) -> bool:
        return self._costs is None and BALANCED in self._sizes

    def plan(self, lengths: Sequence[int]) -> Plan:
        """`lengths` counts each request's context, with the token that this step adds."""
        count, costs = len(lengths), self._costs
        paths = self.paths(count, count)
        # Forced `balanced` captures no other CUDA graph, so even an empty batch takes that path.
        if self.is_always_balanced:
            return Plan(BALANCED)
        if not paths:
            return Plan(reason=BATCH_SIZE)
        # Equation 5.
        order = sorted(range(count), key=lengths.__getitem__)
        batch = Batch([lengths[row] for row in order])
        shortest, longest = batch.lengths[0], batch.lengths[-1]
        if shortest < 1:
            return Plan(reason=NO_GAIN)
        cut, cut_gain, balanced_gain = 0, -inf, -inf
        is_mixed = longest >= MIN_RATIO * shortest
        if COHORT in paths and is_mixed:
            cut, cut_gain = _best_cut(batch, costs)
        if BALANCED in paths and costs is not None and costs.balanced is not None:
            upper_ms = costs.balanced.whole_ms(batch) * (1 + costs.balanced.error)
            balanced_gain = _conservative_gain(batch, costs.single, upper_ms)
        if max(cut_gain, balanced_gain) < MIN_GAIN:
            return Plan(reason=NO_GAIN if is_mixed else SIMILAR_LENGTHS)
        if balanced_gain > cut_gain:
            return Plan(BALANCED)
        return Plan(COHORT, order[:cut], order[cut:])


def _best_cut(batch: Batch, costs: AttentionCosts | None) -> tuple[int, float]:
    """Returns equation 7's cut, and its gain less the models' error, which favours no cut."""
    cuts = feasible_cuts(len(batch.lengths))
    if costs is not None and costs.paired is not None:
        gains = costs.paired.gains(batch, cuts)
        best = max(gains)
        return _break_tie(cuts, gains, best), best - costs.paired.error
    model = costs.cohort if costs is not None and costs.cohort is not None else _PADDING
    times = model.split_ms(batch, cuts)
    best = min(times)
    cut = _break_tie(cuts, times, best)
    if costs is None:
        return cut, inf
    return cut, _conservative_gain(batch, costs.single, best * (1 + model.error) + LAUNCH_MS)


def _break_tie(cuts: range, scores: list[float], best: float) -> int:
    """Returns the cut with the best score. Ties go to the more balanced cut, then the smaller."""
    if scores.count(best) == 1:
        return cuts[scores.index(best)]
    tied = [cut for cut, score in zip(cuts, scores, strict=True) if score == best]
    requests = cuts[0] + cuts[-1]
    return min(tied, key=lambda cut: abs(2 * cut - requests))


def _conservative_gain(batch: Batch, single: DurationModel, upper_ms: float) -> float:
    lower_ms = single.whole_ms(batch) * (1 - single.error)
    return -inf if lower_ms == inf else (lower_ms - upper_ms) / lower_ms
