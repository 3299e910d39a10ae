import random
from functools import partial

import pytest

from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.admission.plan import Room, Situation, choose
from coda_sglang.policy.admission.preemption import victim
from tests.support.candidates import LOADING
from tests.support.control import BOUND_MS, CONTEXT, NOW_MS, request

FULL = Situation(NOW_MS, TieredAging(5_000, 20_000), Room(100, 100), 1, 300_000)


def head(age_s=241, **fields):
    return request(age_s, **{"was_parked": True, "is_due": True, "kv_tokens": CONTEXT} | fields)


def running(ran_s=300, **fields):
    return request(admitted_ms=NOW_MS - ran_s * 1e3, **fields)


CASES = {
    "stuck at the bound": (head(), running(), True),
    "not yet due": (head(is_due=False), running(), False),
    "a queue that moves": (head(), running(ran_s=100), False),
    "a reply that was paused before": (head(), running(was_paused=True), False),
    "a reply that frees too little": (head(), running(context=CONTEXT // 2), False),
    "a reply that is mostly shared": (head(shared=40_000), running(shared=40_000), False),
    "a reply of a higher priority": (head(), running(priority=1), False),
    "a wait for a fetch": (head(fetch=LOADING), running(), False),
    "no lack of room": (head(kv_tokens=10), running(), False),
}


@pytest.mark.parametrize(("waiting", "reply", "is_paused"), CASES.values(), ids=CASES)
def test_when_a_reply_is_paused(waiting, reply, is_paused):
    assert (victim(FULL, [waiting], [reply], BOUND_MS) is reply) == is_paused


def test_no_reply_is_paused_for_a_request_that_waits_for_an_adapter():
    waiting = [head()]
    assert victim(FULL._replace(without_adapter=waiting), waiting, [running()], BOUND_MS) is None


def test_the_longest_running_reply_gives_up_its_slot():
    roomy, replies = (
        FULL._replace(room=Room(10**6, 10**6), free_slots=0),
        [running(300), running(400)],
    )
    assert victim(roomy, [head()], replies, BOUND_MS) is replies[1]


def test_a_preemption_always_lets_someone_start():
    paused = 0
    for rng in map(random.Random, range(2_000)):
        shared, context = rng.choice([0, 9_000]), partial(rng.randrange, 10_000, 50_000, 1_000)
        replies = [running(rng.uniform(0, 500), context=context(), shared=shared) for _ in "abc"]
        waiting = [head(rng.uniform(200, 300), context=context(), shared=shared) for _ in "ab"]
        for candidate in waiting:
            needed = rng.randint(1, candidate.facts.context_tokens - shared)
            candidate.price = candidate.price._replace(kv_tokens=needed)
        free = rng.randint(0, 20_000)
        full = FULL._replace(
            room=Room(free, free), reserves_for_overdue=True, free_slots=rng.randrange(5)
        )
        if chosen := victim(full, waiting, replies, BOUND_MS):
            free += chosen.facts.context_tokens - shared
            assert choose(full._replace(room=Room(free, free)), waiting, waiting, []).picks
            paused += 1
    assert paused > 200
