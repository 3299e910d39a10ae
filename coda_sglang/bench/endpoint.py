"""A live server's address and key, and what can be read from it."""

import asyncio
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import aiohttp
import msgspec

from coda_sglang.bench.protocol import ServerInfo
from coda_sglang.errors import BenchError
from coda_sglang.http.queue import QUEUE_ROUTE, SESSIONS_ROUTE, Listing
from coda_sglang.http.streams import error_message

_INFO_TIMEOUT_S = 60
_CONNECT_TIMEOUT_S = 10
# With these, Coda's routes give a sentence of their own.
_EXPLAINED = HTTPStatus.BAD_REQUEST, HTTPStatus.CONFLICT, HTTPStatus.NOT_IMPLEMENTED
_READY = "an SGLang server that is ready"
_CODA = "a server with --schedule-policy coda"
_DYNAMO = "a Coda worker, and --api-key its --admin-api-key"

T = TypeVar("T")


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

    @property
    def is_dynamo(self) -> bool:
        return self.url.endswith("/engine")

    def open_session(self, timeout: aiohttp.ClientTimeout) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        # A pool limit would queue requests here instead of in the server, and a kept connection
        # can be closed by the server during a tool's gap, just as it is used again.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(headers=headers, connector=connector, timeout=timeout)


class Status(msgspec.Struct):
    settings: dict[str, Any]
    features: dict[str, dict[str, Any]]
    workers: list[dict[str, Any]]
    # A server of an earlier release does not say.
    version: str | None = None
    template: dict[str, Any] | None = None


class _Reply(msgspec.Struct):
    output_ids: list[int]


async def fetch_server_info(endpoint: Endpoint) -> ServerInfo:
    return await _fetch_json(endpoint, "/server_info", ServerInfo, _READY)


async def is_ready(endpoint: Endpoint) -> bool:
    try:
        return (await _get(endpoint, "/ready"))[0] == HTTPStatus.OK
    except BenchError:
        return False


async def fetch_status(endpoint: Endpoint) -> Status:
    return await _fetch_json(endpoint, "/coda/status", Status, _CODA)


async def change_settings(endpoint: Endpoint, changes: dict[str, Any]) -> dict[str, Any]:
    sent, expected = changes, _CODA
    if endpoint.is_dynamo:
        # Its system port hands a route the body and no header.
        sent, expected = changes | {"admin_key": endpoint.api_key}, _DYNAMO
    return await _fetch_json(endpoint, "/coda/settings", dict[str, Any], expected, sent)


async def ask_queue(endpoint: Endpoint, action: dict[str, Any] | None = None) -> Listing:
    _refuse_dynamo(endpoint)
    return await _fetch_json(endpoint, QUEUE_ROUTE, Listing, _CODA, action)


async def fetch_session(endpoint: Endpoint, session_id: str) -> dict[str, Any]:
    _refuse_dynamo(endpoint)
    route = SESSIONS_ROUTE + quote(session_id, safe="")
    return await _fetch_json(endpoint, route, dict[str, Any], _CODA)


def _refuse_dynamo(endpoint: Endpoint) -> None:
    if endpoint.is_dynamo:
        raise BenchError("Dynamo serves none of the queue's routes; use coda status")


async def fetch_story(endpoint: Endpoint, rid: str) -> dict[str, Any]:
    route, expected = f"/coda/requests/{quote(rid, safe='')}", "the server that had it, and lately"
    return await _fetch_json(endpoint, route, dict[str, Any], expected)


async def generate(endpoint: Endpoint, prompts: list[list[int]], tokens: int) -> list[list[int]]:
    """Greedy replies of exactly this length, to prompts that arrive together."""
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling}
    replies = await _fetch_json(endpoint, "/generate", list[_Reply], _READY, body, timeout_s=None)
    return [reply.output_ids for reply in replies]


async def flush_cache(endpoint: Endpoint) -> None:
    """SGLang refuses until it has let go of the last request."""
    for _ in range(_INFO_TIMEOUT_S):
        if (await _get(endpoint, "/flush_cache"))[0] == HTTPStatus.OK:
            return
        await asyncio.sleep(1)
    raise BenchError(f"{endpoint.url} still has requests, and will not empty its cache")


async def fetch_metrics(endpoint: Endpoint) -> list[Any]:
    """Coda's samples. There are none without --enable-metrics."""
    from prometheus_client.parser import text_string_to_metric_families

    status, body = await _get(endpoint, "/metrics")
    lines = body.decode(errors="replace").splitlines() if status == HTTPStatus.OK else []
    ours = "\n".join(line for line in lines if line.startswith("coda_"))
    return [sample for family in text_string_to_metric_families(ours) for sample in family.samples]


async def _fetch_json(
    endpoint: Endpoint,
    route: str,
    kind: type[T],
    expected: str,
    sent: Any = None,
    timeout_s: float | None = _INFO_TIMEOUT_S,
) -> T:
    url = endpoint.url + route
    status, body = await _get(endpoint, route, sent, timeout_s)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        problem = "refused the API key; check" if endpoint.api_key else "needs an API key; give"
        is_admins = sent or route == QUEUE_ROUTE
        which = " (this takes the admin key, if the server has one)" if is_admins else ""
        raise BenchError(f"{endpoint.url} {problem} --api-key{which}")
    if route.startswith("/coda/") and status in _EXPLAINED:
        raise BenchError(f"{endpoint.url}: {error_message(body)}")
    if status != HTTPStatus.OK:
        raise BenchError(f"{url} answered HTTP {status}; is --url {expected}?")
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BenchError(f"{url} did not answer as an SGLang server does: {error}") from None


async def _get(
    endpoint: Endpoint, route: str, sent: Any = None, timeout_s: float | None = _INFO_TIMEOUT_S
) -> tuple[int, bytes]:
    timeout = aiohttp.ClientTimeout(total=timeout_s, connect=_CONNECT_TIMEOUT_S)
    try:
        async with (
            endpoint.open_session(timeout) as http,
            http.request("POST" if sent else "GET", endpoint.url + route, json=sent) as reply,
        ):
            return reply.status, await reply.read()
    except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
        raise BenchError(
            f"cannot reach {endpoint.url} ({describe(error)}); is the server up at that --url?"
        ) from None


def describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(
        error.os_error, ConnectionRefusedError
    ):
        return "connection refused"
    return " ".join(str(error).split()) or type(error).__name__
