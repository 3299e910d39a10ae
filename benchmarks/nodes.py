"""The headline: current models, beside the best stock policy and its best flags."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from statistics import mean
from typing import NamedTuple

from coda_sglang.bench.results import Run
from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.engine.offline.sim.setup import TOKEN_WEIGHTS
from coda_sglang.simulate.node import Node
from coda_sglang.simulate.search import AGING, STOCK_POLICIES, WRITE_BACK
from coda_sglang.simulate.spec import Fleet, RunSpec
from coda_sglang.simulate.sweep import specs_of
from coda_sglang.simulate.systems import node_of, system_of
from coda_sglang.traces.trace import Session

Trace = tuple[list[Session], str]
_SIZES = "device_tokens", "host_tokens", "storage_tokens"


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
    storage_tokens: int = 0


NODES = {
    "coder": Case(
        "Qwen3-Coder-30B-A3B-Instruct-FP8", "h100", 2, 1, 2_237_040, 0, 262_144, 10, (20, 26, 128)
    ),
    "glm": Case("GLM-5.2-NVFP4", "b300", 8, 3, 3_312_504, 0, 1_000_000, 300, (24, 32, 96)),
    "minimax": Case(
        "MiniMax-M2.7", "h200", 4, 1, 2_524_712, 5_049_424, 196_608, 3600, (100, 130, 200)
    ),
}
STORED = {"minimax": NODES["minimax"]._replace(loads=(120, 135, 180), storage_tokens=40_000_000)}
DENSE = {
    "dense": Case(
        "nvidia/Llama-3.1-70B-Instruct-FP8", "h200", 2, 1, 1_000_000, 0, 131_072, 300, (10, 12, 16)
    )
}
SHORTEST = "shortest-prefill-first"
SEEDS, WARMUP_S = (10,), 900.0
# A node's stock policy and its flags are chosen in shorter runs, on a seed that is not published.
TRIAL_SEED, TRIAL_WARMUP_S = 0, 300.0
HEADINGS = (
    *("Node", "Sessions", "Policy", "Output tok/s", "Tasks on time", "Tasks stalled"),
    *("p90 slowdown", "Long tasks' slowdown", "Requests on time", "Longest wait, s"),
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
        [Load(sessions=count, steady=True, **times)],
        [WorkloadOptions(seed=seed, length_scale=scale, **limits) for seed in seeds],
        system_of(node, **{size: getattr(case, size) for size in _SIZES}),
        *(Slo(), node.hardware, *trace, False),
    )


def rows(
    simulate: Callable[[list[RunSpec]], list[Run]],
    trace: Trace,
    cases: dict[str, Case],
    loads: slice = slice(None),
) -> Iterator[Sequence[object]]:
    yield HEADINGS
    for name, case in cases.items():
        # With storage, both sides keep SGLang's default write policy.
        writing = WRITE_BACK if case.host_tokens and not case.storage_tokens else ""
        candidates = [policy + writing for policy in STOCK_POLICIES]
        trials = simulate(specs(case, case.loads[1], candidates, trace, is_trial=True))
        # A trial at one load can miss that the winner collapses at another.
        stock = dict.fromkeys((SHORTEST + writing, max(trials, key=_on_time).labels.policy))
        policies = *stock, "coda" + writing
        runs = simulate([s for n in case.loads[loads] for s in specs(case, n, policies, trace)])
        for count in case.loads[loads]:
            *others, codas = (
                [run for run in runs if (run.load.sessions, run.labels.policy) == (count, policy)]
                for policy in policies
            )
            for own in (max(others, key=lambda some: sum(map(_on_time, some))), codas):
                yield f"`{name}`", count, label(own[0].labels.policy), *figures(own)


def _on_time(run: Run) -> float:
    return run.metrics.slo_tps


def label(policy: str) -> str:
    name, has_aging, _ = policy.removesuffix(WRITE_BACK).partition(f":{AGING}")
    flags = ", aging" * bool(has_aging) + ", write-back" * policy.endswith(WRITE_BACK)
    return ("**`coda`**" if name == "coda" else f"`{name}`") + flags


def average(runs: Sequence[Run], metric: str) -> float:
    return mean(getattr(run.metrics, metric) or 0 for run in runs)


def figures(runs: Sequence[Run]) -> tuple[str, ...]:
    return (
        f"{average(runs, 'output_tps'):.0f}",
        f"{average(runs, 'task_slo_share'):.0%}",
        f"{average(runs, 'task_stall_share'):.0%}",
        f"{average(runs, 'task_slowdown_p90'):.1f}",
        f"{average(runs, 'long_task_slowdown_p50'):.1f}",
        f"{average(runs, 'slo_share'):.0%}",
        f"{max(run.metrics.ttft_max_s or 0 for run in runs):,.0f}",
    )
