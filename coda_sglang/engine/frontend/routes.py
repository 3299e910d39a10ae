"""`GET /coda/status`, its twin on `Engine`, and keep-alives."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

from coda_sglang.config import POLICY_NAME, CodaConfig

_ROUTE = "/coda/status"


def _of_server(internal_states: list[dict[str, Any]]) -> dict[str, Any]:
    reports = [state[POLICY_NAME] for state in internal_states]
    if None in reports:
        raise RuntimeError("Coda could not report on a worker. The server's log has the cause.")
    return {
        "settings": reports[0]["settings"],
        "features": reports[0]["features"],
        # Workers answer in no fixed order.
        "workers": sorted((report["worker"] for report in reports), key=itemgetter("dp_rank")),
    }


def add_route() -> None:
    """SGLang's API-key middleware covers the whole app, and so this route too."""
    from sglang.srt.entrypoints import http_server

    async def coda_status() -> dict[str, Any]:
        tokenizer_manager = http_server.get_global_state().tokenizer_manager
        return _of_server(await tokenizer_manager.get_internal_state())

    if all(getattr(route, "path", None) != _ROUTE for route in http_server.app.routes):
        http_server.app.add_api_route(_ROUTE, coda_status, response_model=None)


def add_to_engine_info(info: dict[str, Any], _engine: Any) -> None:
    # The same process may go on to start an Engine with another policy.
    if POLICY_NAME in info["internal_states"][0]:
        info[POLICY_NAME] = _of_server(info["internal_states"])


def add_middleware(config: CodaConfig, is_selected: bool) -> None:
    """Under another policy, only the recording needs ids."""
    from sglang.srt.entrypoints.http_server import app
    from sglang.srt.runtime_context import get_schedule

    from coda_sglang.http.identify import Identify
    from coda_sglang.http.keep_alive import KeepAlive

    # Not the app's `add_middleware`, which is refused once it runs, as a tokenizer worker's does.
    if not isinstance(stack := app.router.middleware_stack, Identify):
        if is_selected and config.keep_alive_s:
            stack = KeepAlive(stack, config.keep_alive_s)
        has_priorities = is_selected and get_schedule().enable_priority_scheduling
        app.router.middleware_stack = Identify(stack, config.user_header, has_priorities)
