"""Runs the router inside SGLang's data-parallel controller, and carries snapshots to it.

Snapshots travel as msgpack over a Unix socket beside SGLang's own, so no network port is opened.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
import zmq
from sglang.srt.runtime_context import get_observability, get_parallel

from coda_sglang.config import POLICY_NAME, CodaConfig
from coda_sglang.engine import patches
from coda_sglang.engine.contract import Request, Scheduler
from coda_sglang.engine.faults import FAULTS
from coda_sglang.engine.observe.metrics import routing_decisions
from coda_sglang.engine.routing.sent import as_sent
from coda_sglang.engine.scheduler.clock import CLOCK, is_group_leader
from coda_sglang.engine.scheduler.hints import sender_in
from coda_sglang.engine.startup.arguments import config_of
from coda_sglang.engine.startup.validation import fleet_directory
from coda_sglang.policy.routing.router import Router
from coda_sglang.policy.routing.rule import CodaRouting, Decision
from coda_sglang.policy.routing.telemetry import Snapshot

if TYPE_CHECKING:
    from sglang.srt.managers.data_parallel_controller import DataParallelController
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.server_args import PortArgs, ServerArgs


logger = logging.getLogger(__name__)


def _address(port_args: PortArgs) -> str:
    if directory := fleet_directory():
        return f"ipc://{directory}/telemetry"
    # This is the only name that the controller and all of its workers share.
    if port_args.tokenizer_ipc_name.startswith("ipc://"):
        return f"{port_args.tokenizer_ipc_name}.coda"
    # Attention groups talk over TCP. An abstract socket leaves no file behind.
    return f"ipc://@coda-{port_args.instance_id}"


def routing_rule(config: CodaConfig) -> CodaRouting:
    return CodaRouting.of(config.route_max_load, config.route_min_hit)


class _Dispatcher:
    """Sets a request's rank, and leaves checking and sending it to SGLang."""

    def __init__(
        self, controller: DataParallelController, server_args: ServerArgs, port_args: PortArgs
    ) -> None:
        self.router = Router(routing_rule(config_of(server_args)))
        self._controller, self._send = controller, controller.dispatching
        self._lock = threading.Lock()
        self._decisions = routing_decisions() if get_observability().enable_metrics else None
        FAULTS.is_tolerant = True
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        self._socket.bind(_address(port_args))
        threading.Thread(target=self._listen, name="coda-telemetry", daemon=True).start()

    def __call__(self, req: TokenizedGenerateReqInput) -> None:
        available, pinned = self._controller._active_workers, req.routed_dp_rank
        if available and (pinned is None or pinned in available):
            # After a fault the request goes by round robin.
            if decision := FAULTS.call("routing", self._route, req, available):
                req.routed_dp_rank = decision.worker
            if self._decisions is not None:
                self._decisions.labels(decision.reason if decision else "fault").inc()
        self._send(req)

    def _route(self, req: TokenizedGenerateReqInput, available: Any) -> Decision:
        (prompt, namespace), now_ms = as_sent(req), time.monotonic() * 1e3
        with self._lock:
            return self.router.route(
                req.rid,
                prompt,
                namespace,
                available,
                now_ms,
                req.routed_dp_rank,
                sender_in(req).ids.session,
            )

    def _listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(Snapshot)
        while True:
            try:
                snapshot = decoder.decode(self._socket.recv())
            except msgspec.DecodeError as error:
                logger.warning("Coda ignores a damaged snapshot: %s", error)
                continue
            with self._lock:
                FAULTS.call("routing", self.router.update, snapshot, time.monotonic() * 1e3)


def _take_over(
    _result: None,
    controller: DataParallelController,
    server_args: ServerArgs,
    ports: PortArgs,
    *_: object,
) -> None:
    controller.dispatching = _Dispatcher(controller, server_args, ports)


def _stock_method(parse: Callable[..., object], *args: object) -> object:
    """Runs `coda` as round robin, which obeys `routed_dp_rank` and collects no load itself."""
    return parse(*("round_robin" if arg == POLICY_NAME else arg for arg in args))


def _start_reporting(
    _: None, scheduler: Scheduler, server_args: ServerArgs, ports: PortArgs, *__: object
) -> None:
    from coda_sglang.engine.routing.reporter import NoReporter, Reporter

    scheduler.coda_reporter = NoReporter()
    if not is_group_leader():
        return
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
    # Only the newest snapshot is worth sending, and none is worth waiting for.
    socket.setsockopt(zmq.CONFLATE, 1)
    socket.setsockopt(zmq.LINGER, 0)
    socket.connect(_address(ports))

    def send(snapshot: Snapshot) -> None:
        with contextlib.suppress(zmq.Again):
            socket.send(msgspec.msgpack.encode(snapshot), zmq.NOBLOCK)

    min_hit = config_of(server_args).route_min_hit
    scheduler.coda_reporter = Reporter(scheduler, get_parallel().dp_rank or 0, send, min_hit)


def _expect(
    scheduler: Scheduler, sent: TokenizedGenerateReqInput, *_: object, **__: object
) -> None:
    FAULTS.call("telemetry", scheduler.coda_reporter.expect, sent, bool(fleet_directory()))


def _observe(_result: None, scheduler: Scheduler, req: Request, *_: object, **__: object) -> None:
    FAULTS.call("telemetry", scheduler.coda_reporter.observe, req)


def _report(scheduler: Scheduler, *_: object, **__: object) -> None:
    FAULTS.call("telemetry", scheduler.coda_reporter.report, CLOCK.read_seconds() * 1e3)


def install_in_controller(routes: bool) -> None:
    # The controller must parse `--load-balance-method coda` even when Coda does not route.
    patches.install({patches.METHOD: _stock_method})
    if routes:
        patches.install({patches.ROUTER: _take_over})


def install_in_worker() -> None:
    patches.install({patches.REPORTER: _start_reporting})
    install_reports()


def install_reports() -> None:
    """Hooks the scheduler's events to its `coda_reporter`, which the caller provides."""
    patches.install({patches.SENT: _expect, patches.QUEUED: _observe, patches.REPORT: _report})
