"""A calibration's files: what a run resumes from, and what it writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from coda_calibration.measurements import Deployment, Measurements, read_measurements
from coda_calibration.plot import validation_png
from coda_calibration.validate import Calibration, calibrate
from coda_sglang.errors import CommandError
from coda_sglang.lab.files import check_writable, replace_file, set_aside, write_file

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
        # The profile goes first, since a path such as "." has no name to derive the others from.
        check_writable(self.profile)
        for path in (self.measurements, self.plot, self.log):
            check_writable(path)


def resume(
    files: Files, saved: Measurements | None, deployment: Deployment, say: Callable[[str], None]
) -> Measurements:
    """Returns `saved` if it matches `deployment`. Otherwise backs it up and starts afresh."""
    if saved is not None and _is_same(saved.deployment, deployment):
        say(f"Resuming from {files.measurements}; --fresh measures again.")
        return saved
    if files.measurements.exists():
        kept = set_aside(files.measurements)
        files.measurements.unlink()
        say(f"Starting over. The earlier measurements are now {kept}.")
    return Measurements(deployment=deployment)


def write_profile(files: Files) -> tuple[Calibration, Deployment]:
    measurements = read_measurements(files.measurements)
    if not measurements.is_complete:
        raise CommandError(f"{files.measurements} is unfinished; leave out --refit to resume")
    try:
        result = calibrate(measurements)
    except ValueError as error:
        raise CommandError(
            f"{files.measurements} cannot be fitted ({error}); --fresh measures again"
        ) from None
    replace_file(files.profile, result.profile.to_json())
    write_file(files.plot, validation_png(result))
    return result, measurements.deployment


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
