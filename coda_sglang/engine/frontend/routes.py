"""Coda's HTTP routes, the equivalent methods on `Engine`, and Coda's middleware."""

from __future__ import annotations

import json
from http import HTTPStatus
from importlib.metadata import version
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import msgspec
from sglang.srt.managers.io_struct import GetInternalStateReq, SetInternalStateReq
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.runtime_context import get_schedule
from sglang.srt.utils import auth
from starlette.requests import Request

from coda_sglang.config import ACTION_KEY, POLICY_NAME, QUEUED, UNSTARTED, CodaConfig, live_changes
from coda_sglang.engine import patches
from coda_sglang.engine.startup.modes import side_of
from coda_sglang.http import queue
from coda_sglang.http.gate import Gate, error_response
from coda_sglang.http.identify import Identify
from coda_sglang.http.keep_alive import KeepAlive
from coda_sglang.http.queue import Action, Listing, QueueRoutes

if TYPE_CHECKING:
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.server_args import ServerArgs


_STATUS, _SETTINGS, _REQUESTS = "/coda/status", "/coda/settings", "/coda/requests/{rid:path}"
_SPLIT = "Split servers have no queue to show, since a request waits on both. Use coda explain."
_UNKNOWN = "No recent request or session has this id. A worker remembers 10,000 requests."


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
    """Sends the changes to every rank by `set_internal_state`, and returns the new settings."""
    await manager.set_internal_state(
        SetInternalStateReq(server_args={POLICY_NAME: live_changes(changes)})
    )
    return dict((await status_of(manager))["settings"])


async def unstarted_rids(manager: TokenizerManager) -> list[str]:
    return [rid for rids in await _ask_about(manager, UNSTARTED) for rid in rids]


async def _request_log(manager: TokenizerManager, rid: str) -> dict[str, Any] | None:
    request_logs = [] if rid in (UNSTARTED, QUEUED) else await _ask_about(manager, rid)
    return max(filter(None, request_logs), key=lambda log: log["state"] == "waiting", default=None)


async def _listing(manager: TokenizerManager) -> Listing:
    return queue.merged(msgspec.convert(await _ask_about(manager, QUEUED), list[Listing]))


async def _act(manager: TokenizerManager, action: Action) -> bool:
    sent = SetInternalStateReq(server_args={ACTION_KEY: msgspec.to_builtins(action)})
    return any(await manager.set_internal_state(sent))


async def _ask_about(manager: TokenizerManager, rid: str) -> list[Any]:
    """Returns each worker's answer."""
    manager.auto_create_handle_loop()
    answers = await manager.get_internal_state_communicator(GetInternalStateReq(rid=rid))
    return [answer.internal_state[POLICY_NAME] for answer in answers]


def add_routes(server_args: ServerArgs) -> None:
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
            return error_response(HTTPStatus.BAD_REQUEST, str(error))

    async def request_log(rid: str) -> Any:
        return await _request_log(manager(), rid) or error_response(HTTPStatus.NOT_FOUND, _UNKNOWN)

    queues = QueueRoutes(lambda: _listing(manager()), lambda action: _act(manager(), action))
    unsupported = side_of(server_args) and error_response(HTTPStatus.NOT_IMPLEMENTED, _SPLIT)

    async def whole_queue(request: Request) -> Any:
        if request.method == "GET":
            return unsupported or await queues.listing()
        return unsupported or await queues.action(await request.body())

    async def own_place(session_id: str) -> Any:
        return unsupported or await queues.session(session_id)

    app = http_server.app
    if all(getattr(route, "path", None) != _STATUS for route in app.routes):
        _require_admin_key(_SETTINGS, settings)
        _require_admin_key(queue.QUEUE_ROUTE, whole_queue)
        app.add_api_route(
            queue.QUEUE_ROUTE, whole_queue, methods=["GET", "POST"], response_model=None
        )
        app.add_api_route(
            queue.SESSIONS_ROUTE + "{session_id:path}", own_place, response_model=None
        )
        app.add_api_route(_STATUS, status, response_model=None)
        app.add_api_route(_SETTINGS, settings, methods=["POST"], response_model=None)
        app.add_api_route(_REQUESTS, request_log, response_model=None)


def _require_admin_key(path: str, endpoint: Any) -> None:
    """Protects a route like /flush_cache. SGLang 1.0 lists the path, and 0.5 marks the function."""
    if hasattr(auth, "AUTH_LEVELS"):
        auth.AUTH_LEVELS[path] = auth.AuthLevel.ADMIN_OPTIONAL
    else:
        auth.auth_level(auth.AuthLevel.ADMIN_OPTIONAL)(endpoint)


def extend_engine() -> None:
    from sglang.srt.entrypoints.engine import Engine

    def set_coda_settings(engine: Engine, **changes: object) -> object:
        return engine.loop.run_until_complete(change_settings(engine.tokenizer_manager, changes))

    def get_coda_request(engine: Engine, rid: str) -> object:
        return engine.loop.run_until_complete(_request_log(engine.tokenizer_manager, rid))

    Engine.set_coda_settings, Engine.get_coda_request = set_coda_settings, get_coda_request
    patches.install({patches.ENGINE_INFO: _add_to_engine_info})


def _add_to_engine_info(info: dict[str, Any], _engine: Engine) -> None:
    # The same process may go on to start an Engine with another policy.
    if POLICY_NAME in info["internal_states"][0]:
        info[POLICY_NAME] = _of_server(info["internal_states"]) | {"template": None}


def add_middleware(config: CodaConfig, is_selected: bool) -> None:
    """Under another policy only `Identify` is added, because `--coda-record` needs client ids."""
    from sglang.srt.entrypoints.http_server import app

    # `app.add_middleware` raises once the app has started, which it has in a tokenizer worker.
    if not isinstance(stack := app.router.middleware_stack, Identify):
        if is_selected:
            stack = KeepAlive(stack, config.keep_alive_s)
        if is_selected and config.drain_s:
            stack = Gate(stack)
        has_priorities = is_selected and get_schedule().enable_priority_scheduling
        app.router.middleware_stack = Identify(stack, config.user_header, has_priorities)
