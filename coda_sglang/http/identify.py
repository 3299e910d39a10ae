"""ASGI middleware that notes who sent a request, for the code that serves it."""

from __future__ import annotations

from contextvars import ContextVar
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coda_sglang.http.client_ids import Sender, header_priority, sender_of
from coda_sglang.http.streams import error_body, generation_route

SENDER = ContextVar("sender", default=Sender())  # noqa: B039


class Identify:
    def __init__(self, app: ASGIApp, user_header: str | None, has_priorities: bool) -> None:
        self._app, self._user_header, self._has_priorities = app, user_header, has_priorities

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (route := generation_route(scope)) is None:
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            if self._has_priorities:
                header_priority(headers)
        except ValueError as error:
            status = HTTPStatus.BAD_REQUEST
            return await JSONResponse(error_body(route, status, str(error)), status)(
                scope, receive, send
            )
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        body = b"".join(message.get("body", b"") for message in messages)
        sender = sender_of(headers, body, self._user_header)
        # Or it would be held for as long as the request waits.
        del body

        async def receive_again() -> Message:
            return messages.pop(0) if messages else await receive()

        token = SENDER.set(sender if self._has_priorities else Sender(sender.ids))
        try:
            await self._app(scope, receive_again, send)
        finally:
            SENDER.reset(token)
