"""The cases of current models with no storage, in benchmarks/tables.py."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from coda_sglang.bench.results import Run
from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.engine.offline.sim.setup import TOKEN_WEIGHTS
from coda_sglang.simulate.spec import Fleet, RunSpec
from coda_sglang.simulate.sweep import specs_of
from coda_sglang.simulate.systems import node_of, system_of
from coda_sglang.traces.trace import Session


class Node(NamedTuple):
    # A name in NVIDIA's tables, or a folder beside the traces that holds the model's config.json.
    model: str
    gpu: str
    tp_size: int
    device_tokens: int
    host_tokens: int
    max_context: int
    max_gap_s: float
    loads: tuple[int, ...]


NODES = {
    "coder": Node("qwen3-coder-30b-fp8", "h100", 2, 2_237_040, 0, 262_144, 10.0, (16, 32, 64, 128)),
    "glm": Node("nvidia/GLM-5.2-NVFP4", "b300", 8, 3_312_504, 0, 1_000_000, 300.0, (24, 48, 96)),
    "minimax": Node(
        "MiniMaxAI/MiniMax-M2.7",
        "h200",
        4,
        2_524_712,
        5_049_424,
        196_608,
        3600.0,
        (70, 100, 130, 200),
    ),
}
POLICIES = "fcfs", "lpm", "hrrn", "shortest-prefill-first", "coda"
HEADINGS = (
    *("Node", "Sessions", "Policy", "Output tok/s", "On time"),
    *("p90 tok/s", "Tasks stalled", "Longest wait, s"),
)


def specs(
    name: str, count: int, folder: Path, sessions: list[Session], label: str
) -> list[RunSpec]:
    case = NODES[name]
    model = case.model if "/" in case.model else str(folder / case.model)
    node = node_of(gpu=case.gpu, model=model, tp_size=case.tp_size, kv_dtype="fp8")
    workload = WorkloadOptions(
        seed=10,
        max_context=case.max_context,
        max_gap_s=case.max_gap_s,
        length_scale=1 / TOKEN_WEIGHTS["fast"],
    )
    return specs_of(
        [Fleet(policy, "round_robin", 1) for policy in POLICIES],
        [Load(sessions=count, steady=True, warmup_s=900.0, duration_s=1800.0, timeout_s=7200.0)],
        [workload],
        system_of(node, device_tokens=case.device_tokens, host_tokens=case.host_tokens),
        *(Slo(), node.hardware, sessions, label, False),
    )


def figures(run: Run) -> tuple[str, ...]:
    metrics = run.metrics
    return (
        f"{metrics.output_tps:.0f}",
        f"{metrics.slo_share or 0:.0%}",
        f"{metrics.interactivity_p90 or 0:.1f}",
        f"{metrics.task_stall_share or 0:.0%}",
        f"{metrics.ttft_max_s or 0:,.0f}",
    )
