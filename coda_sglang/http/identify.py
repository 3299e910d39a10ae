"""ASGI middleware that reads a request's ids and priority into context variables."""

from __future__ import annotations

import uuid
from contextvars import ContextVar
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coda_sglang.http.client_ids import Sender, header_max_wait_s, header_priority, sender_of
from coda_sglang.http.gate import error_response
from coda_sglang.http.streams import ANTHROPIC_ROUTE, generation_route

SENDER = ContextVar("sender", default=Sender())  # noqa: B039
# An Anthropic reply's id is not SGLang's request id, so the request id is sent in a header.
REQUEST_ID = ContextVar[str | None]("request_id", default=None)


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
            max_wait_s = header_max_wait_s(headers)
        except ValueError as error:
            response = error_response(HTTPStatus.BAD_REQUEST, str(error), route)
            return await response(scope, receive, send)
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        body = b"".join(message.get("body", b"") for message in messages)
        sender = sender_of(headers, body, self._user_header)._replace(max_wait_s=max_wait_s)
        # This copy of the body would otherwise stay in memory for as long as the request waits.
        del body

        async def replay() -> Message:
            return messages.pop(0) if messages else await receive()

        rid = f"req_{uuid.uuid4().hex}" if route == ANTHROPIC_ROUTE else None

        async def send_with_rid(message: Message) -> None:
            if rid and message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("request-id", rid)
            await send(message)

        sender = sender if self._has_priorities else sender._replace(priority=None)
        sender_token, rid_token = SENDER.set(sender), REQUEST_ID.set(rid)
        try:
            await self._app(scope, replay, send_with_rid)
        finally:
            SENDER.reset(sender_token)
            REQUEST_ID.reset(rid_token)
