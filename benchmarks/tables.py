"""Rebuilds the simulated tables in docs/benchmarks.md and the README, and the README's plot.

    python -m benchmarks.tables TRACES

TRACES is a folder with claude-code/rounds.csv.gz and swe-agent-runs/rounds.csv.gz. From nothing it
takes about an hour on two cores. Runs are kept in results/, so it resumes.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

from msgspec import structs

from benchmarks import gpu_check, headline_plot, nodes, sharing
from benchmarks.nodes import SHORTEST, average, label
from coda_sglang.bench.results import Run
from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.commands.options import load_sessions
from coda_sglang.commands.sweep import SweepProgress
from coda_sglang.engine.offline.sim.setup import TOKEN_WEIGHTS
from coda_sglang.report.sections import with_slo
from coda_sglang.simulate.spec import Fleet, RunSpec
from coda_sglang.simulate.sweep import Sweep, specs_of
from coda_sglang.simulate.systems import node_of, system_of

ROOT = Path(__file__).parents[1]
UNATTENDED = "coda:coda_max_park_s=0:coda_target_token_ms=0"
CAPPED = f"{SHORTEST}:max_running_requests=3"
LOOSER = {"slo_base_s": 10, "slo_token_ms": 60}
Rows = Iterator[Sequence[object]]


@dataclass(frozen=True)
class Case:
    gpu: str
    has_storage: bool
    trace: str | None = "claude-code"
    seeds: Sequence[int] = nodes.SEEDS
    load: dict[str, Any] = field(default_factory=dict)
    workers: int = 1


PAPERS_A100 = Case("a100", True)
SHORT = Case("a100", False, None, load={"warmup_s": 400.0, "duration_s": 400.0, "ramp_s": 60.0})
ONCE = {"once": True, "warmup_s": 0.0, "duration_s": None, "ramp_s": 0.0, "timeout_s": 1e5}


class Tables:
    """Each method that returns `Rows` is a table, and yields its headings first."""

    def __init__(self, traces: Path, simulate: Callable[[list[RunSpec]], list[Run]]) -> None:
        self._simulate = simulate
        self._sessions = cache(lambda n: load_sessions(n and [traces / n / "rounds.csv.gz"], 0))

    def specs(
        self, case: Case, count: int, policies: Sequence[str], routing: str = "round_robin"
    ) -> list[RunSpec]:
        node, scale = node_of(gpu=case.gpu), 1 / TOKEN_WEIGHTS["fast"]
        return specs_of(
            [Fleet(policy, routing, case.workers) for policy in policies],
            [Load(sessions=count, **case.load)],
            [WorkloadOptions(seed=seed, length_scale=scale) for seed in case.seeds],
            system_of(node, storage_tokens=10_000_000 * case.workers * case.has_storage),
            *(Slo(), node.hardware, *self._sessions(case.trace), case.trace is None),
        )

    def _policies(self, case: Case, count: int, policies: Sequence[str]) -> Rows:
        yield "Policy", "SLO tok/s", "Under a looser SLO", *nodes.HEADINGS[3:]
        every_run = self._simulate(self.specs(case, count, policies))
        for policy in policies:
            runs = [run for run in every_run if run.labels.policy == policy]
            scored = runs, [with_slo(run, LOOSER) for run in runs]
            rates = (f"{average(some, 'slo_tps'):.1f}" for some in scored)
            yield label(policy), *rates, *nodes.figures(runs)

    def nodes(self) -> Rows:
        return nodes.rows(self._simulate, self._sessions("claude-code"), nodes.NODES)

    def headline(self) -> Rows:
        """The middle load of each node, without the slowdown of long tasks."""
        for cases in (nodes.NODES, nodes.STORED):
            trace, is_stored = self._sessions("claude-code"), cases is nodes.STORED
            headings, *rows = nodes.rows(self._simulate, trace, cases, slice(1, 2))
            for node, *cells in rows if is_stored else (headings, *rows):
                yield f"{node}{', storage' * is_stored}", *cells[:6], *cells[7:]

    def stored(self) -> Rows:
        return nodes.rows(self._simulate, self._sessions("claude-code"), nodes.STORED)

    def dense(self) -> Rows:
        return nodes.rows(self._simulate, self._sessions("claude-code"), nodes.DENSE)

    def h100(self) -> Rows:
        yield nodes.HEADINGS[1:]
        case = Case("h100", True)
        specs = [s for n in (20, 26, 32) for s in self.specs(case, n, (SHORTEST, "coda"))]
        for run in self._simulate(specs):
            yield run.load.sessions, label(run.labels.policy), *nodes.figures([run])

    def a100(self) -> Rows:
        return self._policies(PAPERS_A100, 24, ("fcfs", SHORTEST, CAPPED, "coda"))

    def short(self) -> Rows:
        return self._policies(SHORT, 48, (SHORTEST, "coda"))

    def unattended(self) -> Rows:
        yield "Policy", "Time to finish, s"
        case = Case("h100", False, "swe-agent-runs", load=ONCE)
        for run in self._simulate(self.specs(case, 64, ("fcfs", "lpm", SHORTEST, UNATTENDED))):
            yield label(run.labels.policy.partition(":")[0]), f"{run.window.length_s:,.0f}"

    def sharing(self) -> Rows:
        yield sharing.HEADINGS
        specs = [
            replace(s, labels=structs.replace(s.labels, trace=title), senders=tuple(senders))
            for title, (policy, senders, _) in sharing.CASES.items()
            for s in self.specs(Case("h100", True), len(senders), [policy])
        ]
        for run in self._simulate(specs):
            yield sharing.row(run.labels.trace, [run])

    def routing(self) -> Rows:
        yield (
            "Workers",
            "Routing",
            "Output tok/s",
            "On time",
            "Late",
            "Tasks stalled",
            nodes.HEADINGS[-1],
        )
        trace, coder = self._sessions("claude-code"), nodes.NODES["coder"]
        cases = {
            "2 `coder`": lambda routing: nodes.specs(
                coder, 128, ["coda"], trace, False, routing, 2
            ),
            "4 H100, storage": partial(self.specs, Case("h100", True, workers=4), 128, ["coda"]),
        }
        for title, specs_with in cases.items():
            for routing in ("smetric", "coda"):
                runs = self._simulate(specs_with(routing))
                output, _, stalled, *_, on_time, wait = nodes.figures(runs)
                late = mean(sharing.late_requests(run.metrics) for run in runs)
                yield title, label(routing), output, on_time, f"{late:.0f}", stalled, wait

    def gpu_sample(self) -> Rows:
        return gpu_check.nvidias_sample()

    def gpu_steps(self) -> Rows:
        return gpu_check.steps()

    def gpu_thrash(self) -> Rows:
        return gpu_check.thrash(self._simulate)

    def gpu_collapse(self) -> Rows:
        return gpu_check.collapse(self._simulate, self._sessions("claude-code"))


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
    progress = SweepProgress(Sweep(ROOT / "results/benchmarks.json"), jobs=None)
    tables = Tables(options.traces, progress.simulate)
    for page in (ROOT / "docs/benchmarks.md", ROOT / "README.md"):
        for table in re.findall(r"<!-- table: (\w+) -->", page.read_text()):
            if table in (options.only or [table]):
                marker, rows = f"<!-- table: {table} -->\n", markdown(getattr(tables, table)())
                page.write_text(re.sub(rf"{marker}(\|.*\n)*", marker + rows, page.read_text()))
    headline_plot.main()


if __name__ == "__main__":
    main()
