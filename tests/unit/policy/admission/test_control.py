"""Who starts when not all can, of requests that the door does not hold."""

import pytest

from coda_sglang.policy.admission.candidate import State
from coda_sglang.policy.admission.traffic import Demand, Traffic
from coda_sglang.policy.cost import DecodeCost
from tests.support.control import (
    NO_TARGET,
    NOW_MS,
    ORDER,
    TARGET,
    cold,
    replies,
    request,
    review,
    worker,
)

LONG = 600_000


def test_the_shortest_task_goes_first_and_the_paper_orders_those_about_equal():
    long = request(15, task_ms=LONG)
    dear, cheap = request(task_ms=21_000, cost_ms=900), request(task_ms=39_000, cost_ms=100)
    first = request(cost_ms=9_000)
    assert ORDER.order([long, dear, cheap, first], NOW_MS) == [first, cheap, dear, long]


def test_a_parked_request_passes_shorter_tasks_only_once_it_is_due():
    parked = request(200, task_ms=LONG, was_parked=True)
    due, short = request(210, task_ms=LONG, was_parked=True, is_due=True), request()
    assert worker().due([parked, due, short], [], NOW_MS) == {due}
    assert ORDER.order([parked, short, due], NOW_MS) == [due, short, parked]


def test_when_all_can_start_all_do():
    assert set(review(worker(), [request(), request(task_ms=LONG)], replies(2))) == {"QUEUED"}


def test_the_batch_grows_until_a_step_takes_the_target():
    """Four usual requests take 30 ms."""
    queue = [request(), request(), request(), request(context=100, task_ms=LONG)]
    assert review(worker(), queue, replies(3)) == ["QUEUED", "NEXT", "PARKED", "QUEUED"]


def test_a_short_task_does_not_wait_for_a_longer_ones_reply_to_end():
    queue = [request(), request(task_ms=LONG)]
    assert review(worker(), queue, replies(4, task_ms=LONG)) == ["QUEUED", "NEXT"]


def test_a_request_that_is_due_comes_on_top_of_the_limit():
    queue = [request(210, was_parked=True, is_due=True), request(), request()]
    assert review(worker(), queue, replies(4)) == ["QUEUED", "NEXT", "PARKED"]
    assert review(worker(), queue[1:], [*replies(3), *replies(1, is_due=True)]) == [
        "QUEUED",
        "NEXT",
    ]


@pytest.mark.parametrize(
    ("age_s", "count", "state"), [(19, 2, "NEXT"), (20, 2, "QUEUED"), (20, 3, "NEXT")]
)
def test_while_all_would_fit_the_limit_holds_nobody_past_w_max(age_s, count, state):
    queue = [request(age_s, was_parked=True) for _ in range(count)]
    assert review(worker(), queue, replies(4))[0] == state


def test_on_a_full_device_longer_tasks_do_not_take_the_memory_that_a_shorter_one_waits_for():
    queue = [request(), request(), request(context=10_000, task_ms=LONG)]
    states = review(worker(target=NO_TARGET), queue, replies(6))
    assert states == ["QUEUED", "QUEUED", "PARKED"]


def test_replies_of_a_lower_priority_park_nobody():
    assert review(worker(), [request(priority=1), request()], replies(6)) == ["QUEUED", "NEXT"]


def test_one_shot_requests_are_never_parked():
    assert set(review(worker(continues=False), [cold(), request()], replies(50))) == {"QUEUED"}


def test_small_one_shot_requests_among_sessions_do_not_turn_it_off():
    control = worker()
    for _ in range(9):
        control.door.traffic.observe_start(request(context=500).facts)
    assert review(control, [request()], replies(6)) == ["NEXT"]


def test_the_store_is_given_a_few_seconds_of_work_and_holds_up_no_resident():
    stored = [cold(fetch_ms=3_000, state=state) for state in (State.QUEUED, *[State.PARKED] * 2)]
    states = review(worker(has_store=True), [*stored, request(task_ms=LONG)], replies(3))
    assert states == ["QUEUED", "NEXT", "PARKED", "QUEUED"]


def test_of_parked_requests_the_longest_tasks_kv_goes_first_after_what_is_left_of_the_cold():
    short, long = request(), request(task_ms=LONG)
    densities = worker().hit_densities([short, long, cold()])
    assert sorted(densities, key=densities.get) == [long, short]


@pytest.mark.parametrize(("weights_ms", "has_limit"), [(8, True), (16, False)])
def test_a_step_has_no_limit_where_that_would_cost_much_output(weights_ms, has_limit):
    # A request adds 2 ms to a step. Within 30 ms, batches decode at 76% and 50% of the full rate.
    traffic = Traffic(DecodeCost(weights_ms, 0.002), device_tokens=10**6, request_slots=100)
    traffic.observe_arrival(1_000, is_continuation=True)
    assert (traffic.step_limit_ms(TARGET) == 30) == has_limit


def test_the_cache_says_how_much_of_a_batch_is_shared():
    traffic, batch = worker().door.traffic, Demand(30, 30 * 4_000)
    traffic.observe_step(batch, 100, locked_tokens=3_000 + 30 * 1_000)
    traffic.request_slots = 1_000
    assert traffic.fullness(batch) == pytest.approx(33_000 / traffic.device_tokens)
