"""A comparison's result file: an ordinary result file, plus the state that is needed to resume.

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

# A `Surface` as stored: its contexts, its sizes, and the milliseconds for each pair of those.
_Grid = tuple[tuple[int, ...], tuple[float, ...], list[tuple[float, ...]]]


class ServerFacts(msgspec.Struct, frozen=True, kw_only=True):
    """The model, hardware and settings of one worker of the server."""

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
    # The settings of SGLang and of Coda that are passed on to the simulator.
    stock_settings: dict[str, str | bool]
    coda_settings: dict[str, str | float]


class Design(msgspec.Struct, frozen=True, kw_only=True):
    loads: list[int]
    run_s: float
    length_scale: float
    max_gap_s: float
    slo: Slo


class Progress(msgspec.Struct, kw_only=True):
    # A digest of the options and the trace. A command with another digest starts again.
    identity: str
    stock_replies: Replies | None = None
    probed: tuple[_Grid, _Grid] | None = None
    token_check: str | None = None
    facts: ServerFacts | None = None
    design: Design | None = None
    simulated_with: str | None = None
    # The number of faults that Coda counted, by the name of the run.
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
class ResultFile:
    path: Path
    progress: Progress
    runs: list[Run] = field(default_factory=list)
    # Where the file's earlier content was copied, if another command wrote it.
    earlier: Path | None = None

    @classmethod
    def open(cls, path: Path, identity: str) -> ResultFile:
        with contextlib.suppress(OSError, ValueError, RecursionError, CommandError):
            progress = msgspec.json.decode(path.read_bytes(), type=_File).comparison
            if progress.identity == identity:
                return cls(path, progress, read_results(path))
        saved = cls(path, Progress(identity=identity))
        if path.exists():
            saved.earlier = set_aside(path)
            saved.save()
        return saved

    def save(self) -> None:
        write_file(self.path, encode_results(self.runs, comparison=self.progress))
