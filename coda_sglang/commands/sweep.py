"""Carries out `coda simulate`: resumes, shows progress, saves each run, and prints a table."""

import contextlib
import hashlib
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import msgspec
from rich.table import Table

from coda_sglang.bench.results import Labels, Run, read_results, write_results
from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.bench.workload import select_sessions
from coda_sglang.commands import options
from coda_sglang.commands.console import say, stderr, stdout
from coda_sglang.commands.summary import print_errors, print_selection
from coda_sglang.profile import Profile
from coda_sglang.simulate.pool import identity, simulate_all, under_slo
from coda_sglang.simulate.spec import Fleet, Hardware, RunSpec, System

# The heading, the metric and its format.
_COLUMNS = (
    ("SLO\ntok/s", "slo_tps", ".1f"),
    ("Output\ntok/s", "output_tps", ".1f"),
    ("TTFT\np50 s", "ttft_p50_s", ".1f"),
    ("TTFT\np99 s", "ttft_p99_s", ".0f"),
    ("Longest\nwait s", "ttft_max_s", ".0f"),
    ("Timed\nout", "timed_out", ".1%"),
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
    profile: Profile | None = None,
) -> list[Run]:
    options.check_json_path(json_path, traces)
    # The built-in sessions are the same for every seed, as a trace's are.
    sessions, trace_label = options.load_sessions(traces, seed=0)
    print_selection(trace_label, select_sessions(sessions, workloads[0])[1])
    facts = msgspec.structs.asdict(system) | {
        "sglang_version": version("sglang"),
        "coda_version": version("coda-sglang"),
        "trace_sha256": hashlib.sha256(msgspec.msgpack.encode(sessions)).hexdigest()[:16],
    }
    if profile is None:
        hardware = Hardware.of(system)
    else:
        hardware = Hardware.measured(profile)
        facts["profile_sha256"] = hashlib.sha256(profile.to_json()).hexdigest()[:16]
    specs = [
        RunSpec(
            labels=Labels(
                **fleet._asdict(),
                timing="simulated",
                trace=trace_label,
                synthetic=not traces,
                system=facts,
            ),
            system=system,
            hardware=hardware,
            sessions=sessions,
            workload=workload,
            load=load,
            slo=slo,
        )
        for load in loads
        for fleet in fleets
        for workload in workloads
    ]
    runs = _complete(specs, json_path, jobs)
    penalty = "; the mix penalty is assumed" if system.mix_penalty != "none" else ""
    say(
        f"Simulated ({system.mode} mode): {system.model} on {fleets[0].workers} x {system.gpu}, "
        f"mean of {len(workloads)} seed(s){penalty}"
    )
    stdout.print(_table(runs))
    print_errors([record for run in runs for record in run.records])
    return runs


def _complete(specs: Sequence[RunSpec], json_path: Path | None, jobs: int | None) -> list[Run]:
    # Runs of other sweeps stay in the file.
    saved = read_results(json_path) if json_path and json_path.exists() else []
    others = [run for run in saved if run.labels.timing != "simulated"]
    runs = {identity(run): run for run in saved if run.labels.timing == "simulated"}
    missing = [spec for spec in specs if identity(spec) not in runs]
    say(f"{len(missing)} runs to simulate, {len(specs) - len(missing)} already saved.", stderr)
    if missing:
        say("Loading SGLang takes about half a minute.", stderr)

    # So that a kill stops the workers too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    began = time.monotonic()
    with contextlib.closing(simulate_all(missing, jobs)) as finished:
        for done, run in enumerate(finished, start=1):
            runs[identity(run)] = run
            if json_path:
                write_results(json_path, [*others, *runs.values()])
            say(
                f"[{done}/{len(missing)}, {time.monotonic() - began:.0f} s] {_name(run)}, "
                f"{_load(run)}, seed {run.workload.seed}: {run.metrics.slo_tps:.1f} SLO tokens/s",
                stderr,
            )

    # In the sweep's order and under its SLO, whichever order the runs ended in.
    ours = [under_slo(runs.pop(identity(spec)), spec) for spec in specs]
    if json_path:
        write_results(json_path, [*others, *runs.values(), *ours])
    return ours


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
