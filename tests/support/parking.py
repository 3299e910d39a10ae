"""Overload control for a worker whose step takes 10 ms, and 5 ms more for each usual request.

A usual request has 50,000 tokens, and takes 5 s to compute. The cache holds ten.
"""

import itertools
import math
from types import SimpleNamespace

from coda_sglang.policy.admission.state import State
from coda_sglang.policy.overload.control import Moment
from coda_sglang.policy.overload.door import Door
from coda_sglang.policy.overload.gauge import Gauge
from coda_sglang.policy.overload.parking import Parking
from coda_sglang.policy.overload.rules import Rules
from coda_sglang.policy.overload.target import Target
from coda_sglang.policy.overload.traffic import Demand, Traffic
from coda_sglang.policy.sessions.table import SessionTable
from tests.support.candidates import candidate

CONTEXT, NOW_MS, BOUND_MS = 50_000, 1e6, 240_000
DECODE = SimpleNamespace(step_ms=lambda requests, tokens: 10 + tokens / 10_000)
TARGET = Target(base_ms=5_000, ms_per_prompt_token=0.1, token_ms=30)
RULES = Rules(TARGET, BOUND_MS, budget=0.1)
_arrivals = itertools.count()


def request(age_s=0, context=CONTEXT, **fields):
    return candidate(NOW_MS - age_s * 1e3, next(_arrivals), context_tokens=context, **fields)


def cold(age_s=0, context=CONTEXT, **fields):
    return request(age_s, context, missing_tokens=context, cost_ms=context / 10, **fields)


def reply(slack_s=100, **fields):
    """The prompt is allowed 10 s, and its 100 tokens 3 s."""
    return request(13 - slack_s, output_tokens=100, admitted_ms=0, state=State.RUNNING, **fields)


def worker(continues=True, cache=10 * CONTEXT, has_store=False, reply_tokens=150, **rules):
    traffic = Traffic(DECODE, device_tokens=300_000, request_slots=256)
    traffic.observe_arrival(CONTEXT, continues)
    traffic.observe_start(request(is_continuation=continues).facts, 0)
    traffic.observe_reply(reply_tokens)
    gauge, capacity = Gauge(traffic), Demand(math.inf, cache)
    door = Door(gauge, SessionTable(10**8), capacity, lambda tokens: tokens / 10, not has_store)
    return Parking(RULES._replace(**rules), door, lambda _: (0.0, 0.0))


def review(parking, waiting, running=(), later_s=0):
    """Applies the decision, and returns the states' names."""
    for reviewed, state in parking.review(running, waiting, NOW_MS + later_s * 1e3).items():
        reviewed.state = state
    return [reviewed.state.name for reviewed in waiting]


def hold(parking, requests, seconds):
    """That many residents have been present for that long."""
    present = [request() for _ in range(requests)]
    for second in range(-seconds, 1):
        parking.review([], present, NOW_MS + second * 1e3)
    return parking


def affords(parking, waiting, running, others=(), paused_ms=0):
    moment = Moment(NOW_MS, decoded_ms=NOW_MS - paused_ms, prefilled_ms=NOW_MS)
    return parking.affords(running, [waiting, *others], moment)(waiting, ())
