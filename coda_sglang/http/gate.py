"""ASGI middleware that turns new work away from a server that is shutting down."""

from __future__ import annotations

from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from coda_sglang.http.streams import error_body, generation_route

SHUTTING_DOWN = "The server is shutting down. Send the request again."


class Gate:
    # A process has one server, and it is never opened again.
    is_shut = False

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if self.is_shut and (route := generation_route(scope)):
            status = HTTPStatus.SERVICE_UNAVAILABLE
            # The retry must not come back on the same connection.
            app = JSONResponse(
                error_body(route, status, SHUTTING_DOWN), status, {"connection": "close"}
            )
        await app(scope, receive, send)
