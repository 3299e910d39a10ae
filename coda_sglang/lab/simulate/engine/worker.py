"""One simulated worker: SGLang's scheduler, a simulated GPU, and their own virtual clock."""

from __future__ import annotations

import math
import sys
import threading
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.kv_hints import KvHintsEnvelope
from sglang.srt.managers.schedule_batch import ScheduleBatch

from coda_sglang.engine.scheduler import write_back
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.engine.scheduler.hints import with_sender
from coda_sglang.errors import CommandError
from coda_sglang.http.client_ids import Sender
from coda_sglang.lab.simulate.engine import settings
from coda_sglang.lab.simulate.engine.embedded import EmbeddedScheduler
from coda_sglang.lab.simulate.engine.gpu import SimulatedGpu, VirtualClock
from coda_sglang.lab.simulate.engine.store import SimulatedStore
from coda_sglang.lab.simulate.hardware.setup import Setup
from coda_sglang.policy.routing.telemetry import Snapshot

# Context beyond the longest request, so that `max_new_tokens` does not reveal a reply's length.
_CONTEXT_HEADROOM = 8192
# How far the clock moves when requests wait but nothing can run, as while a write is in flight.
_STALL_S = 0.005
# An idle worker wakes this often to tell its router that it is alive.
_HEARTBEAT_S = 10.0
# The SGLang modules whose clock readings affect a stock policy's decisions.
_TIMED_MODULES = ("observability.req_time_stats", "managers.schedule_policies.uniboost_gamma_ada")


class Submission(NamedTuple):
    attempt: int
    prompt: array[int]
    output_len: int
    hint: dict[str, Any] | None
    sender: Sender
    # Whether the prompt is a history from before the run, whose prefill takes no time.
    is_history: bool


@dataclass
class Inbox:
    # An int is the number of an attempt to abort.
    requests: list[Submission | int] = field(default_factory=list)
    # The pages that other workers have read from or written to the shared storage tier.
    stored_pages: list[str] = field(default_factory=list)


@dataclass
class Step:
    """What one iteration of the event loop did, as of `at_s`."""

    at_s: float
    errors: list[tuple[int, str]] = field(default_factory=list)
    advanced: list[int] = field(default_factory=list)
    # The attempt, its reply, and its cached prompt tokens from the device, host and storage.
    finished: list[tuple[int, array[int], tuple[int, int, int]]] = field(default_factory=list)
    stored_pages: list[str] = field(default_factory=list)
    # The worker's load, as reported to Coda's router and to SGLang's.
    snapshot: Snapshot | None = None
    stock_load: Any = None
    # When the worker can next receive a request, and when it must step even without one.
    free_s: float = 0.0
    wake_s: float = 0.0


class SimulatedWorker:
    """SGLang allows one scheduler in a process, so a process can have only one of these."""

    def __init__(self, setup: Setup, number: int, longest_request: int) -> None:
        self.setup = setup
        self.clock = VirtualClock()
        self.gpu = SimulatedGpu(setup, self.clock)
        # In fast mode the token from a prefill would stand for several decode steps at no cost. One
        # extra token, hidden from the clients, adds the time of those steps.
        self.extra_tokens = int(setup.token_weight > 1)

        _use_virtual_time(self.clock)
        settings.scale_constants(setup.token_weight)
        HiCacheController._start_storage_worker = _start_idle_thread
        self.context_length = longest_request + _CONTEXT_HEADROOM
        try:
            self.server = EmbeddedScheduler(
                self.gpu.forward,
                self.context_length,
                settings.placeholder_fields(setup),
                **settings.keywords_for(setup),
            )
        except (ValueError, AssertionError) as error:
            raise CommandError(f"SGLang refuses --policy {setup.policy}: {error}") from None
        self.scheduler = self.server.scheduler
        self._step = Step(0.0)
        self.scheduler.process_batch_result = partial(
            self._read_result, self.scheduler.process_batch_result
        )
        if getattr(self.scheduler, "coda", None):
            settings.restart_coda(self.scheduler, setup)
        self.store = None
        controller = getattr(self.scheduler.tree_cache, "cache_controller", None)
        if controller is not None and controller.write_policy == "write_back":
            controller.start_writing = partial(self._write_back, controller.start_writing)
        if controller is not None and setup.system.storage_tokens:
            self.store = SimulatedStore(controller, setup, self.clock)
            write_back.pause = self.store.run_for
        self._snapshots: list[Snapshot] = []
        self._reports = setup.routing in ("smetric", "coda")
        if self._reports:
            self._start_reporting(number)

    def step(self, now_s: float, inbox: Inbox, next_arrival_s: float | None) -> Step:
        self.clock.now_s = now_s
        for request in inbox.requests:
            if isinstance(request, Submission):
                self._submit(request)
            else:
                self.server.abort(rid_of(request))
        step = self._step = Step(now_s)
        was_busy = self.scheduler.last_batch is not None
        step.errors = self._errors(self.server.step())
        step.at_s = self.clock.now_s
        if self.store is not None:
            step.stored_pages = self.store.work(inbox.stored_pages)
        if self._snapshots:
            step.snapshot = self._snapshots.pop()
        if self.setup.routing == "total_tokens":
            step.stock_load = self.scheduler.load_inquirer.get_loads()
        if is_busy := self.scheduler.last_batch is not None:
            self.gpu.skip_real_steps(next_arrival_s)
        step.free_s = self.clock.now_s
        step.wake_s = step.free_s if was_busy or is_busy else max(step.free_s, self._idle_until())
        return step

    def _start_reporting(self, number: int) -> None:
        # Imported late, because these modules read settings that `scale_constants` changes.
        from coda_sglang.engine.routing.dispatch import install_reports
        from coda_sglang.engine.routing.reporter import Reporter

        install_reports()
        min_hit = self.setup.coda_config.route_min_hit
        self.scheduler.coda_reporter = Reporter(
            self.scheduler, number, self._snapshots.append, min_hit, self.setup.block_tokens
        )

    def _submit(self, request: Submission) -> None:
        rid, length = rid_of(request.attempt), request.output_len + self.extra_tokens
        self.gpu.reply_lengths[rid] = length
        if request.is_history:
            self.gpu.histories.add(rid)
            if self.store is not None:
                self.store.add_history(len(request.prompt))
        declared = self.setup.declare_lengths
        hints = msgspec.convert(request.hint, KvHintsEnvelope | None)
        self.server.submit(
            rid,
            # SGLang may extend the array that it is given.
            request.prompt[:],
            length if declared else self.context_length,
            ignore_eos=declared,
            kv_hints=with_sender(hints, request.sender),
            priority=request.sender.priority,
        )

    def _write_back(self, start_writing: Callable[[], None]) -> None:
        """Under write-back, KV is copied to the host on eviction, and the next batch waits."""
        queued = self.scheduler.tree_cache.cache_controller.write_queue
        self.gpu.wait_for_transfer(sum(len(operation.host_indices) for operation in queued))
        start_writing()

    def _read_result(
        self, process: Callable[..., None], batch: ScheduleBatch, result: object
    ) -> None:
        self.gpu.wait_for_result()
        written = {req: len(req.output_ids) for req in batch.reqs if not req.finished()}
        process(batch, result)
        step = self._step
        for req, before in written.items():
            if req.finished():
                self.gpu.reply_lengths.pop(req.rid, None)
                cached = (
                    req.cached_tokens_device,
                    req.cached_tokens_host,
                    req.cached_tokens_storage,
                )
                reply = req.output_ids[: len(req.output_ids) - self.extra_tokens]
                step.finished.append((int(req.rid), reply, cached))
            elif len(req.output_ids) > before:
                step.advanced.append(int(req.rid))

    def _errors(self, messages: list[Any]) -> list[tuple[int, str]]:
        errors = []
        for message in messages:
            if isinstance(message, AbortReq):
                ends = [(message.rid, message.finished_reason or {"type": "abort"})]
            else:
                ends = list(zip(message.rids, message.finished_reasons, strict=True))
            for rid, reason in ends:
                if reason and reason["type"] == "abort":
                    self.gpu.reply_lengths.pop(rid, None)
                    errors.append((int(rid), reason.get("message") or "aborted by the server"))
        return errors

    def _idle_until(self) -> float:
        events_s = [self.clock.now_s + _HEARTBEAT_S if self._reports else math.inf]
        if self.store is not None:
            events_s.append(self.store.next_ready_s)
        if len(self.scheduler.waiting_queue):
            events_s.append(self.clock.now_s + _STALL_S)
        return min(events_s)


def rid_of(attempt: int) -> str:
    # All ids have the same width, because SGLang aborts by prefix.
    return f"{attempt:010d}"


def _use_virtual_time(clock: VirtualClock) -> None:
    def read_seconds() -> float:
        # SGLang takes a time of 0 to mean "not set".
        return clock.now_s + 1.0

    CLOCK.read_seconds = read_seconds
    virtual = SimpleNamespace(**vars(time) | {"perf_counter": read_seconds})
    for name in _TIMED_MODULES:
        if module := sys.modules.get(f"sglang.srt.{name}"):
            vars(module)["time"] = virtual


def _start_idle_thread(*_: object) -> threading.Thread:
    """Starts a thread for SGLang's liveness check. `SimulatedStore` does the storage I/O."""
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()
    return thread
