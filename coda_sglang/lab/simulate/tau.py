"""Picks tau from a sweep: the lowest p99 TTFT among the values with the best SLO throughput."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from coda_sglang.config import CodaConfig

# Smaller differences than these are no reason to prefer a value.
_SAME_THROUGHPUT = 0.02
_SAME_WAIT = 0.05


@dataclass(frozen=True)
class Outcome:
    tau_ms: float
    # These have one value for each seed.
    slo_tps: Sequence[float]
    ttft_p99_s: Sequence[float]


def recommend(outcomes: Sequence[Outcome]) -> Outcome:
    """Returns the best outcome. Among ties, it picks the tau that is nearest the default."""
    best = max(outcomes, key=lambda outcome: statistics.mean(outcome.slo_tps))
    serving = [o for o in outcomes if _is_tied(o.slo_tps, best.slo_tps, _SAME_THROUGHPUT)]
    quickest = min(serving, key=lambda outcome: statistics.mean(outcome.ttft_p99_s))
    tied = [o for o in serving if _is_tied(o.ttft_p99_s, quickest.ttft_p99_s, _SAME_WAIT)]
    return min(tied, key=lambda outcome: abs(math.log(outcome.tau_ms / CodaConfig().tau_ms)))


def _is_tied(values: Sequence[float], best: Sequence[float], share: float) -> bool:
    """Compares seed by seed, because seeds differ far more than values of tau do."""
    gaps = [value - other for value, other in zip(values, best, strict=True)]
    standard_error = statistics.stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0.0
    return abs(statistics.mean(gaps)) <= max(share * statistics.mean(best), 2 * standard_error)
