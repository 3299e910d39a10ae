"""Drives the clients against a live SGLang server, on the wall clock."""

import asyncio
import contextlib
import io
import signal
import time
from collections.abc import Callable
from http import HTTPStatus

import aiohttp

from coda_sglang.bench.clients import Clients, Send
from coda_sglang.bench.endpoint import Endpoint, describe
from coda_sglang.bench.protocol import (
    ReplyStream,
    StreamError,
    encode_request,
)
from coda_sglang.http.streams import error_message

_PROGRESS_INTERVAL_S = 0.25
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Replay:
    """One run. SIGINT and SIGTERM end it early and leave what was measured in `clients`."""

    def __init__(self, endpoint: Endpoint, clients: Clients) -> None:
        self.interrupted = False
        self._endpoint = endpoint
        self._clients = clients
        self._started = 0.0
        self._attempts: dict[int, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    async def run(self, on_progress: Callable[[float], None] = lambda now_s: None) -> float:
        """Returns the time at which the run ended. Call it on the main thread."""
        loop = asyncio.get_running_loop()
        for stop_signal in _STOP_SIGNALS:
            loop.add_signal_handler(stop_signal, self._interrupt)
        # Time-outs are the clients' business.
        no_timeout = aiohttp.ClientTimeout(total=None)
        try:
            async with (
                self._endpoint.open_session(no_timeout) as http,
                asyncio.TaskGroup() as tasks,
            ):
                self._started = time.monotonic()
                while not (self._clients.finished(now_s := self._now_s()) or self.interrupted):
                    for action in self._clients.due(now_s):
                        if isinstance(action, Send):
                            task = tasks.create_task(self._attempt(http, action))
                            self._attempts[action.attempt] = task
                        elif cancelled := self._attempts.pop(action.attempt, None):
                            cancelled.cancel()
                    on_progress(now_s)
                    await self._wait_for_work()
                # Closing its connection makes SGLang abort a request.
                for task in self._attempts.values():
                    task.cancel()
        finally:
            for stop_signal in _STOP_SIGNALS:
                loop.remove_signal_handler(stop_signal)
        return now_s

    def _now_s(self) -> float:
        return time.monotonic() - self._started

    def _interrupt(self) -> None:
        self.interrupted = True
        self._changed.set()

    async def _wait_for_work(self) -> None:
        due_s = self._clients.next_due_s()
        wake_s = self._clients.load.end_s if due_s is None else due_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(wake_s - self._now_s(), _PROGRESS_INTERVAL_S)):
                await self._changed.wait()
        self._changed.clear()

    async def _attempt(self, http: aiohttp.ClientSession, send: Send) -> None:
        try:
            reply = await self._stream(http, send)
        except (StreamError, aiohttp.ClientError, OSError) as error:
            self._clients.on_error(send.attempt, self._now_s(), describe(error))
        else:
            self._clients.on_finish(send.attempt, self._now_s(), reply.output_ids, reply.cached)
        self._attempts.pop(send.attempt, None)
        self._changed.set()

    async def _stream(self, http: aiohttp.ClientSession, send: Send) -> ReplyStream:
        # As a file, a long prompt is written in pieces and does not hold up the other streams.
        body = io.BytesIO(encode_request(send))
        url = f"{self._endpoint.url}/generate"
        async with http.post(url, data=body, headers=send.headers) as response:
            if response.status != HTTPStatus.OK:
                raise StreamError(f"HTTP {response.status}: {error_message(await response.read())}")
            reply = ReplyStream()
            async for data in response.content.iter_any():
                self._clients.on_tokens(send.attempt, self._now_s(), reply.feed(data))
        if not reply.finished:
            raise StreamError("the stream ended before the reply did")
        return reply
