"""Starts Dynamo's SGLang worker with Coda in it.

Dynamo reads SGLang's flags before SGLang has loaded any plugin, runs none of SGLang's HTTP routes,
and exports only the metrics whose names start with `sglang:`.
"""

from __future__ import annotations

import os
import runpy
import secrets
from importlib import import_module
from importlib.util import find_spec

from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.plugins import load_plugins

from coda_sglang.engine.frontend import routes

_ROUTES_VARIABLE = "DYN_SGLANG_ENGINE_ROUTES"


def run_worker() -> None:
    if find_spec("dynamo") is None:
        raise SystemExit("error: Dynamo is not installed. Install ai-dynamo beside SGLang.")
    load_plugins()
    _add_routes()
    _export_metrics()
    runpy.run_module("dynamo.sglang", run_name="__main__")


async def change_settings(
    manager: TokenizerManager, admin_key: object = None, **changes: object
) -> object:
    """The system port checks no key and passes on no header, so the key comes in the body."""
    key = manager.server_args.admin_api_key
    if not (key and secrets.compare_digest(str(admin_key).encode(), key.encode())):
        raise PermissionError("Changing a setting needs the worker's --admin-api-key.")
    return await routes.change_settings(manager, changes)


def _add_routes() -> None:
    """Dynamo serves a method of the tokenizer manager under /engine/, on its system port."""

    methods = {"status": routes.status_of, "settings": change_settings}
    for name, method in methods.items():
        setattr(TokenizerManager, f"coda_{name}", method)
    ours = (f"coda/{name}=coda_{name}:tm" for name in methods)
    os.environ[_ROUTES_VARIABLE] = " ".join([os.environ.get(_ROUTES_VARIABLE, ""), *ours])


def _export_metrics() -> None:
    publisher = vars(import_module("dynamo.sglang.publisher"))
    register = publisher["register_engine_metrics_callback"]

    def with_codas(*, metric_prefix_filters: list[str] | None = None, **others: object) -> None:
        prefixes = metric_prefix_filters and [*metric_prefix_filters, "coda_"]
        register(metric_prefix_filters=prefixes, **others)

    publisher["register_engine_metrics_callback"] = with_codas
