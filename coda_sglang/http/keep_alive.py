"""ASGI middleware that sends keep-alives while a request waits, and gives refusals HTTP 503."""

from __future__ import annotations

import asyncio
import time
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coda_sglang.http.gate import unavailable
from coda_sglang.http.pings import Pings, pings_for
from coda_sglang.http.streams import (
    error_body,
    error_event,
    error_message,
    error_type,
    generation_route,
    parse_json,
)

_EVENT_STREAM = b"text/event-stream"
_START, _BODY = "http.response.start", "http.response.body"


@dataclass
class Outcome:
    """The scheduler's first output for a request: a token, or a refusal."""

    is_known: bool = False
    refusal: str | None = None

    def note(self, status: int | None, message: str | None) -> None:
        if not self.is_known and status == HTTPStatus.SERVICE_UNAVAILABLE:
            self.refusal = message
        self.is_known = True


OUTCOME = ContextVar[Outcome | None]("outcome", default=None)


class _Request(msgspec.Struct):
    stream: bool | None = False


class KeepAlive:
    def __init__(self, app: ASGIApp, every_s: float) -> None:
        self._app, self._every_s = app, every_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (route := generation_route(scope)) is None:
            return await self._app(scope, receive, send)
        pings = pings_for(route, Headers(scope=scope).get("user-agent", ""))
        exchange = _Exchange(route, pings, receive, send)
        timer = asyncio.create_task(exchange.keep_alive(self._every_s))
        token = OUTCOME.set(exchange.outcome)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            OUTCOME.reset(token)
            timer.cancel()


class _Exchange:
    """Holds a stream's headers back until its first token, so that a refusal can set the status.

    The first keep-alive has to send the headers, so a refusal after it becomes an error event.
    """

    def __init__(self, route: str, pings: Pings, receive: Receive, send: Send) -> None:
        self._route, self._receive, self._send = route, receive, send
        self._request, self._pings = bytearray(), pings
        self.outcome = Outcome()
        self._held: list[Message] = []
        self._last_sent_s = time.monotonic()
        # None until the headers have been sent.
        self._is_stream: bool | None = None
        self._is_between_events = True
        self._late_error: tuple[int, bytearray] | None = None
        self._lock = asyncio.Lock()

    @property
    def _is_refused(self) -> bool:
        return self._is_stream is None and self.outcome.refusal is not None

    async def receive(self) -> Message:
        message = await self._receive()
        if self._is_stream is None:
            self._request += message.get("body", b"")
        return message

    async def send(self, message: Message) -> None:
        async with self._lock:
            self._held.append(message)
            is_last = message["type"] == _BODY and not message.get("more_body")
            is_settled = is_last or self.outcome.is_known or self._is_stream is not None
            if self._is_refused and is_last:
                response = unavailable(self._route, self.outcome.refusal or "")
                self._is_stream = False
                await response({"type": "http"}, self._receive, self._send)
            elif is_settled and not self._is_refused:
                await self._release()

    async def keep_alive(self, every_s: float) -> None:
        while self._is_stream is not False and every_s:
            await asyncio.sleep(self._last_sent_s + every_s - time.monotonic())
            async with self._lock:
                if time.monotonic() - self._last_sent_s >= every_s:
                    self._last_sent_s = time.monotonic()
                    await self._send_ping()

    async def _release(self) -> None:
        held, self._held = self._held, []
        for message in held:
            if message["type"] != _START:
                await self._send_body(message)
            elif self._is_stream is None:
                kind = dict(message.get("headers", ())).get(b"content-type", b"")
                self._is_stream, self._request = kind.startswith(_EVENT_STREAM), bytearray()
                await self._send(message)
            elif message["status"] != 200:
                self._late_error = message["status"], bytearray()

    async def _send_ping(self) -> None:
        if self._is_refused:
            return
        await self._release()
        if self._is_stream is None and self._asks_for_stream():
            self._is_stream, self._request = True, bytearray()
            headers = [(b"content-type", _EVENT_STREAM + b"; charset=utf-8")]
            await self._send({"type": _START, "status": 200, "headers": headers})
        if self._is_stream and self._is_between_events:
            await self._send({"type": _BODY, "body": self._pings.next_ping(), "more_body": True})

    async def _send_body(self, message: Message) -> None:
        body, is_last = message.get("body", b""), not message.get("more_body")
        if self._late_error is not None:
            status, text = self._late_error
            text += body
            if not is_last:
                return
            whole = bytes(text)
            error = error_body(self._route, status, error_message(whole), error_type(whole))
            message = {"type": _BODY, "body": error_event(self._route, error)}
        elif self._is_stream:
            message = {**message, "body": self._pings.forward(body)}
        if body or is_last:
            self._last_sent_s = time.monotonic()
            self._is_between_events = body.endswith(b"\n\n") and not is_last
        await self._send(message)

    def _asks_for_stream(self) -> bool:
        return bool(parse_json(self._request, _Request, _Request(), strict=False).stream)
