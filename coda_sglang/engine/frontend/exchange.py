"""Adds the client's ids and priority to a request, and Coda's request log to its reply."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

from sglang.srt.managers.io_struct import GenerateReqInput, TokenizedGenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from starlette.exceptions import HTTPException

from coda_sglang.config import POLICY_NAME
from coda_sglang.engine import patches
from coda_sglang.engine.scheduler.hints import with_sender
from coda_sglang.http.client_ids import with_session
from coda_sglang.http.identify import REQUEST_ID, SENDER
from coda_sglang.http.keep_alive import OUTCOME, Outcome

Outputs = AsyncGenerator[Any, None]


def _mark_batch(manager: TokenizerManager, requests: list[TokenizedGenerateReqInput]) -> None:
    """Adds ids and priorities after SGLang has logged the requests, so its log holds no id."""
    sender = SENDER.get()
    ids, priority = sender.ids, sender.priority
    for request in requests:
        if priority is not None:
            request.priority = priority
        elif request.priority is None and manager.enable_priority_scheduling:
            # SGLang would put this request behind every request that has a priority, however low.
            request.priority = 0
        if hasattr(request, "kv_hints"):
            # Dynamo hands a session's id to `Engine`, which has no headers.
            known = ids if ids.session else with_session(ids, request.session_id)
            request.kv_hints = with_sender(request.kv_hints, sender._replace(ids=known))


def _mark_one(manager: TokenizerManager, request: TokenizedGenerateReqInput) -> None:
    _mark_batch(manager, [request])


def _generate(
    stock: Callable[..., Outputs],
    manager: TokenizerManager,
    obj: GenerateReqInput,
    *more: object,
    **named: object,
) -> Outputs:
    if obj.rid is None:
        obj.rid = REQUEST_ID.get()
    outputs, outcome = stock(manager, obj, *more, **named), OUTCOME.get()
    return outputs if outcome is None else _watched(outputs, outcome)


async def _watched(outputs: Outputs, outcome: Outcome) -> Outputs:
    """Records a refusal's true status, which some routes would report as HTTP 200 or 400."""
    try:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                if not outcome.is_known:
                    meta_info = output.get("meta_info", {}) if isinstance(output, dict) else {}
                    ending = meta_info.get("finish_reason") or {}
                    outcome.note(ending.get("status_code"), ending.get("message"))
                yield output
    except HTTPException as error:
        outcome.note(error.status_code, error.detail)
        raise


def _add_request_log(
    stock: Any,
    manager: TokenizerManager,
    meta_info: Any,
    state: Any,
    extra: Any,
    index: int,
    *more: object,
    **named: object,
) -> None:
    if POLICY_NAME in extra:
        state.coda_log = next(
            filter(None, extra[POLICY_NAME][index]), getattr(state, "coda_log", None)
        )
        if state.coda_log is not None:
            meta_info[POLICY_NAME] = state.coda_log
    others = {key: values for key, values in extra.items() if key != POLICY_NAME}
    stock(manager, meta_info, state, others, index, *more, **named)


def install() -> None:
    patches.install(
        {
            patches.SEND_ONE: _mark_one,
            patches.SEND_BATCH: _mark_batch,
            patches.GENERATE: _generate,
            patches.META: _add_request_log,
        }
    )
