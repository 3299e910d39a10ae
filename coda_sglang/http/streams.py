"""The routes that generate text, and the form in which each one's clients expect an error."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

_MAX_MESSAGE_CHARS = 300
ANTHROPIC_ROUTE, CHAT_ROUTE = "/v1/messages", "/v1/chat/completions"
RESPONSES_ROUTE = "/v1/responses"
GENERATION_ROUTES = frozenset(
    {"/generate", CHAT_ROUTE, "/v1/completions", RESPONSES_ROUTE, ANTHROPIC_ROUTE}
)

T = TypeVar("T")


class _Error(msgspec.Struct):
    type: str | None = None
    error: _Error | None = None


def parse_json(data: Any, kind: type[T], default: T, *, strict: bool = True) -> T:
    """Returns `default` if `data` is not JSON of this type."""
    try:
        return msgspec.json.decode(data, type=kind, strict=strict)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return default


def generation_route(scope: Mapping[str, Any]) -> str | None:
    route: str = scope.get("path", "").removeprefix(scope.get("root_path", ""))
    return route if scope["type"] == "http" and route in GENERATION_ROUTES else None


def error_body(route: str, status: int, message: str, kind: str | None = None) -> dict[str, Any]:
    kind = kind or ("api_error" if status >= 500 else "invalid_request_error")
    if route == ANTHROPIC_ROUTE:
        return {"type": "error", "error": {"type": kind, "message": message}}
    return {"error": {"message": message, "type": kind, "code": int(status)}}


def too_busy(cause: str) -> str:
    return f"The server is too busy. {cause} Try again in a little while."


def error_event(route: str, body: dict[str, Any]) -> bytes:
    """Returns the event that ends a stream with an error, once its status line has been sent."""
    if route == RESPONSES_ROUTE:
        # This protocol has the fields at the top level. The OpenAI SDK raises on the nested ones.
        error = body["error"]
        body = body | {"type": "error", "code": str(error["code"]), "message": error["message"]}
        body |= {"param": None, "sequence_number": 0}
    data = b"data: " + msgspec.json.encode(body) + b"\n\n"
    has_named_events = route in (ANTHROPIC_ROUTE, RESPONSES_ROUTE)
    return b"event: error\n" + data if has_named_events else data + b"data: [DONE]\n\n"


def error_type(body: bytes) -> str | None:
    """Returns an error body's `type`, by which clients decide whether to retry."""
    found = parse_json(body, _Error, _Error())
    return (found.error or found).type


def error_message(body: bytes) -> str:
    """Returns one short line from an error body, in any shape that SGLang and proxies use."""
    found = parse_json(body, object, body.decode(errors="replace"))
    for key in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return one_line(str(found))


def one_line(text: str) -> str:
    return " ".join(text.split())[:_MAX_MESSAGE_CHARS]
