"""The entry point that every SGLang process runs, whether or not Coda is selected.

It hooks argument handling only. The scheduler and the HTTP server are patched when a process
publishes server arguments that select Coda, so other policies run SGLang's code untouched.
"""

from __future__ import annotations

import sys
from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from coda_sglang.engine.cpu import detect
from coda_sglang.engine.patches import Hook, install
from coda_sglang.engine.startup import arguments, validation
from coda_sglang.engine.versions import incompatible


def register() -> None:
    install(HOOKS)
    arguments.accept_engine_keywords()


def _patch_process(_context: Any, server_args: Any, *, role: str, **_: Any) -> None:
    if role == "scheduler" and detect.is_active():
        from coda_sglang.engine.cpu import runtime

        runtime.patch_scheduler_process(server_args)
    if role == "tokenizer" and arguments.config_of(server_args).record:
        from coda_sglang.engine.frontend import recorder

        install(recorder.HOOKS)
    if not validation.is_selected(server_args):
        return
    if role in ("scheduler", "dp_controller") and not validation.why_not_routing(server_args):
        from coda_sglang.engine.routing import dispatch

        install(dispatch.WORKER_HOOKS if role == "scheduler" else dispatch.CONTROLLER_HOOKS)
    if role == "scheduler":
        try:
            from coda_sglang.engine.attention import registry
            from coda_sglang.engine.scheduler import entry as scheduler
        except ImportError as error:
            raise incompatible(f"cannot import what it needs ({error})") from error
        install(scheduler.HOOKS)
        registry.register()
    elif role == "tokenizer":
        from coda_sglang.engine.observe import status

        if "sglang.srt.entrypoints.http_server" in sys.modules:
            status.add_route()
            _keep_streams_alive(arguments.config_of(server_args).keep_alive_s)
        if "sglang.srt.entrypoints.engine" in sys.modules:
            install([status.ENGINE_INFO_HOOK])


def _keep_streams_alive(every_s: float) -> None:
    from sglang.srt.entrypoints.http_server import app

    from coda_sglang.http.keep_alive import KeepAlive

    # Not `add_middleware`, which is refused once the app runs, as a tokenizer worker's does here.
    if every_s and not isinstance(app.router.middleware_stack, KeepAlive):
        app.router.middleware_stack = KeepAlive(app.router.middleware_stack, every_s)


HOOKS = (
    # First, so that an unsupported SGLang is named even if a later hook fails.
    Hook("server_args.ServerArgs.add_cli_args", HookType.AFTER, arguments.add_flags),
    Hook("server_args.ServerArgs.from_cli_args", HookType.AFTER, arguments.read_flags),
    # Resolution can switch on a mode that the user's own flags do not show.
    Hook("server_args.ServerArgs.check_server_args", HookType.BEFORE, validation.check),
    Hook("runtime_context.publish", HookType.AFTER, _patch_process),
    # For a program that loads plugins before it imports Engine.
    Hook("plugins.load_plugins", HookType.AFTER, arguments.accept_engine_keywords),
)
