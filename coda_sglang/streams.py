"""The routes that generate text, and the form in which each one's clients expect an error."""

from __future__ import annotations

from typing import Any

import msgspec

ANTHROPIC_ROUTE = "/v1/messages"
GENERATION_ROUTES = frozenset(
    {"/generate", "/v1/chat/completions", "/v1/completions", "/v1/responses", ANTHROPIC_ROUTE}
)


def error_body(route: str, status: int, message: str) -> dict[str, Any]:
    kind = "api_error" if status >= 500 else "invalid_request_error"
    if route == ANTHROPIC_ROUTE:
        return {"type": "error", "error": {"type": kind, "message": message}}
    return {"error": {"message": message, "type": kind, "code": int(status)}}


def error_event(route: str, body: dict[str, Any]) -> bytes:
    """Ends a stream whose status line has already been sent."""
    data = b"data: " + msgspec.json.encode(body) + b"\n\n"
    return b"event: error\n" + data if route == ANTHROPIC_ROUTE else data + b"data: [DONE]\n\n"
