"""Starts SGLang from a server's flags, with each scheduler taking orders in place of requests."""

from __future__ import annotations

import argparse
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.scheduler import run_scheduler_process
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_parallel
from sglang.srt.server_args import prepare_server_args
from sglang.srt.utils import broadcast_pyobj

from coda_sglang.config import POLICY_NAME
from coda_sglang.engine import patches
from coda_sglang.engine.versions import supported_version

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import ServerArgs

# Some of a server's flags would blur the timings, and its event loop serves only requests.
_ARGUMENTS = patches.Patch("server_args.ServerArgs.from_cli_args", patches.BEFORE)
_EVENT_LOOP = patches.Patch("managers.scheduler.Scheduler.event_loop_normal", patches.AROUND)


# None of these changes what an operation costs.
_OVERRIDES = {
    "schedule_policy": POLICY_NAME,
    # The server's flags may already name the profile that is about to be written.
    "coda_profile": None,
    "coda_attention": "auto",
    "coda_overload": "off",
    # Replicas are alike, so one is measured.
    "dp_size": 1,
    "load_balance_method": "auto",
    # One batch at a time, of exactly the shape that was asked for.
    "disable_overlap_schedule": True,
    "enable_mixed_chunk": False,
    "sleep_on_idle": False,
    # The one policy under which eviction copies nothing.
    "hicache_write_policy": "write_through",
}
_CHOSEN_WITH_A_DRAFT = (
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "page_size",
    "max_running_requests",
)


def main() -> None:
    descriptor, *flags = sys.argv[1:]
    connection = Connection(int(descriptor))
    load_plugins()
    overrides = dict(_OVERRIDES)
    patches.install({_ARGUMENTS: partial(_override, overrides)})
    server_args = prepare_server_args(flags)
    if speculates := server_args.speculative_algorithm is not None:
        overrides |= _without_draft(server_args)
        server_args = prepare_server_args(flags)

    class RigEngine(Engine):
        run_scheduler_process_func = staticmethod(partial(_run_rank, connection, speculates))

    RigEngine(server_args=server_args)
    threading.Event().wait()


def _without_draft(server_args: ServerArgs) -> dict[str, int | str | None]:
    """A draft needs the prefills that the rig skips. What speculation chose for the model stays."""
    server_args.resolve_once()
    resolved = resolving_view(server_args)
    kept = {name: getattr(resolved, name) for name in _CHOSEN_WITH_A_DRAFT}
    return kept | {"speculative_algorithm": None, "enable_multi_layer_eagle": False}


def _override(overrides: Mapping[str, object], _cls: type, namespace: argparse.Namespace) -> None:
    if namespace.nnodes > 1:
        raise SystemExit("error: coda calibrate runs on one node, and --nnodes is above 1")
    vars(namespace).update(overrides)


def _run_rank(connection: Connection, speculates: bool, *args: object, **kwargs: object) -> None:
    load_plugins()
    from coda_sglang.engine.attention.selector import Selector
    from coda_sglang.lab.rig.attention import ScriptedPlanner, keep_captured_metadata

    Selector.planner_class = ScriptedPlanner
    if supported_version().major >= 1:
        keep_captured_metadata()
    patches.install({_EVENT_LOOP: partial(_serve, connection, speculates)})
    run_scheduler_process(*args, **kwargs)


def _serve(
    connection: Connection,
    speculates: bool,
    event_loop: Callable[[Scheduler], None],
    scheduler: Scheduler,
) -> None:
    from coda_sglang.lab.rig.driver import Driver
    from coda_sglang.lab.rig.operations import Operations

    operations = Operations(Driver(scheduler, event_loop), speculates=speculates)
    parallel = get_parallel()
    is_leader, group = parallel.tp_rank == 0, parallel.tp_group
    while True:
        # If the command is killed, the end of the pipe raises here, and SGLang shuts down.
        order: Any = connection.recv() if is_leader else None
        if parallel.tp_size > 1:
            (order,) = broadcast_pyobj([order], group.rank, group.cpu_group, src=group.ranks[0])
        answer = order(operations)
        if is_leader:
            connection.send(answer)
