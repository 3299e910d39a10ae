"""Rebuilds every simulated table in docs/benchmarks.md and the README, and the README's plot.

    python -m benchmarks.tables TRACES

TRACES is a folder with claude-code/rounds.csv.gz and swe-agent-runs/rounds.csv.gz, and the model
config that docs/benchmarks.md names. From nothing it takes about five hours on two cores. Runs
are kept in results/, so it resumes.
"""

from __future__ import annotations

import argparse
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

from msgspec import structs

from benchmarks import groups, headline_plot, nodes, plain, sharing
from coda_sglang.bench.results import Run
from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.commands.options import load_sessions
from coda_sglang.commands.sweep import simulate_with_progress
from coda_sglang.engine.offline.sim.setup import TOKEN_WEIGHTS
from coda_sglang.report.sections import with_slo
from coda_sglang.simulate.spec import Fleet, RunSpec
from coda_sglang.simulate.sweep import Sweep, specs_of
from coda_sglang.simulate.systems import node_of, system_of

ROOT = Path(__file__).parents[1]
STOCK = SHORTEST, LPM, FCFS = "shortest-prefill-first", "lpm", "fcfs"
POLICIES = FCFS, LPM, SHORTEST, "coda"
UNATTENDED = "coda:coda_max_park_s=0:coda_target_token_ms=0"
CAPPED = f"{SHORTEST}:max_running_requests=3"
MIXED = "coda:enable_mixed_chunk=true"
STRICTER, LOOSER = {"slo_base_s": 2.5, "slo_token_ms": 20}, {"slo_base_s": 10, "slo_token_ms": 60}
FIGURES = (
    "SLO tok/s",
    "Output tok/s",
    "On time",
    "p99 wait, s",
    "Longest wait, s",
    "Again, millions",
)
Rows = Iterator[Sequence[object]]


@dataclass(frozen=True)
class Case:
    gpu: str
    has_storage: bool
    trace: str | None = "claude-code"
    seeds: Sequence[int] = range(10, 15)
    workers: int = 1
    mode: str = "fast"
    load: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.gpu.upper()}, {'storage' if self.has_storage else 'no storage'}"


H100_STORAGE, H100, A100_STORAGE, A100 = (
    Case(gpu, has_storage) for gpu in ("h100", "a100") for has_storage in (True, False)
)
SHORT = Case("a100", False, None, load={"warmup_s": 400.0, "duration_s": 400.0, "ramp_s": 60.0})
BRIEF = {"steady": True, "warmup_s": 300.0, "duration_s": 900.0, "ramp_s": 150.0}
ONCE = {"once": True, "warmup_s": 0.0, "duration_s": None, "ramp_s": 0.0, "timeout_s": 1e5}


class Tables:
    """Each public method that yields rows is a table, and yields its headings first."""

    def __init__(self, traces: Path, simulate: Callable[[list[RunSpec]], list[Run]]) -> None:
        self._traces, self._simulate = traces, simulate
        self._sessions = cache(lambda n: load_sessions(n and [traces / n / "rounds.csv.gz"], 0))

    def _specs(
        self, case: Case, count: int, policy: str, routing: str = "round_robin"
    ) -> list[RunSpec]:
        node, storage_tokens = node_of(gpu=case.gpu), 10_000_000 * case.workers * case.has_storage
        scale = 1 / TOKEN_WEIGHTS[case.mode]
        return specs_of(
            [Fleet(policy, routing, case.workers)],
            [Load(sessions=count, **case.load)],
            [WorkloadOptions(seed=seed, length_scale=scale) for seed in case.seeds],
            system_of(node, storage_tokens=storage_tokens, mode=case.mode),
            *(Slo(), node.hardware, *self._sessions(case.trace), case.trace is None),
        )

    def _runs(self, *which: Any) -> list[Run]:
        return self._simulate(self._specs(*which))

    def _policies(self, case: Case, loads: Sequence[int]) -> Rows:
        yield "Sessions", "Policy", *FIGURES, "Timed out"
        for count, policy in product(loads, POLICIES):
            runs = self._runs(case, count, policy)
            timed_out = average(runs, "timed_out")
            yield count, name(policy), *figures(runs), f"{timed_out:.2%}" if timed_out else 0

    def _against_best_stock(self, node: str, loads: Sequence[int]) -> Rows:
        for count in loads:
            specs = nodes.specs(node, count, self._traces, *self._sessions("claude-code"))
            *stock, coda = self._simulate(specs)
            for run in max(stock, key=lambda run: run.metrics.output_tps), coda:
                yield f"`{node}`", count, name(run.labels.policy), *nodes.figures(run)

    def nodes(self) -> Rows:
        yield nodes.HEADINGS
        for node, case in nodes.NODES.items():
            yield from self._against_best_stock(node, case.loads)

    def h100_storage(self) -> Rows:
        yield from self._policies(H100_STORAGE, (28, 36))

    def h100(self) -> Rows:
        yield from self._policies(H100, (12, 24))

    def a100_storage(self) -> Rows:
        yield from self._policies(A100_STORAGE, (16, 24))

    def a100(self) -> Rows:
        yield from self._policies(A100, (8, 16, 24))

    def swe(self) -> Rows:
        yield from self._policies(replace(A100, trace="swe-agent-runs"), (16, 32))

    def short(self) -> Rows:
        yield from self._policies(SHORT, (48,))

    def plain(self) -> Rows:
        yield "GPU", "Requests", "`fcfs`, s", "`coda`, s", "Output against `fcfs`"
        for gpu, case in product(("a100", "h100"), plain.CASES):
            stock_s, coda_s = (
                run.window.length_s for run in self._simulate(plain.specs(gpu, case))
            )
            yield gpu.upper(), case, f"{stock_s:.1f}", f"{coda_s:.1f}", f"{stock_s / coda_s:.2f}"

    def other_slos(self) -> Rows:
        yield "GPU, sessions", "Policy", "SLO tok/s", "Stricter", "Looser", FIGURES[1], FIGURES[4]
        for case, count, policies in (
            (A100_STORAGE, 24, (SHORTEST, CAPPED, "coda")),
            (H100_STORAGE, 28, (SHORTEST, "coda")),
        ):
            for policy in policies:
                runs = self._runs(case, count, policy)
                rates = (
                    f"{average([with_slo(run, changes) for run in runs], 'slo_tps'):.1f}"
                    for changes in ({}, STRICTER, LOOSER)
                )
                yield f"{case.gpu.upper()}, {count}", name(policy), *rates, *figures(runs)[1::3]

    def mixed(self) -> Rows:
        yield "GPU, sessions", "Mixed chunks", *FIGURES[:3], "p99 between tokens, s", FIGURES[4]
        for case, count in ((H100_STORAGE, 28), (A100_STORAGE, 16)):
            for policy in ("coda", MIXED):
                runs = self._runs(replace(case, mode="exact", load=BRIEF), count, policy)
                cells, gap_s = figures(runs), average(runs, "tbt_p99_s")
                place, state = f"{case.gpu.upper()}, {count}", "On" if policy == MIXED else "Off"
                yield place, state, *cells[:3], f"{gap_s:.2f}", cells[4]

    def unattended(self) -> Rows:
        yield "GPU", "Sessions", *map(name, POLICIES), "Against the best"
        for gpu, count in product(("a100", "h100"), (64, 111)):
            case = Case(gpu, False, "swe-agent-runs", [10], load=ONCE)
            *stock, coda = (
                self._runs(case, count, policy)[0].window.length_s
                for policy in (*STOCK[::-1], UNATTENDED)
            )
            yield (
                gpu.upper(),
                count,
                *(f"{s:,.0f}" for s in (*stock, coda)),
                f"{coda / min(stock):.2f}",
            )

    def routing(self) -> Rows:
        yield "Hardware, sessions", "Policy", "Routing", *FIGURES[:3], "Late", FIGURES[4]
        for case, count, policy, routing in (
            (H100_STORAGE, 128, SHORTEST, "smetric"),
            (H100_STORAGE, 128, "coda", "smetric"),
            (H100_STORAGE, 128, "coda", "coda"),
            (A100, 96, "coda", "coda"),
        ):
            runs = self._runs(replace(case, workers=4, seeds=(10, 11)), count, policy, routing)
            late = mean(sharing.late_requests(run.metrics) for run in runs)
            cells = figures(runs)
            yield (
                f"{case}, {count}",
                name(policy),
                name(routing),
                *cells[:3],
                f"{late:,.0f}",
                cells[4],
            )

    def sharing(self) -> Rows:
        yield sharing.HEADINGS
        for title, (policy, senders, _) in sharing.CASES.items():
            specs = [
                replace(s, labels=structs.replace(s.labels, trace=title), senders=tuple(senders))
                for s in self._specs(H100_STORAGE, len(senders), policy)
            ]
            yield sharing.row(title, self._simulate(specs))

    def groups(self) -> Rows:
        yield groups.HEADINGS
        for case in groups.CASES:
            yield groups.row(case, *self._simulate(groups.specs(*case)))

    def headline(self) -> Rows:
        yield nodes.HEADINGS
        for node, (*_, loads) in nodes.NODES.items():
            yield from self._against_best_stock(node, (loads[0], loads[-1]))


def name(policy: str) -> str:
    return "**`coda`**" if policy == "coda" else f"`{policy}`"


def average(runs: Sequence[Run], metric: str) -> float:
    return mean(getattr(run.metrics, metric) or 0 for run in runs)


def longest(runs: Sequence[Run]) -> float:
    return max(run.metrics.ttft_max_s or 0 for run in runs)


def figures(runs: Sequence[Run]) -> list[str]:
    return [
        f"{average(runs, 'slo_tps'):.1f}",
        f"{average(runs, 'output_tps'):.1f}",
        f"{average(runs, 'slo_share'):.1%}",
        f"{average(runs, 'ttft_p99_s'):,.0f}",
        f"{longest(runs):,.0f}",
        f"{average(runs, 'recomputed_tokens') / 1e6:.1f}",
    ]


def markdown(rows: Rows) -> str:
    headings, *lines = (f"| {' | '.join(map(str, row))} |\n" for row in rows)
    return "".join([headings, "|---" * (headings.count("|") - 1) + "|\n", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path)
    parser.add_argument(
        "--only", nargs="+", metavar="TABLE", help="as named in the pages' comments"
    )
    options = parser.parse_args()
    (ROOT / "results").mkdir(exist_ok=True)
    sweep, began_s = Sweep(ROOT / "results/benchmarks.json"), time.monotonic()

    def simulate(specs: list[RunSpec]) -> list[Run]:
        return simulate_with_progress(sweep, specs, None, began_s)

    tables = Tables(options.traces, simulate)
    for page in (ROOT / "docs/benchmarks.md", ROOT / "README.md"):
        for table in re.findall(r"<!-- table: (\w+) -->", page.read_text()):
            if table in (options.only or [table]):
                marker, rows = f"<!-- table: {table} -->\n", markdown(getattr(tables, table)())
                page.write_text(re.sub(rf"{marker}(\|.*\n)*", marker + rows, page.read_text()))
    headline_plot.main()


if __name__ == "__main__":
    main()
