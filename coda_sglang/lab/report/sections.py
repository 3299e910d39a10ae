"""Sorts runs into sections. Within one, runs differ only in policy, routing, load and seed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import asdict

from coda_sglang.errors import CommandError
from coda_sglang.lab.load.results import Run, rescored
from coda_sglang.lab.load.scenario import Slo
from coda_sglang.lab.report import wording

MAX_DETAILED_LOADS = 6

Settings = dict[str, dict[str, Any]]
"""Values by topic and name."""


@dataclass(frozen=True)
class Section:
    settings: Settings
    """The settings that all of the section's runs share."""
    cells: dict[tuple[str, float], list[Run]]
    """The runs by policy and load, sorted by seed."""

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.cells.values() for run in runs]

    @property
    def policies(self) -> list[str]:
        return list(dict.fromkeys(policy for policy, _ in self.cells))

    @property
    def loads(self) -> list[float]:
        return sorted({load for _, load in self.cells})

    @property
    def detailed_loads(self) -> list[float]:
        """The loads that get their own panels: all, or an even selection with both extremes."""
        loads, steps = self.loads, MAX_DETAILED_LOADS - 1
        return sorted({loads[round(at * (len(loads) - 1) / steps)] for at in range(steps + 1)})

    @property
    def load_name(self) -> str:
        load = self.runs[0].load
        if load.rate is not None:
            return "arriving sessions/s"
        return "sessions, played once" if load.once else "live sessions"

    @property
    def provenance(self) -> str:
        """Says whether the runs were measured or simulated, with any caveats."""
        run = self.runs[0]
        notes = [f"{run.labels.timing.capitalize()} timing"]
        if run.labels.synthetic:
            notes.append("synthetic workload")
        # Only result files of an earlier release have this key.
        if run.labels.system.get("mix_penalty", "none") != "none":
            notes.append("assumed mixed-batch penalty")
        if run.labels.interrupted:
            notes.append("interrupted run")
        if _ended_in_warmup(run):
            notes.append("warm-up only")
        return " · ".join(notes)

    def name_load(self, load: float) -> str:
        name = self.load_name.replace("sessions", "session") if load == 1 else self.load_name
        return f"{load:g} {name}"

    @property
    def seeds_match(self) -> bool:
        """Whether all cells have the same seeds, and so the same sessions."""
        return len({frozenset(r.workload.seed for r in runs) for runs in self.cells.values()}) == 1

    def runs_of(self, policy: str) -> list[Run]:
        return [run for (name, _), runs in self.cells.items() if name == policy for run in runs]

    def at(self, load: float) -> dict[str, list[Run]]:
        """The runs at one load, by policy."""
        return {
            name: self.cells[name, load] for name in self.policies if (name, load) in self.cells
        }


def with_slo(run: Run, changes: dict[str, float]) -> Run:
    """Returns the run scored under its SLO with these fields changed."""
    slo = Slo(**asdict(run.slo) | changes)
    if slo != run.slo and run.metrics.requests and not run.records:
        raise CommandError(f"a run of {run.labels.policy} has no records to apply another SLO to")
    return rescored(run, slo)


def make_sections(runs: Iterable[Run]) -> list[Section]:
    groups = defaultdict(list)
    for run in runs:
        groups[msgspec.json.encode(_shared_settings(run), order="sorted")].append(run)
    return [_make_section(group) for group in groups.values()]


def _make_section(runs: Sequence[Run]) -> Section:
    routings_differ = len({run.labels.routing for run in runs}) > 1
    cells: dict[tuple[str, float], list[Run]] = {}
    for run in runs:
        name = wording.policy(run.labels.policy)
        name += f" / {run.labels.routing}" if routings_differ else ""
        cell = cells.setdefault((name, run.load.rate or run.load.sessions or 0), [])
        # A run that is in two of the files counts once.
        if run not in cell:
            cell.append(run)
            cell.sort(key=lambda each: each.workload.seed)
    settings = _shared_settings(runs[0])
    if not routings_differ:
        settings["Run"]["routing"] = runs[0].labels.routing
    return Section(settings, cells)


def _shared_settings(run: Run) -> Settings:
    """Returns every setting but those that vary within a section, so new settings count too."""
    load_axis = "sessions" if run.load.rate is None else "rate"
    settings = {
        "Run": _without(run.labels, "policy", "routing", "system"),
        "System": run.labels.system,
        "Workload": _without(run.workload, "seed"),
        "Load": {"varies": load_axis} | _without(run.load, load_axis),
        "SLO": asdict(run.slo),
    }
    if run.labels.timing == "simulated":
        # Fast mode sets this scale, but its records are still in real tokens.
        del settings["Workload"]["length_scale"]
    # The counts distinguish two traces with one label. Synthetic counts vary by seed.
    if not run.labels.synthetic:
        settings["Trace"] = asdict(run.selection)
    if run.labels.interrupted or _ended_in_warmup(run):
        settings["Window"] = asdict(run.window)
    return settings


def _ended_in_warmup(run: Run) -> bool:
    return run.window.window_start_s < run.load.warmup_s


def _without(struct: msgspec.Struct, *names: str) -> dict[str, Any]:
    return {name: value for name, value in asdict(struct).items() if name not in names}
