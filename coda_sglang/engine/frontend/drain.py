"""Limits the drain after SIGTERM. Stock SGLang waits for every request, parked or not.

For the first half of the time nothing changes. Then requests that have not started, and any new
ones, get an error that clients retry, since another server can start them at no loss. Replies
that are under way have the second half to end in.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from http import HTTPStatus
from itertools import pairwise

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from coda_sglang.engine import patches
from coda_sglang.engine.frontend.routes import unstarted_rids
from coda_sglang.engine.startup.arguments import config_of
from coda_sglang.http.gate import SHUTTING_DOWN, Gate

_POLL_S = 0.2
Watchdog = Callable[[TokenizerManager], Coroutine[None, None, None]]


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
    # This runs as its own task, so that an unresponsive scheduler cannot delay the shutdown.
    turning_away = asyncio.create_task(_give_up_unstarted(manager))
    try:
        await asyncio.sleep(drain_s / 2)
        while True:
            _give_up(manager, list(manager.rid_to_state))
            await asyncio.sleep(_POLL_S)
    finally:
        turning_away.cancel()


async def _give_up_unstarted(manager: TokenizerManager) -> None:
    """Asks the schedulers, since this process sees an unstreamed reply only every 50 tokens."""
    while True:
        _give_up(manager, await unstarted_rids(manager))
        await asyncio.sleep(_POLL_S)


def _give_up(manager: TokenizerManager, rids: Iterable[str]) -> None:
    status = HTTPStatus.SERVICE_UNAVAILABLE
    reason = {"type": "abort", "status_code": status, "message": SHUTTING_DOWN}
    open_rids = sorted(rid for rid, state in manager.rid_to_state.items() if not state.finished)
    # SGLang aborts every request whose id begins with the one given, and those sort next to it.
    prefixes = {rid for rid, following in pairwise(open_rids) if following.startswith(rid)}
    for rid in set(open_rids).intersection(rids):
        if rid not in prefixes:
            manager.abort_request(rid)
        # An abort alone would look to the client like a reply that had ended.
        manager._handle_abort_req(AbortReq(rid=rid, finished_reason=reason))
