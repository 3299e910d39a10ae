"""Carries out `coda calibrate`: resumes, shows progress, writes the files, prints the result."""

import contextlib
import itertools
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import msgspec
from rich.progress import Progress
from rich.table import Table

from coda_calibration.measure import Campaign
from coda_calibration.measurements import Deployment, Measurements, read_measurements
from coda_calibration.plot import validation_png
from coda_calibration.validate import Calibration, calibrate
from coda_sglang.commands.console import say, stderr, stdout
from coda_sglang.engine.offline.rig.remote import remote_rig
from coda_sglang.errors import BenchError
from coda_sglang.files import check_writable, write_file

_LOG_INTERVAL_S = 15.0
# The pool is sized from free memory, which differs a little from one start to the next.
_POOL_TOLERANCE = 0.02


@dataclass(frozen=True)
class Files:
    profile: Path

    def beside(self, ending: str) -> Path:
        return self.profile.with_name(f"{self.profile.name.removesuffix('.json')}.{ending}")

    @property
    def measurements(self) -> Path:
        return self.beside("measurements.json")

    @property
    def plot(self) -> Path:
        return self.beside("validation.png")

    @property
    def log(self) -> Path:
        return self.beside("calibrate.log")

    def check(self) -> None:
        check_writable(self.profile)
        for path in (self.measurements, self.plot, self.log):
            check_writable(path)


def measure(flags: Sequence[str], files: Files, *, fresh: bool) -> None:
    saved = None
    if files.measurements.exists() and not fresh:
        saved = read_measurements(files.measurements)
    # So that a kill stops SGLang too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    say(f"Starting SGLang, which takes a minute or more. Its log is {files.log}.", stderr)
    with remote_rig(flags, files.log) as rig:
        deployment = msgspec.convert(rig("describe"), Deployment)
        say(f"Measuring {deployment.worker.model_path} on {deployment.binding.device}.", stderr)
        if saved is not None and _is_same(saved.deployment, deployment):
            say(f"Resuming from {files.measurements}; --fresh measures again.", stderr)
            measurements = saved
        else:
            _set_aside(files)
            measurements = Measurements(deployment=deployment)
        try:
            with _progress() as report:
                Campaign(
                    rig, measurements, lambda: measurements.write(files.measurements), report
                ).run()
        except KeyboardInterrupt:
            say("Interrupted. The same command, without --fresh, resumes.", stderr)
            raise


def fit(files: Files) -> None:
    measurements = read_measurements(files.measurements)
    if not measurements.is_complete:
        raise BenchError(f"{files.measurements} is unfinished; leave out --refit to resume")
    try:
        result = calibrate(measurements)
    except ValueError as error:
        raise BenchError(
            f"{files.measurements} cannot be fitted ({error}); --fresh measures again"
        ) from None
    write_file(files.profile, result.profile.to_json())
    write_file(files.plot, validation_png(result))
    _print(result, measurements.deployment)
    say(f"The plot is {files.plot}. Start the server with --coda-profile {files.profile}")


def _is_same(saved: Deployment, now: Deployment) -> bool:
    sizes = ("device_tokens", "host_tokens", "longest_request_tokens", "max_running_requests")
    return (
        (saved.binding, saved.paths) == (now.binding, now.paths)
        and saved.worker.chunk_tokens == now.worker.chunk_tokens
        and all(
            abs(getattr(saved.worker, size) - getattr(now.worker, size))
            <= _POOL_TOLERANCE * getattr(now.worker, size)
            for size in sizes
        )
    )


def _set_aside(files: Files) -> None:
    if files.measurements.exists():
        names = (files.beside(f"measurements.{number}.json") for number in itertools.count(1))
        kept = files.measurements.rename(next(name for name in names if not name.exists()))
        say(f"Starting over. The earlier measurements are now {kept}.", stderr)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, float], None]]:
    """A bar for each stage on a terminal, and a line now and then in a log."""
    began = time.monotonic()
    with Progress(console=stderr, disable=not stderr.is_terminal, refresh_per_second=1) as bars:
        current, logged_s = "", 0.0

        def report(stage: str, share: float) -> None:
            nonlocal current, logged_s
            now_s = time.monotonic() - began
            if stage != current:
                for task in bars.task_ids:
                    bars.update(task, completed=1)
                bars.add_task(stage, total=1)
            bars.update(bars.task_ids[-1], completed=share)
            if not stderr.is_terminal and (stage != current or now_s - logged_s > _LOG_INTERVAL_S):
                logged_s = now_s
                say(f"[{now_s:.0f} s] {stage}: {share:.0%}", stderr)
            current = stage

        yield report
        for task in bars.task_ids:
            bars.update(task, completed=1)


def _print(result: Calibration, deployment: Deployment) -> None:
    say(f"Predicted against measured on the validation set ({deployment.binding.device}):")
    table = Table("Cost", box=None, pad_edge=False)
    for heading in ("Samples", "Median error", "Worst"):
        table.add_column(heading, justify="right")
    for comparison in result.comparisons:
        errors, unit = comparison.errors, " points" if comparison.is_gain else "%"
        cells = (f"{100 * error:.1f}{unit}" for error in (median(errors), max(errors)))
        table.add_row(comparison.name, str(len(errors)), *cells)
    stdout.print(table)
    for part in deployment.unmeasured:
        say(f"Not measured: {part}.")
    if deployment.why_no_paths:
        say(f"Attention stays one launch: {deployment.why_no_paths}.")
    for verdict in result.verdicts:
        line = f"The {verdict.path} path is "
        line += f"off: {verdict.reason_off}." if verdict.reason_off else "on."
        if verdict.gains:
            line += (
                f" Of {verdict.shapes} validation shapes, auto takes it on {len(verdict.gains)}, "
                f"and {verdict.faster} were faster (median gain {median(verdict.gains):.0%})."
            )
        say(line)
