"""A comparison's result file: an ordinary one, with what is needed to resume it beside the runs.

It holds no path, key, flag or prompt, so that it can be attached to a bug report.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from coda_sglang.errors import CommandError
from coda_sglang.lab.compare.tokens import Replies
from coda_sglang.lab.files import set_aside, write_file
from coda_sglang.lab.load.results import Run, encode_results, read_results
from coda_sglang.lab.load.scenario import Slo
from coda_sglang.lab.simulate.hardware.tabled import Surface, TabledTiming
from coda_sglang.policy.cost import Curve

# A surface's contexts, its sizes, and the milliseconds for each pair of those.
_Grid = tuple[tuple[int, ...], tuple[float, ...], list[tuple[float, ...]]]


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    """Of one worker of the server."""

    model: str
    device: str
    sglang_version: str | None
    coda_version: str | None
    tp_size: int
    kv_dtype: str
    device_tokens: int
    host_tokens: int
    cache_tokens: int
    has_storage: bool
    token_bytes: float
    page_tokens: int
    chunk_tokens: int
    max_running: int | None
    accept_length: float
    # SGLang's settings that the simulator takes too, and Coda's.
    stock_settings: dict[str, str | bool]
    coda_settings: dict[str, str | float]


class Design(msgspec.Struct, frozen=True, kw_only=True):
    loads: list[int]
    run_s: float
    length_scale: float
    max_gap_s: float
    slo: Slo


class Progress(msgspec.Struct, kw_only=True):
    # A digest of the command and the trace. Another command starts afresh.
    identity: str
    stock_replies: Replies | None = None
    probed: tuple[_Grid, _Grid] | None = None
    token_check: str | None = None
    facts: Facts | None = None
    design: Design | None = None
    simulated_with: str | None = None
    # By the run that they came in.
    faults: dict[str, int] = {}

    @property
    def timing(self) -> TabledTiming | None:
        surfaces = (
            Surface(contexts, tuple(Curve(sizes, row) for row in rows))
            for contexts, sizes, rows in self.probed or ()
        )
        return TabledTiming(*surfaces) if self.probed else None

    def keep_timing(self, timing: TabledTiming) -> None:
        decode, prefill = (
            (surface.contexts, surface.curves[0].tokens, [curve.ms for curve in surface.curves])
            for surface in (timing.decode, timing.prefill)
        )
        self.probed = decode, prefill


class _File(msgspec.Struct):
    comparison: Progress


@dataclass
class Record:
    path: Path
    progress: Progress
    runs: list[Run] = field(default_factory=list)
    # Where a file from another command has been moved.
    earlier: Path | None = None

    @classmethod
    def open(cls, path: Path, identity: str) -> Record:
        with contextlib.suppress(OSError, ValueError, RecursionError, CommandError):
            progress = msgspec.json.decode(path.read_bytes(), type=_File).comparison
            if progress.identity == identity:
                return cls(path, progress, read_results(path))
        record = cls(path, Progress(identity=identity))
        if path.exists():
            record.earlier = set_aside(path)
            record.save()
        return record

    def save(self) -> None:
        write_file(self.path, encode_results(self.runs, comparison=self.progress))
