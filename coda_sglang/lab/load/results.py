"""The result file. Within a format version, keys may be added but never changed or removed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from coda_sglang.errors import CommandError
from coda_sglang.lab.files import write_file
from coda_sglang.lab.load.clients import Clients
from coda_sglang.lab.load.metrics import Metrics, compute_metrics, experience_metrics
from coda_sglang.lab.load.records import RequestRecord, Window
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.load.workload import Selection

FORMAT_VERSION = 1


class Labels(msgspec.Struct, frozen=True, kw_only=True):
    """What was run, and on what."""

    policy: str
    routing: str
    timing: Literal["measured", "simulated"]
    trace: str
    synthetic: bool
    workers: int = 1
    interrupted: bool = False
    system: dict[str, Any] = {}
    """Facts about the server or simulator, for people to read. Its keys are not promised."""


class Routed(msgspec.Struct, frozen=True, kw_only=True):
    routing_decisions: dict[str, float] = {}
    """A simulated router's decisions in the window. docs/formats.md has the keys."""


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """In the file, the fields of all the parts sit side by side in one object."""

    labels: Labels
    load: Load
    workload: WorkloadOptions
    selection: Selection
    slo: Slo
    window: Window
    metrics: Metrics
    records: list[RequestRecord]
    routed: Routed = msgspec.field(default_factory=Routed)


_PARTS = {
    field.name: field.type for field in msgspec.structs.fields(Run) if field.name != "records"
}


def close_run(clients: Clients, now_s: float, slo: Slo, labels: Labels) -> Run:
    window, records = clients.window(now_s), clients.close(now_s)
    return Run(
        labels=labels,
        load=clients.load,
        workload=clients.workload.options,
        selection=clients.workload.selection,
        slo=slo,
        window=window,
        metrics=compute_metrics(records, window, slo),
        records=records,
    )


def rescored(run: Run, slo: Slo) -> Run:
    """Returns the run with its metrics computed under this SLO."""
    if slo == run.slo:
        return run
    metrics = compute_metrics(run.records, run.window, slo)
    return msgspec.structs.replace(run, slo=slo, metrics=metrics)


def encode_results(runs: Sequence[Run], **more: object) -> bytes:
    document = {"format_version": FORMAT_VERSION, **more, "runs": [_flatten(run) for run in runs]}
    return msgspec.json.encode(document) + b"\n"


def write_results(path: Path, runs: Sequence[Run]) -> None:
    write_file(path, encode_results(runs))


def runs_beside(plan: Path) -> Path:
    """Returns the path of the result file that holds a plan's runs."""
    return plan.with_name(f"{plan.stem}.runs.json")


def read_results(path: Path) -> list[Run]:
    try:
        document = msgspec.json.decode(path.read_bytes())
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CommandError(f"{path} is damaged or not a result file: {error}") from None
    match document:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise CommandError(
                f"{path} has format version {version} and this Coda reads up to "
                f"{FORMAT_VERSION}; upgrade coda-sglang"
            )
        case {"format_version": 1, "runs": list(runs)}:
            return [_unflatten(run, f"{path}, run {at}") for at, run in enumerate(runs, start=1)]
    raise CommandError(f"{path} is not a result file: it needs format_version and a list of runs")


def _flatten(run: Run) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for part in _PARTS:
        flat |= msgspec.structs.asdict(getattr(run, part))
    return flat | {"records": run.records}


def _unflatten(flat: Any, place: str) -> Run:
    try:
        window, slo = msgspec.convert(flat, Window), msgspec.convert(flat, Slo)
        records = msgspec.convert(flat.get("records"), list[RequestRecord])
        # A file of an earlier release has no task metrics, so they are computed from its records.
        if "tasks_given_up" not in flat:
            flat = experience_metrics(records, window, slo) | flat
        parts = {name: msgspec.convert(flat, part) for name, part in _PARTS.items()}
        return Run(**parts, records=records)
    except msgspec.ValidationError as error:
        raise CommandError(f"{place} is damaged: {error}") from None
