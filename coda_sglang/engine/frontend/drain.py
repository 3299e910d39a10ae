"""Makes the drain after SIGTERM end in time. SGLang alone waits for every request, parked or not.

For the first half of the time nothing changes. Then requests that have no token yet, and any new
ones, get an error that clients retry, since another server can start them at no loss. Replies
that are under way have the second half to end in.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import TYPE_CHECKING

from sglang.srt.managers.io_struct import AbortReq

from coda_sglang.engine import patches
from coda_sglang.engine.startup.arguments import config_of
from coda_sglang.http.gate import SHUTTING_DOWN, Gate

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_POLL_S = 0.2
Watchdog = Callable[["TokenizerManager"], Coroutine[None, None, None]]


def install() -> None:
    patches.install({patches.DRAIN: _watch})


async def _watch(stock: Watchdog, manager: TokenizerManager) -> None:
    limit = asyncio.create_task(_limit(manager, config_of(manager.server_args).drain_s))
    try:
        await stock(manager)
    finally:
        limit.cancel()


async def _limit(manager: TokenizerManager, drain_s: float) -> None:
    while not manager.gracefully_exit:
        await asyncio.sleep(_POLL_S)
    await asyncio.sleep(drain_s / 2)
    Gate.is_shut = True
    clock = asyncio.get_running_loop().time
    deadline_s = clock() + drain_s / 2
    while True:
        for rid, state in list(manager.rid_to_state.items()):
            if not state.finished and (clock() >= deadline_s or not state.output_ids):
                _give_up(manager, rid)
        await asyncio.sleep(_POLL_S)


def _give_up(manager: TokenizerManager, rid: str) -> None:
    """An abort alone would look to the client like a reply that had ended."""
    manager.abort_request(rid)
    status = HTTPStatus.SERVICE_UNAVAILABLE
    reason = {"type": "abort", "status_code": status, "message": SHUTTING_DOWN}
    manager._handle_abort_req(AbortReq(rid=rid, finished_reason=reason))
