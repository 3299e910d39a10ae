"""The raw measurements, saved one by one so that a run can resume and a refit needs no device.

Times are milliseconds, without the warm-ups. Each table's keys name the shape that was requested.
"""

from __future__ import annotations

from pathlib import Path
from statistics import median
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from coda_sglang.errors import CommandError
from coda_sglang.lab.files import write_file
from coda_sglang.profile import Binding, Count, Positive, Rate, Worker

Role = Literal["fitting", "calibration", "validation"]
Times = Annotated[list[Positive], Meta(min_length=1)]
Lengths = Annotated[list[Count], Meta(min_length=1)]


class Deployment(msgspec.Struct, frozen=True):
    binding: Binding
    worker: Worker
    # The attention paths that the back end can run.
    paths: list[Literal["cohort", "balanced"]]
    why_no_paths: str | None
    slots: Count
    # The parts of the server's work that no measurement covers.
    unmeasured: list[str] = []


class TransferSample(msgspec.Struct, frozen=True):
    role: Role
    tokens: Count
    ms: Times


class PrefillSample(msgspec.Struct, frozen=True):
    role: Role
    new: Count
    prefix: Annotated[int, Meta(ge=0)]
    ms: Times


class DecodeSample(msgspec.Struct, frozen=True):
    role: Role
    lengths: Lengths
    ms: Times


class AttentionSample(msgspec.Struct, frozen=True):
    role: Role
    lengths: Lengths
    single: Times
    # The times of two cohorts, keyed by the number of requests in the cohort of short contexts.
    cuts: dict[Count, Times]
    balanced: Times | None

    def __post_init__(self) -> None:
        if any(cut >= len(self.lengths) for cut in self.cuts):
            raise ValueError("a cut must leave a request in each cohort")

    def gain(self, times: list[float]) -> float:
        return 1 - median(times) / median(self.single)


class Measurements(msgspec.Struct, kw_only=True):
    measurements_version: Literal[1] = 1
    deployment: Deployment
    is_complete: bool = False
    restore: dict[str, TransferSample] = {}
    load: dict[str, TransferSample] = {}
    prefill: dict[str, PrefillSample] = {}
    decode: dict[str, DecodeSample] = {}
    # For each shape and path: the relative distance from the stock back end's output.
    disagreement: dict[str, dict[str, Rate]] = {}
    attention: dict[str, AttentionSample] = {}

    def write(self, path: Path) -> None:
        write_file(path, msgspec.json.encode(self) + b"\n")


def read_measurements(path: Path) -> Measurements:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Measurements)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CommandError(
            f"{path} is damaged or holds no measurements ({error}); --fresh measures again"
        ) from None
