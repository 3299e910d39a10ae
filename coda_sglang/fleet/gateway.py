"""The fleet's HTTP entry point. It reads each body, since Serve gives a router no HTTP body."""

from __future__ import annotations

import asyncio
import json
import secrets
import uuid
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from coda_sglang.config import live_changes
from coda_sglang.fleet.config import GatewaySettings
from coda_sglang.fleet.messages import HttpReply, HttpRequest
from coda_sglang.fleet.metrics import merged
from coda_sglang.fleet.prompts import prompt_of
from coda_sglang.http import queue
from coda_sglang.http.client_ids import sender_of
from coda_sglang.http.gate import error_response
from coda_sglang.http.queue import QUEUE_ROUTE, SESSIONS_ROUTE, Action, Listing, QueueRoutes
from coda_sglang.http.streams import GENERATION_ROUTES, error_body, error_event

_OTHER_ROUTES = frozenset({"/v1/models", "/v1/messages/count_tokens", "/model_info", "/health"})
# As on SGLang's own server, these need no key.
_OPEN_ROUTES = frozenset({"/health", "/metrics"})
_SETTINGS = "/coda/settings"
_STATUS_TIMEOUT_S = 30
_REPLICA_FAILURES = (RayError, RayServeException)
_STOPPED = "The replica serving this request has stopped. Send it again, and another will serve it."


class Gateway:
    def __init__(self, settings: GatewaySettings, replicas: Any) -> None:
        self._api_key, self._admin_key, self._user_header = settings
        self._replicas = replicas
        self._streaming_replicas = replicas.options(stream=True)
        self._queues = QueueRoutes(self._listing, self._act)

    async def __call__(self, request: Request) -> Response:
        route = request.scope["path"].removeprefix(request.scope["root_path"])
        key = (route in (_SETTINGS, QUEUE_ROUTE) and self._admin_key) or self._api_key
        if route not in _OPEN_ROUTES and not _has_key(request, key):
            return JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)
        try:
            if route == "/coda/status":
                return JSONResponse(await self._status())
            if route == _SETTINGS and request.method == "POST":
                return await self._change_settings(await request.body())
            if route == QUEUE_ROUTE and request.method == "POST":
                return await self._queues.action(await request.body())
            if route == QUEUE_ROUTE:
                return await self._queues.listing()
            if route.startswith(SESSIONS_ROUTE):
                return await self._queues.session(route.removeprefix(SESSIONS_ROUTE))
            if route.startswith("/coda/requests/"):
                return await self._request_log(quote(route))
            if route == "/metrics":
                return await self._metrics()
            if route == "/server_info":
                return JSONResponse(await self._server_info())
            if route in GENERATION_ROUTES or route in _OTHER_ROUTES:
                return await self._forward(request, route)
        except _REPLICA_FAILURES:
            return error_response(HTTPStatus.SERVICE_UNAVAILABLE, _STOPPED, route)
        return JSONResponse({"detail": "Not Found"}, HTTPStatus.NOT_FOUND)

    async def _forward(self, request: Request, route: str) -> Response:
        """When the client disconnects, Serve cancels this coroutine and the replica's `forward`."""
        body, query = await request.body(), request.url.query
        prompt = prompt_of(body) if route in GENERATION_ROUTES else None
        target = f"{route}?{query}" if query else route
        headers = dict(request.headers)
        client_id = sender_of(headers, body, self._user_header).ids.session
        rid = uuid.uuid4().hex
        forwarded = HttpRequest(rid, request.method, target, headers, body, prompt, client_id)
        pieces = self._streaming_replicas.forward.remote(forwarded)
        reply: HttpReply = await anext(pieces)
        if reply.body is not None:
            return Response(reply.body, reply.status, reply.headers)
        return StreamingResponse(_relay_stream(pieces, route), reply.status, reply.headers)

    async def _ask_all(self, route: str, body: Any = None) -> list[tuple[str, Any]]:
        """Returns the name and the answer of each replica that is alive, sorted by name."""
        answers = await self._replicas.broadcast("read", route, body).results_async(
            timeout_s=_STATUS_TIMEOUT_S, return_exceptions=True
        )
        alive = [answer for answer in answers if not isinstance(answer, BaseException)]
        if not alive:
            raise RayServeException("no replica answered")
        return sorted(alive)

    async def _status(self) -> Any:
        answers = await self._ask_all("/coda/status")
        workers = [
            status["workers"][0] | {"dp_rank": rank, "replica": replica}
            for rank, (replica, status) in enumerate(answers)
        ]
        return answers[0][1] | {"workers": workers}

    async def _change_settings(self, body: bytes) -> Response:
        try:
            changes = live_changes(json.loads(body))
        except (ValueError, RecursionError) as error:
            return error_response(HTTPStatus.BAD_REQUEST, str(error))
        return JSONResponse((await self._ask_all(_SETTINGS, changes))[0][1])

    async def _listing(self) -> Listing:
        answers = await self._ask_all(QUEUE_ROUTE)
        listings = msgspec.convert([listing for _, listing in answers], list[Listing])
        for rank, listing in enumerate(listings):
            for entry in listing.waiting:
                entry.dp_rank = rank
        return queue.merged(listings)

    async def _act(self, action: Action) -> bool:
        answers = await self._ask_all(QUEUE_ROUTE, msgspec.to_builtins(action))
        return any(listing for _, listing in answers)

    async def _request_log(self, route: str) -> Response:
        logs = [
            log | {"dp_rank": rank, "replica": replica}
            for rank, (replica, log) in enumerate(await self._ask_all(route))
            if log
        ]
        if not logs:
            return error_response(HTTPStatus.NOT_FOUND, "No recent request or session has this id.")
        return JSONResponse(max(logs, key=lambda log: log["state"] == "waiting"))

    async def _metrics(self) -> Response:
        pages = {replica: text for replica, text in await self._ask_all("/metrics") if text}
        if not pages:
            detail = "The replicas export no metrics. Set enable_metrics in server."
            return JSONResponse({"detail": detail}, HTTPStatus.NOT_FOUND)
        return Response(await asyncio.to_thread(merged, pages), media_type=CONTENT_TYPE_LATEST)

    async def _server_info(self) -> Any:
        infos = [info for _, info in await self._ask_all("/server_info")]
        states = [state for info in infos for state in info["internal_states"]]
        return infos[0] | {"dp_size": len(infos), "internal_states": states}


def _has_key(request: Request, key: str | None) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    is_right = secrets.compare_digest(given.encode("latin-1"), (key or "").encode())
    return not key or (is_right and scheme.lower() == "bearer")


async def _relay_stream(pieces: Any, route: str) -> AsyncIterator[bytes]:
    try:
        async for piece in pieces:
            yield piece
    except _REPLICA_FAILURES:
        yield error_event(route, error_body(route, HTTPStatus.SERVICE_UNAVAILABLE, _STOPPED))
    finally:
        pieces.cancel()
