"""Drives the clients against a live SGLang server, on the wall clock."""

import asyncio
import contextlib
import io
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import urlsplit

import aiohttp
import msgspec

from coda_sglang.bench.clients import Clients, Send
from coda_sglang.bench.errors import BenchError
from coda_sglang.bench.protocol import (
    ReplyStream,
    ServerInfo,
    StreamError,
    encode_request,
    error_message,
)

_INFO_TIMEOUT_S = 60
_CONNECT_TIMEOUT_S = 10
_PROGRESS_INTERVAL_S = 0.25
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, api_key: str | None = None) -> "Endpoint":
        """Also takes `host:port`, and the `/v1` base URL that OpenAI clients are given."""
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise BenchError(f"--url must look like http://127.0.0.1:30000, not {url!r}")
        if parts.username is not None:
            raise BenchError("--url must not hold a user name or password; use --api-key")
        if api_key and not api_key.isprintable():
            raise BenchError("--api-key has a line break or another control character in it")
        path = parts.path.rstrip("/").removesuffix("/v1")
        return cls(f"{parts.scheme}://{parts.netloc}{path}", api_key)

    def open_session(self, timeout: aiohttp.ClientTimeout) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        # A pool limit would queue requests here instead of in the server, and a kept connection
        # can be closed by the server during a tool's gap, just as it is used again.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(headers=headers, connector=connector, timeout=timeout)


async def fetch_server_info(endpoint: Endpoint) -> ServerInfo:
    url = f"{endpoint.url}/server_info"
    timeout = aiohttp.ClientTimeout(total=_INFO_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S)
    try:
        async with endpoint.open_session(timeout) as http, http.get(url) as response:
            status, body = response.status, await response.read()
    except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
        raise BenchError(
            f"cannot reach {endpoint.url} ({_describe(error)}); is the server up at that --url?"
        ) from None
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        problem = "refused the API key; check" if endpoint.api_key else "needs an API key; give"
        raise BenchError(f"{endpoint.url} {problem} --api-key")
    if status != HTTPStatus.OK:
        raise BenchError(f"{url} answered HTTP {status}; is --url an SGLang server that is ready?")
    try:
        return msgspec.json.decode(body, type=ServerInfo)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BenchError(f"{url} did not answer as an SGLang server does: {error}") from None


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
            self._clients.on_error(send.attempt, self._now_s(), _describe(error))
        else:
            self._clients.on_finish(send.attempt, self._now_s(), reply.output_ids, reply.cached)
        self._attempts.pop(send.attempt, None)
        self._changed.set()

    async def _stream(self, http: aiohttp.ClientSession, send: Send) -> ReplyStream:
        # As a file, a long prompt is written in pieces and does not hold up the other streams.
        body = io.BytesIO(encode_request(send))
        async with http.post(f"{self._endpoint.url}/generate", data=body) as response:
            if response.status != HTTPStatus.OK:
                raise StreamError(f"HTTP {response.status}: {error_message(await response.read())}")
            reply = ReplyStream()
            async for data in response.content.iter_any():
                self._clients.on_tokens(send.attempt, self._now_s(), reply.feed(data))
        if not reply.finished:
            raise StreamError("the stream ended before the reply did")
        return reply


def _describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(
        error.os_error, ConnectionRefusedError
    ):
        return "connection refused"
    return " ".join(str(error).split()) or type(error).__name__
