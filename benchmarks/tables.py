"""Rebuilds the simulated tables in docs/benchmarks.md and the README, and the README's plot.

    python -m benchmarks.tables TRACES

TRACES is a folder with claude-code/rounds.csv.gz and swe-agent-runs/rounds.csv.gz. From nothing it
takes about two hours on two cores. Runs are kept in results/, so it resumes.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

from msgspec import structs

from benchmarks import headline_plot, nodes, sharing
from benchmarks.nodes import Simulate, alone, figures, label
from coda_sglang.lab.commands.options import load_sessions
from coda_sglang.lab.commands.sweep import SweepProgress
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.plan.search import SHORTEST
from coda_sglang.lab.simulate.hardware.setup import TOKEN_WEIGHTS
from coda_sglang.lab.simulate.spec import Fleet
from coda_sglang.lab.simulate.sweep import Sweep, specs_of
from coda_sglang.lab.simulate.systems import node_of, system_of

ROOT = Path(__file__).parents[1]
UNATTENDED = "coda:coda_max_park_s=0:coda_target_token_ms=0"
BESIDE, BESIDE_TWO = "{} / **{}**".format, "{} / {} / **{}**".format
Rows = Iterator[Sequence[object]]


class Tables:
    """Each method that returns `Rows` is a table, and yields its headings first."""

    def __init__(self, traces: Path, simulate: Simulate) -> None:
        self._simulate = simulate
        self._trace = cache(lambda name: load_sessions([traces / name / "rounds.csv.gz"], 0))

    def contests(self, case: nodes.Case) -> list[nodes.Contest]:
        return nodes.contests(self._simulate, case, self._trace("claude-code"))

    def nodes(self) -> Rows:
        """Each cell has the stock figure, and then Coda's."""
        yield "Node", "Agents", "Best stock policy", *nodes.HEADINGS
        for name, case in (nodes.HEADLINE | nodes.OTHERS).items():
            for count, (_, stock, coda) in zip(case.loads, self.contests(case), strict=True):
                cells = map(BESIDE, figures(stock), figures(coda))
                yield name, count, label(stock[0].labels.policy), *cells

    def headline(self) -> Rows:
        """Each cell has the uncapped figure, the best stock figure, and then Coda's."""
        yield "Node", "Agents carried", "Past that, at", "Tasks on time", "Output tok/s"
        for name, case in nodes.HEADLINE.items():
            by_load = self.contests(case)
            sides = (list(map(nodes.on_time, side)) for side in zip(*by_load, strict=True))
            carried = BESIDE_TWO(*(nodes.carried(case.loads, shares) for shares in sides))
            past = next(each for each in by_load if nodes.on_time(each.coda) < nodes.ON_TIME)
            output, on_time, *_ = map(BESIDE_TWO, *map(figures, past))
            yield name, carried, f"{past.coda[0].load.sessions} agents", on_time, output

    def ablation(self) -> Rows:
        columns = "Output tok/s", "Tasks on time", "Longest wait, s"
        headings = (f"{gpu}: {column}" for gpu in nodes.ABLATION for column in columns)
        yield "Admission", "Cohorts", "Routing by length", *headings
        switches = list(product((False, True), repeat=3))
        fleets = [
            Fleet(
                ("coda" if admits else "fcfs") + ":coda_attention=cohort" * splits,
                *("coda" if routes else "smetric", 4),
            )
            for admits, splits, routes in switches
        ]
        trace = self._trace("claude-code")
        by_gpu = [
            self._simulate(nodes.specs(case, case.loads[0], fleets, trace, nodes.SHORT_WARMUP_S))
            for case in nodes.ABLATION.values()
        ]
        for are_on, *runs in zip(switches, *by_gpu, strict=True):
            cells = (figures([run])[column] for run in runs for column in (0, 1, -1))
            yield *("On" if is_on else "" for is_on in are_on), *cells

    def unattended(self) -> Rows:
        node = node_of(gpu="h100")
        load = Load(sessions=64, once=True, warmup_s=0, duration_s=None, ramp_s=0, timeout_s=1e5)
        scale = 1 / TOKEN_WEIGHTS["fast"]
        workloads = [WorkloadOptions(seed=seed, length_scale=scale) for seed in nodes.SEEDS]
        policies = "fcfs", "lpm", SHORTEST, UNATTENDED
        runs = self._simulate(
            specs_of(
                *(alone(*policies), [load], workloads, system_of(node)),
                *(Slo(), node.hardware, *self._trace("swe-agent-runs"), False),
            )
        )
        yield "Time to finish, s", *(label(policy.partition(":")[0]) for policy in policies)
        for seed in nodes.SEEDS:
            times = (run.window.length_s for run in runs if run.workload.seed == seed)
            yield f"Seed {seed}", *(f"{time_s:,.0f}" for time_s in times)

    def sharing(self) -> Rows:
        yield sharing.HEADINGS
        case = nodes.HEADLINE["`small`, storage"]._replace(seeds=nodes.SEEDS[:1])
        specs = [
            replace(s, labels=structs.replace(s.labels, trace=title), senders=tuple(senders))
            for title, (policy, senders, _) in sharing.CASES.items()
            for s in nodes.specs(case, len(senders), alone(policy), self._trace("claude-code"))
        ]
        yield from map(sharing.row, self._simulate(specs))


def markdown(rows: Rows) -> str:
    headings, *lines = (f"| {' | '.join(map(str, row))} |\n" for row in rows)
    return "".join([headings, "|---" * (headings.count("|") - 1) + "|\n", *lines])


def resumable_simulator(name: str) -> Simulate:
    (ROOT / "results").mkdir(exist_ok=True)
    return SweepProgress(Sweep(ROOT / f"results/{name}.json"), jobs=None).simulate


def publish(tables: Mapping[str, Callable[[], Rows]]) -> None:
    """Each table replaces the one under its name's comment."""
    for name, rows_of in tables.items():
        marker, rows = f"<!-- table: {name} -->\n", markdown(rows_of())
        print(marker + rows)
        for page in (ROOT / "docs/benchmarks.md", ROOT / "README.md"):
            page.write_text(re.sub(rf"{marker}(\|.*\n)*", marker + rows, page.read_text()))


def main() -> None:
    names = "headline", "nodes", "ablation", "unattended", "sharing"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    tables = Tables(options.traces, resumable_simulator("benchmarks"))
    publish({name: getattr(tables, name) for name in options.only})
    if "headline" in options.only:
        headline_plot.draw({name: tables.contests(case) for name, case in nodes.HEADLINE.items()})


if __name__ == "__main__":
    main()
