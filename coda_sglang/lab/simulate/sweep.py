"""Every combination of load, policy and seed, saved as it ends so that a sweep resumes."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Generator, Sequence
from importlib.metadata import version
from pathlib import Path

import msgspec

from coda_sglang.lab.load.results import Labels, Run, read_results, rescored, write_results
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.simulate.hardware.setup import Hardware, System
from coda_sglang.lab.simulate.pool import simulate_all
from coda_sglang.lab.simulate.spec import Fleet, RunSpec
from coda_sglang.lab.traces.trace import Session


def specs_of(
    fleets: Sequence[Fleet],
    loads: Sequence[Load],
    workloads: Sequence[WorkloadOptions],
    system: System,
    slo: Slo,
    hardware: Hardware,
    sessions: list[Session],
    trace_label: str,
    synthetic: bool,
) -> list[RunSpec]:
    facts = msgspec.structs.asdict(system) | {
        "sglang_version": version("sglang"),
        "coda_version": version("coda-sglang"),
        "trace_sha256": hashlib.sha256(msgspec.msgpack.encode(sessions)).hexdigest()[:16],
    }
    if profile := hardware.profile:
        facts["profile_sha256"] = hashlib.sha256(profile.to_json()).hexdigest()[:16]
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
    """A result file used as a cache of runs. It keeps other sweeps' runs, even concurrent ones."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._saved_ns = path, 0
        self._measured: list[Run] = []
        self._runs: dict[bytes, Run] = {}
        self._read()

    def missing(self, specs: Sequence[RunSpec]) -> list[RunSpec]:
        return list({key: s for s in specs if (key := _identity(s)) not in self._runs}.values())

    def simulate(self, specs: Sequence[RunSpec], jobs: int | None) -> Generator[Run, None, None]:
        with contextlib.closing(simulate_all(self.missing(specs), jobs)) as finished:
            for run in finished:
                self._runs[_identity(run)] = run
                self._save()
                yield run

    def results(self, specs: Sequence[RunSpec]) -> list[Run]:
        """Returns the runs in the order of `specs`, each scored under its spec's SLO."""
        before = list(self._runs.items())
        for spec in specs:
            self._runs[_identity(spec)] = rescored(self._runs.pop(_identity(spec)), spec.slo)
        if list(self._runs.items()) != before:
            self._save()
        return [self._runs[_identity(spec)] for spec in specs]

    def _read(self) -> None:
        if self._path and self._path.exists() and self._path.stat().st_mtime_ns != self._saved_ns:
            self._saved_ns, saved = self._path.stat().st_mtime_ns, read_results(self._path)
            self._measured = [run for run in saved if run.labels.timing != "simulated"]
            for run in saved:
                if run.labels.timing == "simulated":
                    self._runs.setdefault(_identity(run), run)

    def _save(self) -> None:
        if self._path:
            self._read()
            write_results(self._path, [*self._measured, *self._runs.values()])
            self._saved_ns = self._path.stat().st_mtime_ns


def _identity(run: Run | RunSpec) -> bytes:
    """Returns a key that is equal for runs with the same records, whatever their SLOs."""
    return msgspec.json.encode([run.labels, run.load, run.workload], order="sorted")
