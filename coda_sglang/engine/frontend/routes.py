"""Coda's routes, their twins on `Engine`, and its middleware."""

from __future__ import annotations

import json
from http import HTTPStatus
from importlib.metadata import version
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.io_struct import GetInternalStateReq, SetInternalStateReq
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from starlette.requests import Request
from starlette.responses import JSONResponse

from coda_sglang.config import POLICY_NAME, UNSTARTED, CodaConfig, live_changes
from coda_sglang.engine import patches
from coda_sglang.engine.frontend.auth import require_admin_key
from coda_sglang.http.streams import error_body

if TYPE_CHECKING:
    from sglang.srt.entrypoints.engine import Engine


_STATUS, _SETTINGS, _REQUESTS = "/coda/status", "/coda/settings", "/coda/requests/{rid:path}"
_UNKNOWN = "No recent request has this id. Each worker remembers its last 10,000."


def _of_server(internal_states: list[dict[str, Any]]) -> dict[str, Any]:
    reports = [state[POLICY_NAME] for state in internal_states]
    if None in reports:
        raise RuntimeError("Coda could not report on a worker. The server's log has the cause.")
    return {
        "version": version("coda-sglang"),
        "settings": reports[0]["settings"],
        "features": reports[0]["features"],
        # Workers answer in no fixed order.
        "workers": sorted((report["worker"] for report in reports), key=itemgetter("dp_rank")),
    }


async def status_of(manager: TokenizerManager) -> dict[str, Any]:
    template = getattr(manager, "coda_template", None)
    return _of_server(await manager.get_internal_state()) | {"template": template}


async def change_settings(manager: TokenizerManager, changes: object) -> dict[str, Any]:
    """It goes the way of SGLang's own live settings, to every rank. Returns those now in force."""
    await manager.set_internal_state(
        SetInternalStateReq(server_args={POLICY_NAME: live_changes(changes)})
    )
    return dict((await status_of(manager))["settings"])


async def unstarted_rids(manager: TokenizerManager) -> list[str]:
    return [rid for rids in await _ask_about(manager, UNSTARTED) for rid in rids]


async def _story(manager: TokenizerManager, rid: str) -> dict[str, Any] | None:
    return None if rid == UNSTARTED else next(filter(None, await _ask_about(manager, rid)), None)


async def _ask_about(manager: TokenizerManager, rid: str) -> list[Any]:
    """Returns each worker's answer."""
    manager.auto_create_handle_loop()
    answers = await manager.get_internal_state_communicator(GetInternalStateReq(rid=rid))
    return [answer.internal_state[POLICY_NAME] for answer in answers]


def _refusal(status: HTTPStatus, message: str) -> JSONResponse:
    return JSONResponse(error_body("", status, message), status)


def add_routes() -> None:
    """SGLang's API-key middleware covers the whole app, and so these routes too."""
    from sglang.srt.entrypoints import http_server

    def manager() -> TokenizerManager:
        return http_server.get_global_state().tokenizer_manager

    async def status() -> Any:
        return await status_of(manager())

    async def settings(request: Request) -> Any:
        try:
            return await change_settings(manager(), json.loads(await request.body()))
        except (ValueError, RecursionError) as error:
            return _refusal(HTTPStatus.BAD_REQUEST, str(error))

    async def request_story(rid: str) -> Any:
        return await _story(manager(), rid) or _refusal(HTTPStatus.NOT_FOUND, _UNKNOWN)

    app = http_server.app
    if all(getattr(route, "path", None) != _STATUS for route in app.routes):
        require_admin_key(_SETTINGS, settings)
        app.add_api_route(_STATUS, status, response_model=None)
        app.add_api_route(_SETTINGS, settings, methods=["POST"], response_model=None)
        app.add_api_route(_REQUESTS, request_story, response_model=None)


def extend_engine() -> None:
    from sglang.srt.entrypoints.engine import Engine

    def set_coda_settings(engine: Engine, **changes: object) -> object:
        return engine.loop.run_until_complete(change_settings(engine.tokenizer_manager, changes))

    def get_coda_request(engine: Engine, rid: str) -> object:
        return engine.loop.run_until_complete(_story(engine.tokenizer_manager, rid))

    Engine.set_coda_settings, Engine.get_coda_request = set_coda_settings, get_coda_request
    patches.install({patches.ENGINE_INFO: _add_to_engine_info})


def _add_to_engine_info(info: dict[str, Any], _engine: Engine) -> None:
    # The same process may go on to start an Engine with another policy.
    if POLICY_NAME in info["internal_states"][0]:
        info[POLICY_NAME] = _of_server(info["internal_states"]) | {"template": None}


def add_middleware(config: CodaConfig, is_selected: bool) -> None:
    """Under another policy, only the recording needs ids."""
    from sglang.srt.entrypoints.http_server import app
    from sglang.srt.runtime_context import get_schedule

    from coda_sglang.http.gate import Gate
    from coda_sglang.http.identify import Identify
    from coda_sglang.http.keep_alive import KeepAlive

    # Not the app's `add_middleware`, which is refused once it runs, as a tokenizer worker's does.
    if not isinstance(stack := app.router.middleware_stack, Identify):
        if is_selected and config.keep_alive_s:
            stack = KeepAlive(stack, config.keep_alive_s)
        if is_selected and config.drain_s:
            stack = Gate(stack)
        has_priorities = is_selected and get_schedule().enable_priority_scheduling
        app.router.middleware_stack = Identify(stack, config.user_header, has_priorities)
