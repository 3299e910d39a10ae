import pytest

from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.admission.plan import Room, Situation
from coda_sglang.policy.admission.state import State
from coda_sglang.policy.overload.preemption import victim
from tests.support.candidates import LOADING
from tests.support.parking import BOUND_MS, CONTEXT, NOW_MS, request

FULL = Situation(NOW_MS, TieredAging(5_000, 20_000), Room(100, 100), 1, 300_000)


def head(age_s=241, **fields):
    return request(age_s, **{"state": State.DUE, "kv_tokens": CONTEXT} | fields)


def running(ran_s=300, **fields):
    return request(admitted_ms=NOW_MS - ran_s * 1e3, **fields)


CASES = {
    "stuck at the bound": (head(), running(), True),
    "within the bound": (head(239), running(), False),
    "never parked": (head(state=State.QUEUED), running(), False),
    "a queue that moves": (head(), running(ran_s=100), False),
    "a reply that was paused before": (head(), running(was_paused=True), False),
    "a reply that frees too little": (head(), running(context=CONTEXT // 2), False),
    "a reply that is mostly shared": (head(), running(shared_tokens=40_000), False),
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
