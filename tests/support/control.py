"""Overload control for a worker whose step takes 10 ms, and 5 ms more for each usual request.

A usual request has 50,000 tokens, and takes 5 s to compute. The device holds 6, the cache 10.
"""

import itertools
import math
from types import SimpleNamespace

from coda_sglang.policy.admission.candidate import State
from coda_sglang.policy.admission.control import Control
from coda_sglang.policy.admission.door import Door
from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.admission.rules import Rules, Target
from coda_sglang.policy.admission.traffic import Demand, Traffic
from coda_sglang.policy.sessions.table import SessionTable
from tests.support.candidates import candidate

CONTEXT, BLOCK, NOW_MS, BOUND_MS = 50_000, 1_000, 1e6, 240_000
DECODE = SimpleNamespace(step_ms=lambda requests, tokens, longest: 10 + tokens / 10_000)
TARGET = Target(base_ms=5_000, ms_per_prompt_token=0.1, token_ms=30)
NO_TARGET = TARGET._replace(token_ms=0)
ORDER = TieredAging(5_000, 20_000, task_unit_ms=5_000)
_arrivals, _blocks = itertools.count(), itertools.count(10**6)


def request(age_s=0, context=CONTEXT, shared=0, **fields):
    """Its first `shared` tokens are those of the one system prompt."""
    blocks = [*range(shared // BLOCK), *itertools.islice(_blocks, (context - shared) // BLOCK)]
    ready_ms = NOW_MS - age_s * 1e3
    return candidate(ready_ms, next(_arrivals), context_tokens=context, blocks=blocks, **fields)


def cold(age_s=0, context=CONTEXT, **fields):
    return request(age_s, context, **{"missing_tokens": context, "cost_ms": context / 10} | fields)


def reply(slack_s=100, **fields):
    """The prompt is allowed 10 s, and its 100 tokens 3 s."""
    return request(13 - slack_s, output_tokens=100, admitted_ms=0, state=State.RUNNING, **fields)


def replies(count, **fields):
    return [reply(**fields) for _ in range(count)]


def worker(continues=True, has_store=False, decode=DECODE, device=6 * CONTEXT, **rules):
    traffic = Traffic(decode, device_tokens=device, request_slots=256)
    traffic.observe_arrival(CONTEXT, continues)
    traffic.observe_start(request(is_continuation=continues).facts)
    sessions, capacity = SessionTable(BLOCK * 16_384), Demand(math.inf, 10 * CONTEXT)
    door = Door(traffic, sessions, capacity, lambda tokens: tokens / 10, has_store)
    return Control(Rules(TARGET, BOUND_MS, budget=0.1)._replace(**rules), door)


def review(control, line, running=(), later_s=0):
    """The names of the states that the requests would get."""
    now_ms = NOW_MS + later_s * 1e3
    control.due(line, running, now_ms)
    states = control.review(line, ORDER, running, line, now_ms)
    return [states[waiting].name for waiting in line]
