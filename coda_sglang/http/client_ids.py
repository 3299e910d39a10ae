"""Reads the ids and the priority that agents and gateways send with a request."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec

from coda_sglang.http.speaker import task_of
from coda_sglang.http.streams import parse_json
from coda_sglang.policy.sessions.ids import ClientIds

PRIORITY_HEADER, MAX_WAIT_HEADER = "x-coda-priority", "x-coda-max-expected-wait-s"
# The headers in which Claude Code, Codex and opencode send a session id.
_SESSION_HEADERS = (
    "x-claude-code-session-id",
    "thread-id",
    "session-id",
    "x-session-id",
    "x-opencode-session-id",
    "x-session-affinity",
)
MAX_ID_CHARS = 1024
_PRIORITIES = range(-(2**63), 2**63)
# The format of `user_id` in older releases of Claude Code. Newer ones send JSON.
_OLD_CLAUDE_ID = re.compile(
    r"user_(?P<device_id>\w+?)_account_(?P<account_uuid>.*)_session_(?P<session_id>.+)"
)


class Sender(NamedTuple):
    ids: ClientIds = ClientIds()
    priority: int | None = None
    # The value of the user header. It is used only in the queue listing.
    user_name: str | None = None
    # The longest forecast wait that the client accepts. 0 accepts any.
    max_wait_s: float | None = None


class _Body(msgspec.Struct):
    """SGLang validates these fields. Here, a value of the wrong type is ignored."""

    user: Any = None
    prompt_cache_key: Any = None
    metadata: Any = None
    priority: Any = None


def header_priority(headers: Mapping[str, str]) -> int | None:
    text = headers.get(PRIORITY_HEADER, "").strip()
    if not text:
        return None
    if not re.fullmatch(r"[+-]?[0-9]{1,19}", text) or int(text) not in _PRIORITIES:
        raise ValueError(f"The {PRIORITY_HEADER} header must be a whole number of 64 bits.")
    return int(text)


def header_max_wait_s(headers: Mapping[str, str]) -> float | None:
    text = headers.get(MAX_WAIT_HEADER, "").strip()
    if text and not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,12})?", text):
        raise ValueError(f"The {MAX_WAIT_HEADER} header must be a number of seconds, such as 60.")
    return float(text) if text else None


def sender_of(headers: Mapping[str, str], body: bytes, user_header: str | None) -> Sender:
    """Headers override the body, so that a gateway's ids override the client's."""
    fields = parse_json(body, _Body, _Body())
    user_id = fields.metadata.get("user_id") if isinstance(fields.metadata, dict) else None
    claude = _claude_ids(user_id)
    session = _first_id(*map(headers.get, _SESSION_HEADERS), claude.get("session_id"))
    task, speaker = task_of(headers, body, has_session_id=session is not None)
    user_name = _text_of(headers.get(user_header, "")) if user_header else ""
    claude_user = claude.get("account_uuid"), claude.get("device_id")
    user = _first_id(user_name, fields.user, *claude_user, user_id)
    priority = fields.priority if type(fields.priority) is int else None
    with contextlib.suppress(ValueError):
        priority = given if (given := header_priority(headers)) is not None else priority
    # SGLang refuses a body's priority that is out of range, but only on the routes that read it.
    is_usable = priority is not None and priority in _PRIORITIES
    # A gateway may send one cache key for all, or a new one each time, so it is no session id.
    user = user or session or _first_id(fields.prompt_cache_key)
    ids = ClientIds(session, user, _first_id(task), speaker and int(speaker))
    return Sender(ids, priority if is_usable else None, user_name if _is_id(user_name) else None)


def with_session(ids: ClientIds, name: object) -> ClientIds:
    return ids._replace(session=_first_id(name), user=ids.user or _first_id(name))


def _claude_ids(user_id: object) -> dict[str, Any]:
    if not _is_id(user_id):
        return {}
    old = _OLD_CLAUDE_ID.fullmatch(str(user_id))
    return old.groupdict() if old else parse_json(user_id, dict[str, Any], {})


def _is_id(value: object) -> bool:
    return isinstance(value, str) and len(value) <= MAX_ID_CHARS and bool(value.strip())


def _text_of(header: str) -> str:
    """Starlette reads a header as Latin-1, and gateways write names in UTF-8."""
    return header.encode("latin-1", "replace").decode(errors="backslashreplace").strip()


def _first_id(*values: Any) -> int | None:
    return next((hash_of(value) for value in values if _is_id(value)), None)


def hash_of(text: str) -> int:
    return int.from_bytes(blake2b(text.strip().encode(errors="replace"), digest_size=7).digest())


def label_of(hashed: int) -> str:
    """Returns the form in which a hashed id is shown to an operator."""
    return f"{hashed:014x}"


def parse_id(text: str) -> int:
    """Returns the hash for an id, given either as its client sends it or as its label."""
    return int(text, 16) if re.fullmatch(r"[0-9a-f]{14}", text) else hash_of(text)
