"""Carries a prefill server's calls to the decode servers, over SGLang's bootstrap port.

Messages name a request by its *room*: the `bootstrap_room` that the router gives to both servers.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from enum import Enum
from http import HTTPStatus
from typing import NamedTuple, Protocol, TypeVar

import msgspec
import requests
from aiohttp import web

from coda_sglang.engine import patches

T = TypeVar("T")

MOST_MESSAGES = 65_536
_ROUTE = "/coda/calls"
# A long poll returns at the next message, or after this long.
_POLL_S = 1.0
# After this long, a silent reader counts as dead and an HTTP request times out.
_SILENCE_S = 15.0
_RETRY_S = 1.0
# A reader's thread ends when no request has named its prefill server for this long.
_UNUSED_S = 600.0


class PeerMessage(Enum):
    HELD = "held"
    CALLED = "called"
    # The request ended on the prefill server before SGLang could notify the decode server.
    GONE = "gone"
    # The decode server that waited for the request has stopped polling.
    ORPHANED = "orphaned"


PeerMessages = list[tuple[int, PeerMessage]]


class Update(NamedTuple):
    address: str
    # None if that server makes no calls, as a stock one does not.
    messages: PeerMessages | None


class _Poll(msgspec.Struct):
    reader: str
    # The sequence number of the reader's last message, and the rooms that it waits for.
    after: int
    rooms: list[int]


class _BootstrapServer(Protocol):
    app: web.Application


class Board:
    """A numbered log of the latest messages. It runs in the bootstrap server's event loop."""

    def __init__(self) -> None:
        self._messages: deque[tuple[int, PeerMessage]] = deque(maxlen=MOST_MESSAGES)
        # Sequence numbers start from the clock, so a reader's number stays valid after a restart.
        self._last = time.time_ns()
        self._has_more = asyncio.Condition()
        # Each reader's last poll, and when it arrived.
        self._polls: dict[str, tuple[_Poll, float]] = {}

    async def write(self, request: web.Request) -> web.Response:
        await self._add(await _body_of(request, PeerMessages))
        return web.Response()

    async def read(self, request: web.Request) -> web.Response:
        poll, now_s = await _body_of(request, _Poll), time.monotonic()
        self._polls[poll.reader], after = (poll, now_s), poll.after
        dead = [last for last, at_s in self._polls.values() if now_s - at_s > _SILENCE_S]
        for last in dead:
            del self._polls[last.reader]
        await self._add([(room, PeerMessage.ORPHANED) for last in dead for room in last.rooms])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_S), self._has_more:
                await self._has_more.wait_for(lambda: self._last != after)
        count = min(max(0, self._last - after), len(self._messages))
        messages = list(itertools.islice(reversed(self._messages), count))[::-1]
        return web.Response(body=msgspec.json.encode((self._last, messages)))

    async def _add(self, messages: PeerMessages) -> None:
        self._messages.extend(messages)
        self._last += len(messages)
        async with self._has_more:
            self._has_more.notify_all()


async def _body_of(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except msgspec.DecodeError as error:
        raise web.HTTPBadRequest(text=str(error)) from None


def add_routes(_result: None, server: _BootstrapServer) -> None:
    board = Board()
    server.app.router.add_post(_ROUTE, board.write)
    server.app.router.add_post(f"{_ROUTE}/read", board.read)


def install() -> None:
    patches.install({patches.BOARD: add_routes})


class Writer:
    """Posts from a thread, in order, so that a scheduler never waits for the network."""

    def __init__(self, address: str) -> None:
        self._url = f"http://{address}{_ROUTE}"
        self._unsent: queue.SimpleQueue[PeerMessages] = queue.SimpleQueue()
        threading.Thread(target=self._post_all, name="coda-calls", daemon=True).start()

    def send(self, messages: PeerMessages) -> None:
        self._unsent.put(messages)

    def _post_all(self) -> None:
        session = _direct_session()
        while True:
            body = msgspec.json.encode(self._unsent.get())
            while not self._post(session, body):
                time.sleep(_RETRY_S)

    def _post(self, session: requests.Session, body: bytes) -> bool:
        """Any HTTP status counts as delivered: a server with no board has no readers either."""
        try:
            session.post(self._url, body, timeout=_SILENCE_S)
        except requests.RequestException:
            return False
        return True


class Readers:
    """Runs a polling thread for each prefill server that a recent request has named."""

    def __init__(self, deliver: Callable[[Update], None]) -> None:
        self._deliver = deliver
        self._named_s: dict[str, float] = {}
        self._rooms: dict[str, list[int]] = {}
        self._lock = threading.Lock()

    def follow(self, address: str, rooms: list[int]) -> None:
        with self._lock:
            self._rooms[address] = rooms
            is_new, self._named_s[address] = address not in self._named_s, time.monotonic()
        if is_new:
            threading.Thread(target=self._read, args=(address,), daemon=True).start()

    def _read(self, address: str) -> None:
        session, name, after = _direct_session(), uuid.uuid4().hex, 0
        while self._is_in_use(address):
            try:
                poll = msgspec.json.encode(_Poll(name, after, self._rooms.get(address, [])))
                reply = session.post(f"http://{address}{_ROUTE}/read", poll, timeout=_SILENCE_S)
                if reply.status_code != HTTPStatus.NOT_FOUND:
                    after, messages = msgspec.json.decode(
                        reply.content, type=tuple[int, PeerMessages]
                    )
                    self._deliver(Update(address, messages))
                    continue
                self._deliver(Update(address, None))
            except (requests.RequestException, msgspec.DecodeError):
                # The requests keep waiting. If that server has died, SGLang's heartbeat ends them.
                pass
            time.sleep(_RETRY_S)

    def _is_in_use(self, address: str) -> bool:
        with self._lock:
            if time.monotonic() - self._named_s[address] > _UNUSED_S:
                del self._named_s[address], self._rooms[address]
            return address in self._named_s


def _direct_session() -> requests.Session:
    """Returns a session that ignores proxy variables, since its peers are in the deployment."""
    session = requests.Session()
    session.trust_env = False
    return session
