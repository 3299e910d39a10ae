"""One simulated run: the bench's clients against SGLang's scheduler, on a virtual clock."""

from __future__ import annotations

import sys
import threading
import time
from types import SimpleNamespace
from typing import Any

import msgspec
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.kv_hints import KvHintsEnvelope

from coda_sglang.bench.clients import Clients, Send
from coda_sglang.bench.errors import BenchError
from coda_sglang.bench.protocol import tool_hint
from coda_sglang.bench.records import CachedTokens
from coda_sglang.bench.results import Run, close_run
from coda_sglang.bench.simulation.spec import RunSpec
from coda_sglang.bench.workload import Workload
from coda_sglang.engine.clock import CLOCK
from coda_sglang.engine.sim import settings
from coda_sglang.engine.sim.embedded import EmbeddedScheduler
from coda_sglang.engine.sim.gpu import SimulatedGpu, VirtualClock
from coda_sglang.engine.sim.store import SimulatedStore

# Room past the longest request, so that SGLang's reserve for a reply does not give its length away.
_CONTEXT_HEADROOM = 8192
# How far the clock moves when requests wait but nothing can run, as while a write is in flight.
_STALL_S = 0.005
# The modules whose readings of the time reach a stock policy's decisions.
_TIMED_MODULES = ("observability.req_time_stats", "managers.schedule_policies.uniboost_gamma_ada")


def simulate(spec: RunSpec) -> Run:
    """SGLang allows one scheduler in a process, so this can be called only once in it."""
    return _Simulation(spec).run()


class _Simulation:
    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        self.clock = VirtualClock()
        self.gpu = SimulatedGpu(spec, self.clock)
        workload = Workload(spec.sessions, spec.workload)
        self.clients = Clients(workload, spec.load, spec.token_weight)
        # In fast mode a prefill's token would stand for decode steps that nobody paid for.
        # One more token, which clients are not told of, pays for them.
        self.extra_tokens = int(spec.token_weight > 1)

        _use_virtual_time(self.clock)
        settings.scale_constants(spec.token_weight)
        HiCacheController._start_storage_worker = _start_idle_thread
        longest = max(r.context_len for session in workload.sessions for r in session.rounds)
        self.context_length = round(longest * spec.workload.length_scale) + _CONTEXT_HEADROOM
        try:
            self.server = EmbeddedScheduler(
                self.gpu.forward, self.context_length, **settings.keywords_for(spec)
            )
        except (ValueError, AssertionError) as error:
            raise BenchError(f"SGLang refuses --policy {spec.labels.policy}: {error}") from None
        self.scheduler = self.server.scheduler
        if getattr(self.scheduler, "coda", None):
            settings.restart_coda(self.scheduler, spec)
        self.store = None
        if spec.system.storage_tokens:
            controller = self.scheduler.tree_cache.cache_controller
            self.store = SimulatedStore(controller, spec, self.clock)

    def run(self) -> Run:
        clients, clock = self.clients, self.clock
        while not clients.finished(clock.now_s):
            for action in clients.due(clock.now_s):
                if isinstance(action, Send):
                    self._submit(action)
                else:
                    self.server.abort(_rid(action.attempt))
            self.gpu.last_batch = None
            messages = self.server.step()
            if self.store is not None:
                self.store.work()
            self._report_errors(messages)
            if self.gpu.last_batch is None:
                self._wait()
            else:
                self._report_tokens(self.gpu.last_batch)
        return close_run(clients, clock.now_s, self.spec.slo, self.spec.labels)

    def _submit(self, send: Send) -> None:
        rid, length = _rid(send.attempt), send.output_len + self.extra_tokens
        self.gpu.reply_lengths[rid] = length
        declared = self.spec.declare_lengths
        self.server.submit(
            rid,
            # SGLang may extend the array that it is given.
            send.prompt_ids[:],
            length if declared else self.context_length,
            ignore_eos=declared,
            kv_hints=msgspec.convert(tool_hint(send), KvHintsEnvelope | None),
        )

    def _report_tokens(self, batch: Any) -> None:
        now_s, anyone_finished = self.clock.now_s, False
        for req in batch.reqs:
            if req.finished():
                anyone_finished = True
                self.gpu.reply_lengths.pop(req.rid, None)
                cached = CachedTokens(
                    req.cached_tokens_device, req.cached_tokens_host, req.cached_tokens_storage
                )
                reply = req.output_ids[: len(req.output_ids) - self.extra_tokens]
                self.clients.on_finish(int(req.rid), now_s, reply, cached)
            elif req is not self.scheduler.chunked_req:
                self.clients.on_tokens(int(req.rid), now_s, 1)
        will_decode = batch.forward_mode.is_decode() and not anyone_finished
        if will_decode and (due_s := self.clients.next_due_s()) is not None:
            self.gpu.decode_until(due_s)

    def _report_errors(self, messages: list[Any]) -> None:
        for message in messages:
            if isinstance(message, AbortReq):
                ends = [(message.rid, message.finished_reason or {"type": "abort"})]
            else:
                ends = list(zip(message.rids, message.finished_reasons, strict=True))
            for rid, reason in ends:
                if reason and reason["type"] == "abort":
                    self.gpu.reply_lengths.pop(rid, None)
                    cause = reason.get("message") or "aborted by the server"
                    self.clients.on_error(int(rid), self.clock.now_s, cause)

    def _wait(self) -> None:
        if self.clients.finished(self.clock.now_s):
            return
        events_s = [self.clients.next_due_s(), self.spec.load.end_s]
        if self.store is not None:
            events_s.append(self.store.next_ready_s)
        if len(self.scheduler.waiting_queue):
            events_s.append(self.clock.now_s + _STALL_S)
        self.clock.now_s = max(self.clock.now_s, min(s for s in events_s if s is not None))


def _rid(attempt: int) -> str:
    # Of one width, because SGLang aborts by prefix.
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


def _start_idle_thread(*_: Any) -> threading.Thread:
    """SGLang checks that its storage workers are alive. `SimulatedStore` does their work."""
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()
    return thread
