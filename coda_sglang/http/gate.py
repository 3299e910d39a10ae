"""Error responses, and the middleware that refuses new requests during a shutdown."""

from __future__ import annotations

from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from coda_sglang.http.streams import error_body, generation_route, too_busy

SHUTTING_DOWN = "The server is shutting down. Send the request again."
_QUEUE_IS_FULL = "The request queue is full."
# Claude Code and the SDKs ignore a Retry-After of over 60 s, and Claude Code then does not retry.
_RETRY_AFTER_S = 30


def error_response(
    status: HTTPStatus, message: str, route: str = "", headers: dict[str, str] | None = None
) -> JSONResponse:
    return JSONResponse(error_body(route, status, message), status, headers)


def unavailable(route: str, message: str) -> JSONResponse:
    # After a shutdown, the retry should come at once, and not on the same connection.
    is_shutdown = message == SHUTTING_DOWN
    headers = {"connection": "close"} if is_shutdown else {"retry-after": str(_RETRY_AFTER_S)}
    message = too_busy(message) if message == _QUEUE_IS_FULL else message
    return error_response(HTTPStatus.SERVICE_UNAVAILABLE, message, route, headers)


class Gate:
    # The flag is on the class because a process has one server. It is never reset.
    is_shut = False

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if self.is_shut and (route := generation_route(scope)):
            app = unavailable(route, SHUTTING_DOWN)
        await app(scope, receive, send)
