"""What rides on a request to the scheduler, and on its reply back: ids, priority and story."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from coda_sglang.config import POLICY_NAME
from coda_sglang.engine import patches
from coda_sglang.engine.scheduler.hints import with_ids
from coda_sglang.http.client_ids import with_session
from coda_sglang.http.identify import REQUEST_ID, SENDER

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import GenerateReqInput, TokenizedGenerateReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager


def _mark_batch(manager: TokenizerManager, requests: list[TokenizedGenerateReqInput]) -> None:
    """SGLang has logged the request by now, so not even a hash of an id reaches its log."""
    ids, priority = SENDER.get()
    for request in requests:
        if priority is not None:
            request.priority = priority
        elif request.priority is None and manager.enable_priority_scheduling:
            # SGLang would put it behind every request that has a priority, however low.
            request.priority = 0
        if hasattr(request, "kv_hints"):
            # Dynamo hands a session's id to `Engine`, which has no headers.
            known = ids if ids.session else with_session(ids, request.session_id)
            request.kv_hints = with_ids(request.kv_hints, known)


def _mark_one(manager: TokenizerManager, request: TokenizedGenerateReqInput) -> None:
    _mark_batch(manager, [request])


def _name(_manager: TokenizerManager, obj: GenerateReqInput, *_: object, **__: object) -> None:
    if obj.rid is None:
        obj.rid = REQUEST_ID.get()


def _add_story(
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
        state.coda_story = next(
            filter(None, extra[POLICY_NAME][index]), getattr(state, "coda_story", None)
        )
        if state.coda_story is not None:
            meta_info[POLICY_NAME] = state.coda_story
    others = {key: values for key, values in extra.items() if key != POLICY_NAME}
    stock(manager, meta_info, state, others, index, *more, **named)


def install() -> None:
    patches.install(
        {
            patches.IDS_ONE: _mark_one,
            patches.IDS_BATCH: _mark_batch,
            patches.NAME: _name,
            patches.META: _add_story,
        }
    )
