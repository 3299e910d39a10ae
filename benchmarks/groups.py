"""Simulates a group of requests with one prompt, as in RL rollouts, on several H100 workers.

    python -m benchmarks.groups

Its members start at once, and each then takes two more turns of its own.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from statistics import mean

from msgspec import structs

from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.simulate.pool import simulate_all
from coda_sglang.simulate.spec import Fleet
from coda_sglang.simulate.sweep import specs_of
from coda_sglang.simulate.systems import node_of, system_of
from coda_sglang.traces.trace import Round, Session

REPLY, TOOL_RESULT, TURNS = 800, 800, 3
# Workers, members and the prompt's tokens.
CASES = list(product((2, 4), (8, 16), (640, 16_000)))


def member(prompt: int) -> Session:
    rounds = [Round(0, prompt, REPLY, 1.0)]
    while len(rounds) < TURNS:
        rounds.append(Round(rounds[-1].context_len, TOOL_RESULT, REPLY, 1.0))
    return Session("member", tuple(rounds))


def main() -> None:
    node = node_of(gpu="h100")
    system, specs = system_of(node), []
    for workers, members, prompt in CASES:
        fleets = [Fleet("coda", routing, workers) for routing in ("round_robin", "coda")]
        load = Load(sessions=members, once=True, ramp_s=0.0, warmup_s=0.0, duration_s=None)
        workload = WorkloadOptions(
            seed=10, preamble_tokens=prompt, min_rounds=1, length_scale=1 / 8
        )
        for spec in specs_of(
            fleets, [load], [workload], system, Slo(), node.hardware, [member(prompt)], "", True
        ):
            labels = structs.replace(spec.labels, trace=str(prompt))
            specs.append(replace(spec, labels=labels, has_one_first_prompt=True))
    runs = {
        (run.labels.workers, run.load.sessions, int(run.labels.trace), run.labels.routing): run
        for run in simulate_all(specs)
    }
    print(
        "| Workers | Members | Prompt | `round_robin`, s | `coda`, s | Ratio | Later turns' cache |"
    )
    print("|---|---|---|---|---|---|---|")
    for case in CASES:
        stock, coda = (runs[*case, routing] for routing in ("round_robin", "coda"))
        stock_s, coda_s = stock.window.length_s, coda.window.length_s
        kept = mean(r.device_tokens / r.reusable_tokens for r in coda.records if r.round)
        cells = *case, f"{stock_s:.1f}", f"{coda_s:.1f}", f"{coda_s / stock_s:.2f}", f"{kept:.0%}"
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
