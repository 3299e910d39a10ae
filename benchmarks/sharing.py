"""Simulates priorities, and one user with many sessions, on an H100 with storage.

python -m benchmarks.sharing claude-code.csv.gz
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean

from msgspec import structs

from coda_sglang.bench.metrics import Metrics, compute_metrics
from coda_sglang.bench.results import Run
from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.http.client_ids import Sender
from coda_sglang.policy.sessions.ids import ClientIds
from coda_sglang.simulate.pool import simulate_all
from coda_sglang.simulate.spec import Fleet
from coda_sglang.simulate.sweep import specs_of
from coda_sglang.simulate.systems import node_of, system_of
from coda_sglang.traces.readers import read_traces

PRIORITIES = [Sender(priority=100)] * 8 + [Sender(priority=0)] * 48
USERS = [Sender(ClientIds(user=user)) for user in (*range(2, 26), *[1] * 24)]
# The policy, each seat's sender, and how many seats come first: the people to be protected.
CASES = {
    "8 beside 48, no priorities": ("coda", PRIORITIES, 8),
    "8 beside 48, priorities": ("coda:enable_priority_scheduling=true", PRIORITIES, 8),
    "24 beside one user's 24, no ids": ("coda", [Sender()] * len(USERS), 24),
    "24 beside one user's 24, ids": ("coda", USERS, 24),
}


def of_seats(run: Run, seats: range) -> Metrics:
    return compute_metrics([r for r in run.records if r.seat in seats], run.window, run.slo)


def row(name: str, runs: list[Run]) -> str:
    _, senders, first = CASES[name]
    people = [of_seats(run, range(first)) for run in runs]
    rest = [of_seats(run, range(first, len(senders))) for run in runs]
    cells = (
        f"{mean(m.slo_share or 0 for m in people):.1%}",
        f"{mean(m.completed * (1 - (m.slo_share or 0)) for m in people):.0f}",
        f"{mean(m.slo_share or 0 for m in rest):.1%}",
        f"{mean(run.metrics.output_tps for run in runs):.1f}",
        f"{max(run.metrics.ttft_max_s or 0 for run in runs):.0f}",
    )
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 15))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    sessions = read_traces([options.trace])
    node = node_of(gpu="h100")
    system = system_of(node, storage_tokens=10_000_000)
    workloads = [WorkloadOptions(seed=seed, length_scale=1 / 8) for seed in options.seeds]
    specs = []
    for name in options.cases:
        policy, senders, _ = CASES[name]
        fleets, loads = [Fleet(policy, "round_robin", 1)], [Load(sessions=len(senders))]
        for spec in specs_of(
            fleets, loads, workloads, system, Slo(), node.hardware, sessions, "", False
        ):
            labels = structs.replace(spec.labels, trace=name)
            specs.append(replace(spec, labels=labels, senders=tuple(senders)))
    runs = defaultdict(list)
    for run in simulate_all(specs):
        runs[run.labels.trace].append(run)
    print("| Sessions | First, on time | Late | Rest, on time | Output tok/s | Longest wait, s |")
    print("|---|---|---|---|---|---|")
    print("\n".join(row(name, runs[name]) for name in options.cases))


if __name__ == "__main__":
    main()
