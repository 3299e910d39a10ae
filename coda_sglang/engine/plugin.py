"""The entry point that every SGLang process runs, whether or not Coda is selected.

It hooks argument handling only. The scheduler and the HTTP server are patched when a process
publishes server arguments that select Coda, so other policies run SGLang's code untouched.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from coda_sglang.engine import patches
from coda_sglang.engine.cpu import detect
from coda_sglang.engine.startup import arguments, validation
from coda_sglang.engine.versions import incompatible

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def register() -> None:
    patches.install(
        {
            # First, so that an unsupported SGLang is named even if a later patch fails.
            patches.FLAGS: arguments.add_flags,
            patches.SETTINGS: arguments.read_flags,
            patches.MODES: validation.check,
            patches.PROCESS: _patch_process,
            # For a program that loads plugins before it imports Engine.
            patches.KEYWORDS: arguments.accept_engine_keywords,
        }
    )
    arguments.accept_engine_keywords()


def _patch_process(_context: object, server_args: ServerArgs, *, role: str, **_: object) -> None:
    if role == "scheduler" and detect.is_active():
        from coda_sglang.engine.cpu import runtime

        runtime.patch_scheduler_process(server_args)
    if role == "tokenizer":
        _patch_frontend(server_args)
    if not validation.is_selected(server_args):
        return
    if role == "dp_controller":
        from coda_sglang.engine.routing import dispatch, watch

        dispatch.install_in_controller(routes=not validation.why_not_routing(server_args))
        watch.install()
    if role == "scheduler":
        try:
            from coda_sglang.engine import attach
            from coda_sglang.engine.attention import registry
            from coda_sglang.engine.routing import dispatch
        except ImportError as error:
            raise incompatible(f"cannot import what it needs ({error})") from error
        if not validation.why_not_routing(server_args):
            dispatch.install_in_worker()
        attach.install(server_args)
        registry.register()


def _patch_frontend(server_args: ServerArgs) -> None:
    config, is_selected = arguments.config_of(server_args), validation.is_selected(server_args)
    if not (is_selected or config.record):
        return
    from coda_sglang.engine.frontend import drain, exchange, prefixes, routes, template

    has_http = "sglang.srt.entrypoints.http_server" in sys.modules
    if has_http:
        routes.add_middleware(config, is_selected)
    if config.record:
        from coda_sglang.engine.frontend import recorder

        recorder.install()
    if not is_selected:
        return
    exchange.install()
    if validation.admitting_side(server_args) == "prefill":
        from coda_sglang.engine.split import board

        board.install()
    if config.drain_s:
        drain.install()
    if has_http:
        routes.add_routes(server_args)
        template.install()
    if has_http and config.keep_prefixes:
        prefixes.install()
    if "sglang.srt.entrypoints.engine" in sys.modules:
        routes.extend_engine()
