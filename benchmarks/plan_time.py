"""Times the cohort planner, as a ratio to sorting the same batch.

    python benchmarks/plan_time.py

Each figure is the least thread CPU time of 1,000 interleaved rounds, so a busy machine matters
little. Every model weight is in use, and every timed plan ends in a split.
"""

from __future__ import annotations

import random
import time
from functools import partial

from coda_sglang.attention.cohorts import COHORT, Planner
from coda_sglang.attention.cost import (
    ANY_SHAPE,
    AttentionCosts,
    DurationModel,
    DurationWeights,
    GainModel,
    GainWeights,
)

ROUNDS, BATCHES = 1000, 10


def planners() -> dict[str, Planner]:
    weights = DurationWeights(0.1, 0.01, 0.01, 1e-6, 0.01, 1e-6, 1e-5, 1e-5)
    duration = DurationModel(weights, ANY_SHAPE, 0.01, slots=66)
    paired = GainModel(GainWeights(0.5, *[1e-3] * 11), ANY_SHAPE, 0.01, slots=66)
    return {
        "forced": Planner("cohort"),
        "durations": Planner("auto", AttentionCosts(duration, duration, balanced=duration)),
        "paired": Planner("auto", AttentionCosts(duration, paired=paired, balanced=duration)),
    }


def sort(lengths: list[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lengths.__getitem__)


def main() -> None:
    rng = random.Random(0)
    for requests in (8, 64, 256):
        spread = [int(4096 * 32 ** (i / (requests - 1))) for i in range(requests)]
        batches = [rng.sample(spread, requests) for _ in range(BATCHES)]
        calls = {"sort": sort} | {name: planner.plan for name, planner in planners().items()}
        assert all(p.plan(b).path == COHORT for p in planners().values() for b in batches)
        least = dict.fromkeys(calls, float("inf"))
        for _ in range(ROUNDS):
            for name, call in calls.items():
                run = partial(list, map(call, batches))
                start = time.thread_time()
                run()
                least[name] = min(least[name], (time.thread_time() - start) / BATCHES)
        cells = (f"{n} {s * 1e6:.0f} us ({s / least['sort']:.1f}x)" for n, s in least.items())
        print(f"{requests:3} requests:", ", ".join(cells))


if __name__ == "__main__":
    main()
