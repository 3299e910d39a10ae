"""The cases with no session in them, in benchmarks/tables.py: 300 requests that come at once."""

from __future__ import annotations

from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.simulate.spec import Fleet, RunSpec
from coda_sglang.simulate.sweep import specs_of
from coda_sglang.simulate.systems import node_of, system_of
from coda_sglang.traces.trace import Round, Session

REQUESTS, REPLY = 300, 256
# The tokens that all prompts share, and each one's own.
CASES = {
    "Unrelated, of 300 tokens": (0, 300),
    "Unrelated, of 8,000 tokens": (0, 8_000),
    "Forks of 3,000 tokens": (3_000, 20),
    "Forks of 30,000 tokens": (30_000, 20),
}


def specs(gpu: str, case: str) -> list[RunSpec]:
    node, (shared, own) = node_of(gpu=gpu), CASES[case]
    request = Session("request", (Round(0, shared + own, REPLY, 0.0),))
    return specs_of(
        [Fleet(policy, "round_robin", 1) for policy in ("fcfs", "coda")],
        [Load(sessions=REQUESTS, once=True, ramp_s=0.0, warmup_s=0.0, duration_s=None)],
        [WorkloadOptions(seed=10, preamble_tokens=shared, min_rounds=1)],
        *(system_of(node, mode="exact"), Slo(), node.hardware, [request], case, True),
    )
