"""What a request would meet at a worker, in the terms that the worker's admission uses."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from coda_sglang.policy.admission.candidate import Candidate
from coda_sglang.policy.cost import CostModel, Residency
from coda_sglang.policy.overload.target import Target
from coda_sglang.policy.overload.traffic import Demand, Traffic, demand_of

# About a tool call. A worker that has seen only health checks, or nothing, must not take its queue
# for free, or a prompt's samples would all stay with the first.
LEAST_REPLY_TOKENS = 256


class Outlook(msgspec.Struct, frozen=True, kw_only=True):
    costs: CostModel
    target: Target
    has_shared_store: bool = False
    # Who runs or will go before a newcomer, the most that run at once, and the prefill owed.
    present: Demand = Demand()
    capacity: Demand
    queued_ms: float = 0.0
    # A typical request's context and reply, and the worker's time that it takes up.
    context_tokens: float
    reply_tokens: float
    turn_ms: float
    # A decode step now, and what a request and each token of its context add to it.
    token_ms: float
    ms_per_request: float = 0.0
    ms_per_context_token: float = 0.0


class Sent(NamedTuple):
    """What a router has sent a worker since its last outlook."""

    demand: Demand = Demand()
    prefill_ms: float = 0.0


class Forecast(NamedTuple):
    first_token_ms: float
    is_on_time: bool
    has_room: bool
    # Of that, the time to make its KV ready, and the part of this that stops the other replies.
    state_ms: float
    stall_ms: float
    # The time to its end, and the delay that it causes the others.
    total_ms: float


def outlook_of(
    running: Collection[Candidate],
    ahead: Sequence[Candidate],
    traffic: Traffic,
    costs: CostModel,
    target: Target,
    *,
    keeps_pace: bool,
    has_shared_store: bool,
) -> Outlook:
    context = max(1.0, traffic.context_tokens)
    reply_tokens = max(traffic.reply_tokens, LEAST_REPLY_TOKENS)
    full = traffic.full_batch(context)
    capacity = Demand(traffic.request_slots, traffic.device_tokens)
    if keeps_pace and (paced := traffic.requests_within(target.token_ms, context)) < full.requests:
        full = Demand(max(1, paced), max(1, paced) * context)
        capacity = capacity._replace(tokens=full.tokens)
    batch, present = demand_of(running), demand_of([*running, *ahead])
    token_ms = traffic.token_ms(batch)
    return Outlook(
        costs=costs,
        target=target,
        has_shared_store=has_shared_store,
        present=present._replace(tokens=traffic.distinct_tokens(present)),
        capacity=capacity,
        queued_ms=sum(request.price.cost_ms for request in ahead),
        context_tokens=context,
        reply_tokens=reply_tokens,
        turn_ms=reply_tokens * traffic.token_ms(full) / full.requests,
        token_ms=traffic.token_ms(present if present.requests < full.requests else full),
        ms_per_request=traffic.token_ms(batch.plus(0)) - token_ms,
        ms_per_context_token=(traffic.token_ms(batch.plus(context, 0)) - token_ms) / context,
    )


def forecast(outlook: Outlook, sent: Sent, residency: Residency) -> Forecast:
    length, present, capacity = sum(residency[:4]), outlook.present, outlook.capacity
    requests, tokens = sent.demand
    others = present.requests + requests
    too_many = max(
        0.0,
        others + 1 - capacity.requests,
        (present.tokens + tokens + length - capacity.tokens) / outlook.context_tokens,
    )
    turns = min(too_many, others)
    state_ms = outlook.costs.state_ms(residency)
    stall_ms = state_ms - outlook.costs.load(residency.storage_outstanding)
    wait_ms = outlook.queued_ms + sent.prefill_ms + turns * outlook.turn_ms
    first_token_ms = wait_ms + state_ms

    # What those just sent, and then this request, add to a decode step.
    sent_ms = requests * outlook.ms_per_request + tokens * outlook.ms_per_context_token
    own_ms = outlook.ms_per_request + length * outlook.ms_per_context_token
    reply_ms = outlook.reply_tokens * (outlook.token_ms + sent_ms + own_ms)
    delay_ms = (others - turns) * (stall_ms + outlook.reply_tokens * own_ms)
    is_on_time = first_token_ms <= outlook.target.allowance_ms(length, 0)
    total_ms = first_token_ms + reply_ms + delay_ms
    return Forecast(first_token_ms, is_on_time, not turns, state_ms, stall_ms, total_ms)
