"""Decides which requests fetch KV from storage now, and when a fetch is given up.

SGLang fetches when a request is queued. After a long wait that copy has been evicted, and has
pushed out other KV on its way. So Coda fetches only for requests that are about to start.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from coda_sglang.policy.admission.candidate import C, Candidate
from coda_sglang.policy.admission.fetch import Fetch, Stage
from coda_sglang.policy.cost import CostModel

# KV that keeps being evicted before its request starts is computed in the end.
_MOST_ATTEMPTS = 4
# A fetch is given up once a prefill would have been quicker. But a prefill stalls all other
# requests, so KV that is likely to be in storage is waited for at least this long.
_LEAST_TIMEOUT_MS = 10_000.0


class Store(NamedTuple):
    costs: CostModel
    # The host memory that KV may take up between its fetch and its use.
    room_tokens: float
    # SGLang fetches nothing smaller.
    least_tokens: int
    is_busy: bool
    # When a fetch last delivered any KV.
    delivered_ms: float


def plan_fetches(ordered: Iterable[C], store: Store, now_ms: float) -> dict[C, Fetch]:
    """Returns each request's next fetch state. Fetches begin in order while the host has room."""
    fetches, room_tokens = {}, store.room_tokens
    for request in ordered:
        fetches[request] = _advance(request, store, room_tokens >= 0, now_ms)
        room_tokens -= request.price.kv_tokens - request.price.prefill_tokens
    return fetches


def may_cut_short(request: Candidate, now_ms: float) -> bool:
    """Whether SGLang's prefetch policy may cut the request's fetch short.

    SGLang would have begun the fetch on arrival, so it first runs for as long as Coda delayed it.
    """
    began_ms = request.fetch.began_ms
    return now_ms - began_ms >= began_ms - request.facts.ready_ms


def _advance(request: Candidate, store: Store, has_room: bool, now_ms: float) -> Fetch:
    fetch, matched = request.fetch, request.price.matched
    held = matched.cached
    if fetch.stage is Stage.GIVEN_UP:
        return fetch
    wait_began_ms = min(fetch.wait_began_ms, now_ms)
    if fetch.stage is not Stage.LOADING:
        is_missing = (
            matched.uncached >= store.least_tokens
            and held + store.least_tokens <= fetch.cached_after
            and fetch.attempts < _MOST_ATTEMPTS
        )
        # SGLang tries a fetch again by itself if it found nothing, or had no host memory.
        if request.price.is_loading or (is_missing and has_room and not store.is_busy):
            return fetch._replace(
                stage=Stage.LOADING,
                attempts=fetch.attempts + (not request.price.is_loading),
                wait_began_ms=wait_began_ms,
                began_ms=now_ms,
                cached_before=held,
            )
        if not (is_missing and has_room):
            stage = Stage.NO_ROOM if is_missing else Stage.NONE
            return fetch._replace(stage=stage, wait_began_ms=math.inf)
        fetch = fetch._replace(stage=Stage.STORE_BUSY, wait_began_ms=wait_began_ms)
    is_likely_stored = fetch.expected_tokens or fetch.attempts
    prefill_ms = store.costs.prefill_ms(matched.uncached, held)
    timeout_ms = max(prefill_ms, _LEAST_TIMEOUT_MS if is_likely_stored else 0.0)
    # Fetches are served one by one, so the timeout restarts whenever storage delivers any KV.
    silent_ms = now_ms - max(fetch.wait_began_ms, store.delivered_ms)
    return Fetch(stage=Stage.GIVEN_UP) if silent_ms > timeout_ms else fetch
