"""The headline: current models with no storage, beside the best stock policy and its best flags."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from statistics import mean
from typing import NamedTuple

from coda_sglang.bench.results import Run
from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.engine.offline.sim.setup import TOKEN_WEIGHTS
from coda_sglang.simulate.node import Node
from coda_sglang.simulate.search import STOCK_POLICIES, WRITE_BACK
from coda_sglang.simulate.spec import Fleet, RunSpec
from coda_sglang.simulate.sweep import specs_of
from coda_sglang.simulate.systems import node_of, system_of
from coda_sglang.traces.trace import Session

Trace = tuple[list[Session], str]


class Case(NamedTuple):
    model: str
    gpu: str
    tp_size: int
    accept_length: float
    device_tokens: int
    host_tokens: int
    max_context: int
    max_gap_s: float
    loads: tuple[int, ...]


NODES = {
    "coder": Case(
        "Qwen3-Coder-30B-A3B-Instruct-FP8", "h100", 2, 1, 2_237_040, 0, 262_144, 10, (16, 32, 128)
    ),
    "glm": Case("GLM-5.2-NVFP4", "b300", 8, 3, 3_312_504, 0, 1_000_000, 300, (24, 48, 96)),
    "minimax": Case(
        "MiniMax-M2.7", "h200", 4, 1, 2_524_712, 5_049_424, 196_608, 3600, (70, 130, 200)
    ),
}
SEEDS, WARMUP_S = (10, 11, 12), 900.0
# The stock policy and its flags are chosen in shorter runs, on a seed that is not published.
TRIAL_SEED, TRIAL_WARMUP_S = 0, 300.0
HEADINGS = (
    *("Node", "Sessions", "Policy", "Output tok/s", "On time"),
    *("p90 tok/s", "Tasks stalled", "Longest wait, s"),
)


@cache
def _node(case: Case) -> Node:
    return node_of(None, case.gpu, case.model, case.tp_size, "fp8", float(case.accept_length))


def specs(
    case: Case,
    count: int,
    policies: Sequence[str],
    trace: Trace,
    is_trial: bool = False,
    routing: str = "round_robin",
    workers: int = 1,
) -> list[RunSpec]:
    node = _node(case)
    seeds, warmup_s = ((TRIAL_SEED,), TRIAL_WARMUP_S) if is_trial else (SEEDS, WARMUP_S)
    times = {"warmup_s": warmup_s, "ramp_s": warmup_s / 3, "duration_s": 2 * warmup_s}
    limits = {"max_context": case.max_context, "max_gap_s": float(case.max_gap_s)}
    scale = 1 / TOKEN_WEIGHTS["fast"]
    return specs_of(
        [Fleet(policy, routing, workers) for policy in policies],
        [Load(sessions=count, steady=True, timeout_s=7200.0, **times)],
        [WorkloadOptions(seed=seed, length_scale=scale, **limits) for seed in seeds],
        system_of(node, device_tokens=case.device_tokens, host_tokens=case.host_tokens),
        *(Slo(), node.hardware, *trace, False),
    )


def rows(
    simulate: Callable[[list[RunSpec]], list[Run]], trace: Trace, loads: slice = slice(None)
) -> Iterator[Sequence[object]]:
    yield HEADINGS
    for name, case in NODES.items():
        writing = WRITE_BACK if case.host_tokens else ""
        # Write-back is tried for every policy, and the default for the one that thrashes least.
        candidates = dict.fromkeys([*(p + writing for p in STOCK_POLICIES), STOCK_POLICIES[1]])
        for count in case.loads[loads]:
            trials = simulate(specs(case, count, list(candidates), trace, is_trial=True))
            best = max(trials, key=lambda run: run.metrics.output_tps).labels.policy
            runs = simulate(specs(case, count, (best, "coda" + writing), trace))
            for some in (runs[: len(SEEDS)], runs[len(SEEDS) :]):
                yield f"`{name}`", count, label(some[0].labels.policy), *figures(some)


def write_policies(
    simulate: Callable[[list[RunSpec]], list[Run]], trace: Trace
) -> Iterator[Sequence[object]]:
    """On the first seed, at the heaviest load of the node that has a host tier."""
    yield HEADINGS[2:]
    case = NODES["minimax"]
    policies = ["".join(pair) for pair in product((STOCK_POLICIES[1], "coda"), ("", WRITE_BACK))]
    for run in simulate(specs(case, case.loads[-1], policies, trace)[:: len(SEEDS)]):
        yield label(run.labels.policy), *figures([run])


def label(policy: str) -> str:
    name = policy.removesuffix(WRITE_BACK)
    return ("**`coda`**" if name == "coda" else f"`{name}`") + ", write-back" * (name != policy)


def average(runs: Sequence[Run], metric: str) -> float:
    return mean(getattr(run.metrics, metric) or 0 for run in runs)


def figures(runs: Sequence[Run]) -> tuple[str, ...]:
    return (
        f"{average(runs, 'output_tps'):.0f}",
        f"{average(runs, 'slo_share'):.0%}",
        f"{average(runs, 'interactivity_p90'):.1f}",
        f"{average(runs, 'task_stall_share'):.0%}",
        f"{max(run.metrics.ttft_max_s or 0 for run in runs):,.0f}",
    )
