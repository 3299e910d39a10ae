"""Runs in which copies of one session all start at once, in exact mode on seed 10."""

from __future__ import annotations

from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.simulate.spec import Fleet, RunSpec
from coda_sglang.simulate.sweep import specs_of
from coda_sglang.simulate.systems import node_of, system_of
from coda_sglang.traces.trace import Session


def burst(
    fleets: list[Fleet], gpu: str, session: Session, copies: int, shared_tokens: int, label: str
) -> list[RunSpec]:
    node = node_of(gpu=gpu)
    return specs_of(
        fleets,
        [Load(sessions=copies, once=True, ramp_s=0.0, warmup_s=0.0, duration_s=None)],
        [WorkloadOptions(seed=10, preamble_tokens=shared_tokens, min_rounds=1)],
        *(system_of(node, mode="exact"), Slo(), node.hardware, [session], label, True),
    )
