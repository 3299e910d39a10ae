"""Drives the clients against a live SGLang server, on the wall clock."""

import asyncio
import contextlib
import io
import secrets
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus

import aiohttp
from msgspec.structs import replace

from coda_sglang.commands.endpoint import Endpoint, describe
from coda_sglang.http.streams import error_message
from coda_sglang.lab.load.clients import Clients, Send
from coda_sglang.lab.load.protocol import ReplyStream, ServerInfo, StreamError, encode_request
from coda_sglang.lab.load.results import Labels, Run, close_run
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.load.workload import Workload
from coda_sglang.lab.traces.trace import Session

_PROGRESS_INTERVAL_S = 0.25
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# Given the clients, it opens a progress display and yields a callback that takes the run's time.
ShowProgress = Callable[[Clients], AbstractContextManager[Callable[[float], None]]]


def labels_of(server: ServerInfo, trace_label: str, is_synthetic: bool) -> Labels:
    return Labels(
        policy=server.policy,
        routing=server.routing,
        timing="measured",
        trace=trace_label,
        synthetic=is_synthetic,
        workers=server.workers,
        system={
            "model": server.model_path,
            "sglang_version": server.version,
            "device": server.device,
            "tp_size": server.tp_size,
            "device_tokens": server.max_total_num_tokens,
        },
    )


def measure(
    endpoint: Endpoint,
    server: ServerInfo,
    sessions: list[Session],
    options: WorkloadOptions,
    load: Load,
    slo: Slo,
    labels: Labels,
    show_progress: ShowProgress,
) -> Run:
    # The salt gives each run new tokens, so that it cannot hit an earlier run's cached KV.
    clients = Clients(Workload(sessions, options, server.token_ids, secrets.randbits(32)), load)
    driver = Replay(endpoint, clients)
    with show_progress(clients) as on_progress:
        end_s = asyncio.run(driver.run(on_progress))
    return close_run(clients, end_s, slo, replace(labels, interrupted=driver.interrupted))


class Replay:
    """One run. SIGINT and SIGTERM end it early and leave what was measured in `clients`."""

    def __init__(self, endpoint: Endpoint, clients: Clients) -> None:
        self.interrupted = False
        self._endpoint = endpoint
        self._clients = clients
        self._started = 0.0
        self._attempts: dict[int, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    async def run(self, on_progress: Callable[[float], None]) -> float:
        """Returns the time at which the run ended. Call it on the main thread."""
        loop = asyncio.get_running_loop()
        handlers = {stop_signal: signal.getsignal(stop_signal) for stop_signal in _STOP_SIGNALS}
        for stop_signal in _STOP_SIGNALS:
            loop.add_signal_handler(stop_signal, self._interrupt)
        try:
            async with _open_session(self._endpoint) as http, asyncio.TaskGroup() as tasks:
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
            for stop_signal, handler in handlers.items():
                loop.remove_signal_handler(stop_signal)
                signal.signal(stop_signal, handler)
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


def _open_session(endpoint: Endpoint) -> aiohttp.ClientSession:
    # A connection limit would queue requests here instead of in the server. Connections are not
    # reused, since the server may close an idle one just as a request is sent on it. `Clients`
    # handles time-outs.
    return aiohttp.ClientSession(
        headers=endpoint.headers | {"Content-Type": "application/json"},
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None),
    )
