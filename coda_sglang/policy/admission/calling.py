"""When a prefill server calls a request, so that the decode server reserves memory for it."""

from __future__ import annotations

from collections.abc import Iterable

from coda_sglang.policy.admission.candidate import C
from coda_sglang.policy.admission.fetch import Stage

# A decode server answers a call within a step or two. So calling this much prefill time ahead keeps
# the device busy, and a call that is unanswered for this long means that the server is full.
_LEAD_MS = 1_000.0


def to_call(ordered: Iterable[C], chunked_ms: float, chunk_tokens: float, now_ms: float) -> list[C]:
    """Returns the requests with little prefill ahead of them. A rider counts only other riders."""
    calls, all_ms, riders_ms = [], chunked_ms, 0.0
    for request in ordered:
        fetch, price = request.fetch, request.price
        can_ride = price.prefill_tokens <= chunk_tokens
        if fetch.stage is Stage.CALLED and now_ms - fetch.began_ms > _LEAD_MS:
            continue
        if fetch.stage is Stage.UNCALLED and (riders_ms if can_ride else all_ms) < _LEAD_MS:
            calls.append(request)
        all_ms += price.cost_ms
        riders_ms += price.cost_ms * can_ride
    return calls
