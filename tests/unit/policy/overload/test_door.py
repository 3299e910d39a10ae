import math
from array import array

import pytest

from coda_sglang.policy.admission.fetch import Fetch, Stage
from coda_sglang.policy.admission.state import State
from tests.support.parking import CONTEXT, NOW_MS, affords, cold, reply, request, review, worker

FIRM, NO_TARGET = {"budget": 1}, {"target": worker().rules.target._replace(token_ms=0)}
CALLED = Fetch(stage=Stage.CALLED)


def replies(count, **fields):
    return [reply(**fields) for _ in range(count)]


def with_idle(parking, count, away_s):
    sessions = parking.door.sessions
    for number in range(count):
        sessions.idle.observe("bash", 5_000)
        session = sessions.arrive(array("q", [number] * CONTEXT), None, 0).session
        session.shared_tokens = 0
        sessions.leave(session, array("q"), "bash", NOW_MS - away_s * 1e3)
    return parking


WHO_ENTERS = {
    "room in the cache and the batch": (worker(**FIRM), 1, cold(), "QUEUED"),
    "a batch that would be too slow": (worker(**FIRM), 2, cold(), "COLD"),
    "any batch, with no target": (worker(**FIRM, **NO_TARGET), 9, cold(), "QUEUED"),
    "a cache full of replies": (worker(**FIRM, **NO_TARGET), 10, cold(), "COLD"),
    "a cache full of sessions due back": (with_idle(worker(**FIRM), 9, 2), 1, cold(), "COLD"),
    "a cache full of sessions long gone": (with_idle(worker(**FIRM), 9, 600), 1, cold(), "QUEUED"),
    "a full cache, but nothing to do": (with_idle(worker(**FIRM), 10, 2), 0, cold(), "QUEUED"),
    "a resident": (worker(**FIRM), 20, request(), "QUEUED"),
    "a loss of one turn": (worker(**FIRM), 20, request(missing_tokens=1_000), "QUEUED"),
    "a loss of more": (worker(**FIRM), 20, request(missing_tokens=5_000), "COLD"),
    "a paused reply": (worker(**FIRM), 20, cold(admitted_ms=0), "QUEUED"),
    "a store": (worker(has_store=True, **FIRM), 20, cold(), "QUEUED"),
    "one-shot traffic": (worker(continues=False, **FIRM), 20, cold(), "QUEUED"),
    "only lower priorities inside": (worker(**FIRM), 20, cold(priority=1), "QUEUED"),
    "a call that has gone out": (
        worker(**FIRM),
        20,
        cold(fetch=CALLED, state=State.COLD),
        "QUEUED",
    ),
    "budget to spare": (worker(), 20, cold(), "QUEUED"),
}


@pytest.mark.parametrize(
    ("parking", "running", "waiting", "state"), WHO_ENTERS.values(), ids=WHO_ENTERS
)
def test_who_enters(parking, running, waiting, state):
    assert review(parking, [waiting], replies(running)) == [state]


@pytest.mark.parametrize(("shared", "state"), [(0, "COLD"), (45_000, "QUEUED")])
def test_a_shared_prefix_takes_room_once(shared, state):
    parking, running = worker(**FIRM, **NO_TARGET), replies(30, shared_tokens=shared)
    assert review(parking, [cold(shared_tokens=shared)], running) == [state]


def test_a_prefill_server_is_not_idle_between_its_residents_turns():
    parking, waiting = with_idle(worker(idle_after_ms=2_000, **FIRM), 10, 1), [cold()]
    assert review(parking, waiting, replies(1)) == ["COLD"]
    assert review(parking, waiting, later_s=1) == ["COLD"]
    assert review(parking, waiting, later_s=2) != ["COLD"]


def test_a_half_done_prefill_releases_nobody():
    parking, running = worker(**FIRM, **NO_TARGET), replies(9)
    line = [cold(state=State.COLD) for _ in range(18)]
    assert set(review(parking, line, [*running, cold(admitted_ms=NOW_MS)])) == {"COLD"}


def test_the_line_enters_one_at_a_time():
    line = [cold(age_s, state=State.COLD) for age_s in (30, 20, 10)]
    assert review(worker(**NO_TARGET), line, replies(1)) == ["NEXT", "COLD", "COLD"]


@pytest.mark.parametrize(("age_s", "first"), [(200, "small"), (400, "large")])
def test_a_request_of_four_times_the_cost_waits_about_twice_as_long(age_s, first):
    parking = worker(budget=1e-9)
    line = {"large": cold(age_s), "small": cold(40, CONTEXT // 4)}
    for waiting in line.values():
        waiting.state = State.COLD
    review(parking, [cold(300)], replies(20))
    review(parking, line.values())
    assert [name for name, waiting in line.items() if waiting.state.is_offered] == [first]


def test_a_user_with_many_sessions_does_not_keep_the_next_user_out():
    line = [cold(age_s, user=1, state=State.COLD) for age_s in (30, 20)]
    line.append(cold(10, user=2, state=State.COLD))
    assert review(worker(**NO_TARGET), line, replies(1, user=1)) == ["COLD", "COLD", "NEXT"]


@pytest.mark.parametrize(
    ("rules", "due"), [(FIRM, 5), ({}, 1), ({"bound_ms": math.inf}, 0)], ids=["firm", "0.1", "none"]
)
def test_at_the_bound_the_oldest_go_first_as_far_as_the_budget_pays(rules, due):
    line = [cold(300 - place, state=State.COLD) for place in range(5)]
    assert review(worker(**rules), line, replies(20)) == ["DUE"] * due + ["COLD"] * (5 - due)


def test_a_request_that_turns_cold_between_reviews_does_not_start():
    assert affords(worker(), request(), [])
    assert not affords(worker(), cold(), [])


@pytest.mark.parametrize(("rules", "hurries"), [(FIRM, True), ({}, False)])
def test_a_cold_prefill_stops_replies_that_are_on_time_only_for_a_firm_bound(rules, hurries):
    parking = worker(**rules)
    prefill = cold(300, state=State.HURRYING, admitted_ms=NOW_MS, stall_ms=1_000)
    running = [reply(slack_s=0.5), prefill]
    review(parking, [], running)
    assert affords(parking, prefill, running) == hurries


def test_a_parked_requests_kv_outranks_a_residents_only_with_a_store_and_near_the_bound():
    plain, stored, old, new = worker(), worker(has_store=True), request(230), request(40)
    assert plain.hit_densities([old], NOW_MS) == {old: 1 / plain.door.horizon_ms}
    assert stored.hit_densities([old, new], NOW_MS) == {old: 1 / 10_000, new: 1 / 200_000}


def test_a_newcomers_expected_wait_is_that_of_those_who_came_before():
    """Twenty wait at all times. The budget pays for one every 50 s."""
    parking, running, line, waits_s = worker(), replies(20), [], []
    for second in range(0, 4_000, 2):
        line += [cold(-second) for _ in range(20 - len(line))]
        review(parking, line, running, later_s=second)
        for entering in [waiting for waiting in line if waiting.state.is_offered]:
            entering.progress = entering.progress._replace(admitted_ms=NOW_MS + second * 1e3)
            waits_s.append((entering.progress.admitted_ms - entering.facts.ready_ms) / 1e3)
            line.remove(entering)
    assert parking.expected_wait_ms / 1e3 == pytest.approx(waits_s[-1], rel=0.1)
    assert waits_s[-1] == pytest.approx(1_000, rel=0.1)
    review(parking, [], running, later_s=4_000)
    assert (parking.expected_wait_ms, parking.engaged) == (0, True)
