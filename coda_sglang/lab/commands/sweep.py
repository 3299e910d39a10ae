"""Prints a sweep's progress and its table."""

import contextlib
import math
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.table import Table

from coda_sglang.commands.console import say, stderr, stdout
from coda_sglang.lab.commands import options
from coda_sglang.lab.commands.summary import print_errors, print_selection
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.load.workload import select_sessions
from coda_sglang.lab.simulate.hardware.setup import System
from coda_sglang.lab.simulate.node import Node
from coda_sglang.lab.simulate.spec import Fleet, RunSpec
from coda_sglang.lab.simulate.sweep import Sweep, specs_of

# The heading, the metric and its format.
_COLUMNS = (
    ("SLO\ntok/s", "slo_tps", ".1f"),
    ("Output\ntok/s", "output_tps", ".1f"),
    ("On\ntime", "slo_share", ".0%"),
    ("Tasks\nin time", "task_slo_share", ".0%"),
    ("Tasks\nstall", "task_stall_share", ".0%"),
    ("TTFT\np99 s", "ttft_p99_s", ".0f"),
    ("Longest\nwait s", "ttft_max_s", ".0f"),
    ("Given\nup", "tasks_given_up", ".0f"),
)


def run_sweep(
    fleets: Sequence[Fleet],
    loads: Sequence[Load],
    workloads: Sequence[WorkloadOptions],
    system: System,
    slo: Slo,
    traces: list[Path] | None,
    json_path: Path | None,
    jobs: int | None,
    node: Node,
) -> list[Run]:
    options.check_json_path(json_path, traces)
    # The synthetic sessions are the same for every seed, as a trace's are.
    sessions, trace_label = options.load_sessions(traces, seed=0)
    print_selection(trace_label, select_sessions(sessions, workloads[0])[1], sessions, workloads[0])
    specs = specs_of(
        fleets, loads, workloads, system, slo, node.hardware, sessions, trace_label, not traces
    )
    sweep = Sweep(json_path)
    missing = len(sweep.missing(specs))
    say(f"{missing} runs to simulate, {len(specs) - missing} already saved.", stderr)
    if missing:
        say("Loading SGLang takes about half a minute.", stderr)
    runs = SweepProgress(sweep, jobs).simulate(specs)
    gpus = f"{fleets[0].workers * system.tp_size} x {system.gpu}"
    say(
        f"Simulated ({system.mode} mode): {system.model} on {gpus}, "
        f"mean of {len(workloads)} seed(s)"
    )
    stdout.print(_table(runs))
    for note in node.notes:
        say(note)
    print_errors([record for run in runs for record in run.records])
    return runs


@dataclass
class SweepProgress:
    """Runs batches of simulations, and prints a line for each run with a count over all batches."""

    sweep: Sweep
    jobs: int | None
    _done: int = 0
    _began_s: float = field(default_factory=time.monotonic)

    def simulate(self, specs: Sequence[RunSpec], later: int = 0) -> list[Run]:
        """`later` is about how many runs will follow these."""
        # SIGTERM raises KeyboardInterrupt, so that the child processes are stopped too.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        total = self._done + len(self.sweep.missing(specs)) + later
        with contextlib.closing(self.sweep.simulate(specs, self.jobs)) as finished:
            for run in finished:
                self._done += 1
                left_s = (time.monotonic() - self._began_s) / self._done * (total - self._done)
                say(
                    f"[{self._done}/{'~' * bool(later)}{total}, about {math.ceil(left_s / 60)} min "
                    f"left] {_name(run)}, {_load(run)}, seed {run.workload.seed}: "
                    f"{run.metrics.slo_share or 0:.0%} of requests on time, "
                    f"longest wait {run.metrics.ttft_max_s or 0:.0f} s",
                    stderr,
                )
        return self.sweep.results(specs)


def _name(run: Run) -> str:
    labels = run.labels
    return labels.policy + (f" via {labels.routing}" if labels.workers > 1 else "")


def _load(run: Run) -> str:
    return f"{run.load.rate:g}/s" if run.load.rate else f"{run.load.sessions} sessions"


def _table(runs: Sequence[Run]) -> Table:
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    table.add_column("Load", no_wrap=True)
    table.add_column("Policy", overflow="fold")
    for heading, _, _ in _COLUMNS:
        table.add_column(heading, justify="right", no_wrap=True)
    seeds = defaultdict(list)
    for run in runs:
        seeds[run.load, _name(run)].append(run)
    for group in seeds.values():
        cells = []
        for _, metric, style in _COLUMNS:
            values = [v for run in group if (v := getattr(run.metrics, metric)) is not None]
            cells.append(format(statistics.mean(values), style) if values else "-")
        table.add_row(_load(group[0]).removesuffix(" sessions"), _name(group[0]), *cells)
    return table
