"""Every combination of load, policy and seed, saved as it ends so that a sweep resumes."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Generator, Sequence
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

from coda_sglang.bench.metrics import compute_metrics
from coda_sglang.bench.results import Labels, Run, read_results, write_results
from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.engine.offline.sim.setup import System
from coda_sglang.profile import Profile
from coda_sglang.simulate.pool import simulate_all
from coda_sglang.simulate.spec import Fleet, RunSpec
from coda_sglang.simulate.systems import hardware_of
from coda_sglang.traces.trace import Session


def specs_of(
    fleets: Sequence[Fleet],
    loads: Sequence[Load],
    workloads: Sequence[WorkloadOptions],
    system: System,
    slo: Slo,
    profile: Profile | None,
    sessions: list[Session],
    trace_label: str,
    synthetic: bool,
) -> list[RunSpec]:
    facts = msgspec.structs.asdict(system) | {
        "sglang_version": version("sglang"),
        "coda_version": version("coda-sglang"),
        "trace_sha256": hashlib.sha256(msgspec.msgpack.encode(sessions)).hexdigest()[:16],
    }
    if profile is not None:
        facts["profile_sha256"] = hashlib.sha256(profile.to_json()).hexdigest()[:16]
    hardware = hardware_of(system, profile)
    return [
        RunSpec(
            labels=Labels(
                **fleet._asdict(),
                timing="simulated",
                trace=trace_label,
                synthetic=synthetic,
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


class Sweep:
    def __init__(self, specs: Sequence[RunSpec], path: Path | None) -> None:
        self._specs, self._path = specs, path
        # Runs of other sweeps stay in the file.
        saved = read_results(path) if path and path.exists() else []
        self._measured = [run for run in saved if run.labels.timing != "simulated"]
        self._runs = {_identity(run): run for run in saved if run.labels.timing == "simulated"}
        self.missing = [spec for spec in specs if _identity(spec) not in self._runs]

    def simulate(self, jobs: int | None) -> Generator[Run, None, None]:
        with contextlib.closing(simulate_all(self.missing, jobs)) as finished:
            for run in finished:
                self._runs[_identity(run)] = run
                self._save()
                yield run

    def results(self) -> list[Run]:
        """In the sweep's order and under its SLO, whichever order the runs ended in."""
        for spec in self._specs:
            self._runs[_identity(spec)] = _under_slo(self._runs.pop(_identity(spec)), spec)
        self._save()
        return [self._runs[_identity(spec)] for spec in self._specs]

    def _save(self) -> None:
        if self._path:
            write_results(self._path, [*self._measured, *self._runs.values()])


def _identity(run: Run | RunSpec) -> bytes:
    """Equal for runs with the same records. The SLO is applied afterwards, so it is left out."""
    return msgspec.json.encode([run.labels, run.load, run.workload], order="sorted")


def _under_slo(run: Run, spec: RunSpec) -> Run:
    if run.slo == spec.slo:
        return run
    return replace(run, slo=spec.slo, metrics=compute_metrics(run.records, run.window, spec.slo))
