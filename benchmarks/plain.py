"""The cases with no session in them, in benchmarks/tables.py: 300 requests that come at once."""

from __future__ import annotations

from benchmarks.burst import burst
from coda_sglang.simulate.spec import Fleet, RunSpec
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
    shared, own = CASES[case]
    request = Session("request", (Round(0, shared + own, REPLY, 0.0),))
    fleets = [Fleet(policy, "round_robin", 1) for policy in ("fcfs", "coda")]
    return burst(fleets, gpu, request, REQUESTS, shared, case)
