"""Hands a request's ids and priority from the HTTP server to the router and the scheduler."""

from __future__ import annotations

from typing import Any

from coda_sglang.engine import patches
from coda_sglang.engine.scheduler.hints import with_ids
from coda_sglang.http.identify import SENDER


def _mark_batch(_manager: Any, requests: list[Any]) -> None:
    """SGLang has logged the request by now, so not even a hash of an id reaches its log."""
    ids, priority = SENDER.get()
    for request in requests:
        if priority is not None:
            request.priority = priority
        if hasattr(request, "kv_hints"):
            request.kv_hints = with_ids(request.kv_hints, ids)


def _mark_one(manager: Any, request: Any) -> None:
    _mark_batch(manager, [request])


def install() -> None:
    patches.install({patches.IDS_ONE: _mark_one, patches.IDS_BATCH: _mark_batch})
