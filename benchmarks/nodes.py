"""The simulated nodes, and Coda beside the best stock policy on each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import pairwise
from statistics import mean
from typing import NamedTuple

from coda_sglang.lab.load.results import Run
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.plan.search import (
    AGING,
    MAX_RUNNING,
    SHORTEST,
    STOCK_POLICIES,
    WRITE_BACK,
    capped,
)
from coda_sglang.lab.simulate.hardware.setup import TOKEN_WEIGHTS, server_keywords
from coda_sglang.lab.simulate.node import Node
from coda_sglang.lab.simulate.spec import Fleet, RunSpec
from coda_sglang.lab.simulate.sweep import specs_of
from coda_sglang.lab.simulate.systems import node_of, system_of
from coda_sglang.lab.traces.trace import Session

Trace = tuple[list[Session], str]
Simulate = Callable[[list[RunSpec]], list[Run]]
ON_TIME = 0.9
SEEDS, WARMUP_S = (10, 11, 12), 900.0
# A node's stock policy is chosen in shorter runs, on a seed that is not published.
TRIAL_SEED, SHORT_WARMUP_S = 0, 300.0
# The values of --max-running-requests that the stock server tries.
CAPS = 4, 8, 16, 32
HEADINGS = (
    *("Output tok/s", "Tasks on time", "Tasks stalled", "p90 slowdown"),
    *("Requests on time", "Longest wait, s"),
)


class Case(NamedTuple):
    model: str
    gpu: str
    tp_size: int
    device_tokens: int
    host_tokens: int
    max_context: int
    max_gap_s: float
    loads: tuple[int, ...]
    storage_tokens: int = 0
    accept_length: float = 1.0
    kv_dtype: str = "fp8"
    seeds: tuple[int, ...] = SEEDS


_CODER = "Qwen3-Coder-30B-A3B-Instruct-FP8"
_MINIMAX = Case("MiniMax-M2.7", "h200", 4, 2_524_712, 5_049_424, 196_608, 3600, (90, 105, 130, 200))
_SMALL = Case("qwen3-30b-a3b", "h100", 1, 370_000, 1_050_000, 131_072, 300, (), 10**7, 1.0, "bf16")
HEADLINE = {
    "`coder`": Case(_CODER, "h100", 2, 2_237_040, 0, 262_144, 10, (18, 20, 26, 30, 128)),
    "`minimax`": _MINIMAX,
    "`minimax`, storage": _MINIMAX._replace(loads=(105, 130, 180), storage_tokens=4 * 10**7),
    "`small`, storage": _SMALL._replace(loads=(18, 24, 30, 40)),
}
OTHERS = {
    name: case._replace(seeds=SEEDS[:1])
    for name, case in {
        "`glm`": Case("GLM-5.2-NVFP4", "b300", 8, 3_312_504, 0, 10**6, 300, (32, 96), 0, 3.0),
        "`dense`": Case("Llama-3.1-70B-Instruct-FP8", "h200", 2, 10**6, 0, 131_072, 300, (12, 16)),
        "`a100`, storage": _SMALL._replace(gpu="a100", loads=(12, 24)),
    }.items()
}
# Loads are of four workers together.
ABLATION = {
    "B200": Case(_CODER, "b200", 1, 2_724_224, 5_448_448, 262_144, 10, (128,), seeds=SEEDS[:1]),
    "A100": _SMALL._replace(gpu="a100", loads=(56,), storage_tokens=4 * 10**7, seeds=SEEDS[:1]),
}


@cache
def _node(case: Case) -> Node:
    return node_of(None, case.gpu, case.model, case.tp_size, case.kv_dtype, case.accept_length)


def specs(
    case: Case, count: int, fleets: Sequence[Fleet], trace: Trace, warmup_s: float = WARMUP_S
) -> list[RunSpec]:
    node = _node(case._replace(seeds=()))
    times = {"warmup_s": warmup_s, "ramp_s": warmup_s / 3, "duration_s": 2 * warmup_s}
    limits = {"max_context": case.max_context, "max_gap_s": float(case.max_gap_s)}
    scale = 1 / TOKEN_WEIGHTS["fast"]
    sizes = ("device_tokens", "host_tokens", "storage_tokens")
    return specs_of(
        fleets,
        [Load(sessions=count, steady=True, **times)],
        [WorkloadOptions(seed=seed, length_scale=scale, **limits) for seed in case.seeds],
        system_of(node, **{size: getattr(case, size) for size in sizes}),
        *(Slo(), node.hardware, *trace, False),
    )


def alone(*policies: str) -> list[Fleet]:
    return [Fleet(policy, "round_robin", 1) for policy in policies]


def write_policy(case: Case) -> str:
    """With storage, both sides keep SGLang's default."""
    return WRITE_BACK if case.host_tokens and not case.storage_tokens else ""


class Contest(NamedTuple):
    """The runs at one load, one for each seed."""

    # `shortest-prefill-first`, with no cap on running requests.
    uncapped: list[Run]
    best_stock: list[Run]
    coda: list[Run]


def contests(simulate: Simulate, case: Case, trace: Trace) -> list[Contest]:
    def runs_of(policies: Iterable[str], count: int, seeds: tuple[int, ...]) -> list[Run]:
        fleets = alone(*dict.fromkeys(policies))
        warmup_s = SHORT_WARMUP_S if TRIAL_SEED in seeds else WARMUP_S
        return simulate(specs(case._replace(seeds=seeds), count, fleets, trace, warmup_s))

    writing, trial = write_policy(case), (TRIAL_SEED,)
    policies = [policy + writing for policy in STOCK_POLICIES]
    winner = _best_policy(runs_of(policies, case.loads[(len(case.loads) - 1) // 2], trial))
    # Of caps that tie, the largest wins, since it delays the fewest requests.
    caps = [capped(cap) + writing for cap in reversed(CAPS) if cap < case.loads[0]]
    cap_trials = [runs_of(caps, count, trial) for count in case.loads]
    node_cap = _best_policy(run for runs in cap_trials for run in runs)
    shortest = [policy for policy in policies if policy.startswith(SHORTEST)]
    by_load = []
    # A winner at one load can collapse at another, so each load has its own best stock policy.
    for count, trials in zip(case.loads, cap_trials, strict=True):
        candidates = *shortest, winner, _best_policy(trials)
        best = _best_policy(runs_of(candidates, count, case.seeds[:1]))
        finalists = SHORTEST + writing, best, node_cap, "coda" + writing
        *stocks, coda = (runs_of([policy], count, case.seeds) for policy in finalists)
        by_load.append(Contest(stocks[0], max(stocks, key=on_time), coda))
    return by_load


def _best_policy(runs: Iterable[Run]) -> str:
    """Returns the policy with the most tasks on time, over its runs."""
    by_policy = defaultdict(list)
    for run in runs:
        by_policy[run.labels.policy].append(run)
    return max(by_policy, key=lambda policy: on_time(by_policy[policy]))


def on_time(runs: Sequence[Run]) -> float:
    return average(runs, "task_slo_share")


def carried(loads: Sequence[int], shares: Sequence[float]) -> str:
    """The load at which the share of tasks on time falls below 90%, by linear interpolation."""
    if shares[0] < ON_TIME:
        return f"under {loads[0]}"
    for (lighter, above), (heavier, below) in pairwise(zip(loads, shares, strict=True)):
        if below < ON_TIME:
            return str(int(lighter + (heavier - lighter) * (above - ON_TIME) / (above - below)))
    return f"over {loads[-1]}"


def label(policy: str) -> str:
    keywords = server_keywords(policy)
    name, cap = keywords["schedule_policy"], keywords.get(MAX_RUNNING)
    text = "**`coda`**" if name == "coda" else f"`{name}`"
    return text + ", aging" * (AGING in keywords) + f", cap {cap}" * bool(cap)


def average(runs: Sequence[Run], metric: str) -> float:
    return mean(getattr(run.metrics, metric) or 0 for run in runs)


def figures(runs: Sequence[Run]) -> tuple[str, ...]:
    return (
        f"{average(runs, 'output_tps'):.0f}",
        f"{on_time(runs):.0%}",
        f"{average(runs, 'task_stall_share'):.0%}",
        f"{average(runs, 'task_slowdown_p90'):.1f}",
        f"{average(runs, 'slo_share'):.0%}",
        f"{max(run.metrics.ttft_max_s or 0 for run in runs):,.0f}",
    )
