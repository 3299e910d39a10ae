"""The queue and session routes and their JSON bodies, for both a server and a fleet."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated

import msgspec
from starlette.responses import JSONResponse

from coda_sglang.http.client_ids import MAX_ID_CHARS, hash_of, label_of
from coda_sglang.http.gate import error_response

QUEUE_ROUTE, SESSIONS_ROUTE = "/coda/queue", "/coda/sessions/"
# Every agent's status line may poll, and a listing takes time from the schedulers' loops.
_CACHE_S = 1.0
_Name = Annotated[str, msgspec.Meta(pattern=r"\S", max_length=MAX_ID_CHARS)]
_Priority = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Waiting(msgspec.Struct, kw_only=True):
    dp_rank: int
    # The position in the worker's queue, from 1.
    place: int
    rid: str
    session: str | None
    user: str | None
    user_name: str | None
    waited_ms: int
    # The forecast of the remaining wait. None while Coda is not ordering the requests.
    expected_wait_ms: int | None
    reason: str
    prompt_tokens: int
    priority: int
    is_admitted: bool
    task_ms: int


class UserPriority(msgspec.Struct, frozen=True):
    user: str
    user_name: str | None
    priority: int


class Listing(msgspec.Struct):
    waiting: list[Waiting]
    running_sessions: list[str]
    priorities: list[UserPriority]
    # Why Coda is not ordering the requests, if it is not.
    reason_off: str | None


class Action(msgspec.Struct, forbid_unknown_fields=True):
    """Admits a session, user or request, or sets a user's standing priority (None removes it)."""

    admit: _Name | None = None
    user: _Name | None = None
    priority: _Priority | None = None

    def __post_init__(self) -> None:
        has_one_subject = (self.admit is None) != (self.user is None)
        if not has_one_subject or (self.admit and self.priority is not None):
            raise ValueError("Give either admit, or user and priority")

    @property
    def why_no_effect(self) -> str:
        if self.admit is not None:
            return "No waiting request has this session, user or request id."
        if self.priority is None:
            return "This user has no standing priority."
        return "Too many users have a standing priority. Remove some first."


def merged(listings: Sequence[Listing]) -> Listing:
    waiting = [entry for listing in listings for entry in listing.waiting]
    return Listing(
        sorted(waiting, key=lambda entry: (entry.dp_rank, entry.place)),
        [session for listing in listings for session in listing.running_sessions],
        list(dict.fromkeys(entry for listing in listings for entry in listing.priorities)),
        next((listing.reason_off for listing in listings if listing.reason_off), None),
    )


@dataclass
class QueueRoutes:
    read: Callable[[], Awaitable[Listing]]
    # Applies an action, and returns whether it had an effect on any worker.
    act: Callable[[Action], Awaitable[bool]]
    _cached: tuple[float, Listing] | None = None

    async def listing(self) -> JSONResponse:
        return JSONResponse(msgspec.to_builtins(await self.read()))

    async def action(self, body: bytes) -> JSONResponse:
        try:
            action = msgspec.json.decode(body, type=Action)
        except (msgspec.DecodeError, UnicodeError) as error:
            return error_response(HTTPStatus.BAD_REQUEST, f"{error}.")
        if reason := (await self.read()).reason_off:
            return error_response(HTTPStatus.CONFLICT, f"Coda cannot change the order: {reason}.")
        if not await self.act(action):
            return error_response(HTTPStatus.CONFLICT, action.why_no_effect)
        return await self.listing()

    async def session(self, session_id: str) -> JSONResponse:
        """Returns one session's state. Of other sessions it reveals only how many are ahead."""
        listing, label = await self._cached_listing(), label_of(hash_of(session_id))
        # A session's sub-agents may have several requests waiting at once.
        own = [entry for entry in listing.waiting if entry.session == label]
        if not own:
            state = "running" if label in listing.running_sessions else "idle"
            return JSONResponse({"state": state})
        oldest = max(own, key=lambda entry: entry.waited_ms)
        wait = {key: getattr(oldest, key) for key in ("waited_ms", "expected_wait_ms", "reason")}
        return JSONResponse({"state": "waiting", "ahead": oldest.place - 1} | wait)

    async def _cached_listing(self) -> Listing:
        if self._cached is None or time.monotonic() - self._cached[0] >= _CACHE_S:
            # During the refresh, other callers get the old listing and do not ask the schedulers.
            self._cached = self._cached and (time.monotonic(), self._cached[1])
            listing = await self.read()
            self._cached = time.monotonic(), listing
        return self._cached[1]
