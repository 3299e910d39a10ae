"""One Serve replica: runs an SGLang server, forwards requests to it, and reports its telemetry."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
import zmq
from ray import serve

from coda_sglang.config import FLEET_DIRECTORY_VARIABLE, StartupError
from coda_sglang.fleet.messages import SNAPSHOT_KEY, HttpReply, HttpRequest
from coda_sglang.policy.routing.telemetry import LABEL_HEADER, Label

logger = logging.getLogger("ray.serve")

# These headers describe one connection, and not the request or its reply.
_HOP_HEADERS = frozenset(
    {"host", "connection", "keep-alive", "content-length", "transfer-encoding", "expect"}
    | {"accept-encoding", "upgrade", "date", "server", "authorization"}
)
_EVENT_END = b"\n\n"
_KEEP_ALIVE_S = 30
# The server must not close an idle connection just as a request is sent on it.
_SERVER_ENVIRONMENT = {"SGLANG_TIMEOUT_KEEP_ALIVE": str(10 * _KEEP_ALIVE_S)}


class Replica:
    """The server listens on 127.0.0.1, with a key that only this object knows."""

    async def __init__(self, keywords: dict[str, Any]) -> None:  # type: ignore[misc]
        self._name = serve.get_replica_context().replica_id.unique_id
        self._key = secrets.token_urlsafe()
        self._is_stopping = False
        self._directory = Path(tempfile.mkdtemp(prefix="coda-"))
        self._snapshot: bytes | None = None
        self._telemetry: Any = zmq.Context.instance().socket(zmq.PULL)
        self._telemetry.setsockopt(zmq.CONFLATE, 1)
        self._telemetry.bind(f"ipc://{self._directory}/telemetry")
        self._process = subprocess.Popen(
            [sys.executable, "-m", "coda_sglang.engine.frontend.fleet_server"],
            # The server ends its process group when this pipe closes, however this process dies.
            stdin=subprocess.PIPE,
            start_new_session=True,
            env=os.environ | _SERVER_ENVIRONMENT | {FLEET_DIRECTORY_VARIABLE: str(self._directory)},
        )
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(keywords | {"api_key": self._key}).encode() + b"\n")
        self._process.stdin.flush()
        port = await self._wait_for_port()
        self._http = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {self._key}"},
            # A pool limit would queue requests here.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(total=None),
        )
        threading.Thread(target=self._die_with_server, name="coda-watch", daemon=True).start()

    async def forward(self, request: HttpRequest) -> AsyncIterator[HttpReply | bytes]:
        """Yields the response. Cancelling closes the connection, so SGLang aborts the request."""
        prompt = request.prompt
        label = Label(request.rid, prompt.hashes if prompt and not prompt.is_exact else None)
        headers = _without_hop_headers(request.headers) | {LABEL_HEADER: label.encode()}
        async with self._http.request(
            request.method, request.target, headers=headers, data=request.body
        ) as response:
            headers = _without_hop_headers(response.headers) | {"x-coda-replica": self._name}
            if response.content_type != "text/event-stream":
                yield HttpReply(response.status, headers, await response.read())
                return
            yield HttpReply(response.status, headers, None)
            # Only whole events are yielded, so that an error event can follow any piece.
            rest = b""
            async for data in response.content.iter_any():
                events, end, rest = (rest + data).rpartition(_EVENT_END)
                if end:
                    yield events + end
            if rest:
                yield rest

    async def read(self, route: str, body: Any = None) -> tuple[str, Any]:
        """Returns this replica's name, and the parsed JSON or text. That is None on 404 or 409."""
        async with self._http.request("POST" if body else "GET", route, json=body) as response:
            if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                return self._name, None
            response.raise_for_status()
            # Some releases of SGLang show the key among their settings.
            text = (await response.text()).replace(self._key, "")
            is_json = response.content_type == "application/json"
            return self._name, json.loads(text) if is_json else text

    async def record_routing_stats(self) -> dict[str, Any]:
        with contextlib.suppress(zmq.Again):
            self._snapshot = self._telemetry.recv(zmq.NOBLOCK)
        return {SNAPSHOT_KEY: self._snapshot}

    def __del__(self) -> None:
        """Serve calls this once the replica has no request left."""
        self._is_stopping = True
        self._end_server()

    async def _wait_for_port(self) -> int:
        port, error = self._directory / "port", self._directory / "error"
        while not port.exists():
            if self._process.poll() is not None:
                cause = error.read_text() if error.exists() else "see the replica's log"
                self._end_server()
                raise StartupError(f"SGLang did not start: {cause}")
            await asyncio.sleep(0.2)
        return int(port.read_text())

    def _die_with_server(self) -> None:
        """Exits when SGLang does, as routers drop a dead actor sooner than an unhealthy one."""
        exit_code = self._process.wait()
        if not self._is_stopping:
            logger.error("SGLang exited with code %d, so this replica stops.", exit_code)
            self._end_server()
            os._exit(1)

    def _end_server(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        shutil.rmtree(self._directory, ignore_errors=True)


def _without_hop_headers(headers: Any) -> dict[str, str]:
    return {k.lower(): v for k, v in headers.items() if k.lower() not in _HOP_HEADERS}
