import math
from array import array
from types import SimpleNamespace

import pytest

from coda_sglang.policy.admission.fetch import Fetch, Stage
from tests.support.control import (
    CONTEXT,
    NO_TARGET,
    NOW_MS,
    cold,
    replies,
    request,
    review,
    worker,
)


def roomy(**options):
    """Only the door can hold a request, and the budget is spent only on due requests."""
    return worker(**{"budget": 1, "target": NO_TARGET, "device": 10**8} | options)


def with_idle(control, count, away_s):
    sessions = control.door.sessions
    for number in range(count):
        sessions.idle.observe("bash", 5_000)
        session = sessions.arrive(array("q", [number] * CONTEXT), None, 0).session
        sessions.leave(session, array("q"), "bash", NOW_MS - away_s * 1e3)
    return control


WHO_ENTERS = {
    "room in the cache": (roomy(), 8, cold(), True),
    "no room to grow": (roomy(), 9, cold(), False),
    "a cache full of sessions due back": (with_idle(roomy(), 9, 2), 1, cold(), False),
    "a cache full of sessions long gone": (with_idle(roomy(), 9, 600), 1, cold(), True),
    "a full cache, but nothing to do": (with_idle(roomy(), 10, 2), 0, cold(), True),
    "a resident": (roomy(), 20, request(), True),
    "a loss of one request": (roomy(), 20, request(missing_tokens=1_000), True),
    "a loss of more": (roomy(), 20, request(missing_tokens=5_000), False),
    "a paused reply": (roomy(), 20, cold(admitted_ms=0), True),
    "a store": (roomy(has_store=True), 20, cold(), True),
    "one-shot traffic": (roomy(continues=False), 20, cold(), True),
    "only lower priorities inside": (roomy(), 20, cold(priority=1), True),
    "a call that has gone out": (roomy(), 20, cold(fetch=Fetch(stage=Stage.CALLED)), True),
    "budget to spare": (roomy(budget=0.1), 20, cold(), True),
    "budget, but no target and no bound": (roomy(budget=0.1, bound_ms=math.inf), 20, cold(), False),
}


@pytest.mark.parametrize(
    ("control", "running", "waiting", "enters"), WHO_ENTERS.values(), ids=WHO_ENTERS
)
def test_who_enters(control, running, waiting, enters):
    assert review(control, [waiting], replies(running)) == ["QUEUED" if enters else "NEXT"]


def test_a_step_near_the_target_does_not_shut_the_door():
    slow = SimpleNamespace(step_ms=lambda requests, tokens, longest: 29)
    newcomers = [cold(context=5_000) for _ in range(20)]
    assert set(review(worker(decode=slow, budget=1), newcomers, replies(2))) == {"QUEUED"}


@pytest.mark.parametrize(("least_shared", "state"), [(0, "NEXT"), (20_000, "QUEUED")])
def test_a_system_prompt_takes_room_once_wherever_sessions_part_from_it(least_shared, state):
    running = [replies(1, shared=least_shared + 1_000 * n)[0] for n in range(14)]
    assert review(roomy(), [cold(shared=least_shared)], running) == [state]


def test_a_prefill_server_is_not_idle_between_its_residents_requests():
    control, waiting = with_idle(roomy(idle_after_ms=2_000), 10, 1), [cold()]
    assert review(control, waiting, replies(1)) == ["NEXT"]
    assert review(control, waiting, later_s=1) == ["NEXT"]
    assert review(control, waiting, later_s=2) == ["QUEUED"]


def test_only_residents_pass_a_cold_request_that_is_held():
    queue = [cold(context=4 * CONTEXT), cold(task_ms=1e5), request(task_ms=1e6)]
    assert review(roomy(), queue, replies(5)) == ["NEXT", "PARKED", "QUEUED"]


@pytest.mark.parametrize(("age_s", "first"), [(100, "new"), (300, "cheap")])
def test_the_door_goes_by_task_until_it_misses_the_bound_and_then_by_cost(age_s, first):
    control, running = worker(target=NO_TARGET, device=10**8), replies(20)
    control.due(parked_past_the_bound(10), running, NOW_MS)
    queue = {"new": cold(), "cheap": cold(age_s, 9_000, task_ms=1e6, was_parked=True)}
    states = dict(zip(review(control, list(queue.values()), running), queue, strict=True))
    assert states["NEXT"] == first


def parked_past_the_bound(count, **fields):
    return [cold(900 - place, was_parked=True, **fields) for place in range(count)]


# The budget starts with 50 s, the time to compute the cache.
AT_THE_BOUND = {
    "a firm bound": ({"budget": 1}, {}, 80),
    "prefills": ({}, {}, 10),
    "fetches": ({"has_store": True}, {"fetch_ms": 10_000, "cost_ms": 10_000}, 50),
    "no bound": ({"bound_ms": math.inf}, {}, 0),
}


@pytest.mark.parametrize(("rules", "fields", "due"), AT_THE_BOUND.values(), ids=AT_THE_BOUND)
def test_at_the_bound_the_oldest_go_first_while_the_budget_lasts(rules, fields, due):
    queue = parked_past_the_bound(80, **fields)
    assert worker(**rules).due(queue[::-1], replies(20), NOW_MS) == set(queue[:due])


def test_with_a_store_only_fetches_pass_once_the_budget_is_spent():
    control, queue = roomy(has_store=True, budget=0.1), [cold(fetch_ms=100), cold(task_ms=1e5)]
    assert review(control, queue, replies(20)) == ["QUEUED", "QUEUED"]
    control.due(parked_past_the_bound(10), replies(20), NOW_MS)
    assert review(control, queue, replies(20)) == ["QUEUED", "NEXT"]


@pytest.mark.parametrize(("waiting", "is_cold"), [(1, False), (2, True)])
def test_a_worker_that_can_fill_its_batch_has_no_room_for_one_more_session(waiting, is_cold):
    """Four usual requests take the target. The cache would hold ten."""
    control, newcomer = worker(budget=1), cold()
    review(control, [newcomer, *(request(task_ms=1e6) for _ in range(waiting))], replies(3))
    assert control.door.is_cold(newcomer) == is_cold


def test_a_fetch_that_fails_is_charged_as_the_prefill_that_it_becomes():
    control, queue = worker(has_store=True), parked_past_the_bound(11, fetch_ms=5_000)
    control.due(queue[:10], replies(20), NOW_MS)
    for failed in queue[:10]:
        failed.price = failed.price._replace(fetch_ms=0)
    assert control.due(queue, replies(20), NOW_MS) == set(queue[:10])


@pytest.mark.parametrize(("age_s", "admitted"), [(1, 5), (60, 1)], ids=["clears", "does not"])
def test_while_waits_are_short_the_budget_grows_by_the_targets_slack(age_s, admitted):
    """Steps take half of the target, so 50 s earn 25 s, where the budget earns 5 s."""
    quick = SimpleNamespace(step_ms=lambda requests, tokens, longest: 15)
    control, running = worker(decode=quick, device=10**8), replies(20)
    control.due(parked_past_the_bound(10), running, NOW_MS)
    queue = [cold(age_s - 50) for _ in range(9)]
    assert review(control, queue, running, later_s=50).count("QUEUED") == admitted
