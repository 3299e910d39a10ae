"""Prints `coda calibrate`'s progress and its result."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from rich.progress import Progress
from rich.table import Table

from coda_calibration.files import Files, resume, write_profile
from coda_calibration.measure import Campaign
from coda_calibration.measurements import Deployment, read_measurements
from coda_calibration.validate import Calibration
from coda_sglang.commands.console import say, stderr, stdout
from coda_sglang.lab.rig.remote import remote_rig

_LOG_INTERVAL_S = 15.0


def measure(flags: Sequence[str], files: Files, *, fresh: bool) -> None:
    saved = None
    if files.measurements.exists() and not fresh:
        saved = read_measurements(files.measurements)
    # SIGTERM raises KeyboardInterrupt, so that SGLang is stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    say(f"Starting SGLang, which takes a minute or more. Its log is {files.log}.", stderr)
    with remote_rig(flags, files.log) as rig:
        deployment = rig.describe()
        say(f"Measuring {deployment.worker.model_path} on {deployment.binding.device}.", stderr)
        measurements = resume(files, saved, deployment, lambda line: say(line, stderr))
        try:
            with _progress() as report:
                Campaign(
                    rig, measurements, lambda: measurements.write(files.measurements), report
                ).run()
        except KeyboardInterrupt:
            say("Interrupted. The same command, without --fresh, resumes.", stderr)
            raise


def fit(files: Files) -> None:
    _print(*write_profile(files))
    say(f"The plot is {files.plot}. Start the server with --coda-profile {files.profile}")


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, float], None]]:
    """Yields a callback that shows a bar for each stage, or periodic lines if not on a terminal."""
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
