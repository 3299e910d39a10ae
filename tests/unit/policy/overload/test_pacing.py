"""Late residents, and the pace of the batch."""

import math

import pytest

from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.admission.state import State
from coda_sglang.policy.overload.control import Moment
from coda_sglang.policy.overload.target import Target
from coda_sglang.policy.overload.traffic import Demand
from tests.support.candidates import LOADING
from tests.support.parking import NOW_MS, TARGET, affords, hold, reply, request, review, worker


@pytest.fixture
def engaged():
    return hold(worker(), 20, 300)


def test_slack_is_the_allowance_so_far_less_the_age():
    assert TARGET.slack_ms(request(4), NOW_MS) == 6_000
    assert TARGET.slack_ms(request(4, output_tokens=100), NOW_MS) == 9_000


@pytest.mark.parametrize(
    ("requests", "seconds", "is_engaged"),
    [(20, 300, True), (500, 30, False), (6, 3_000, False)],
    ids=["sustained", "a burst", "a small surplus"],
)
def test_only_a_large_and_lasting_overload_engages_it(requests, seconds, is_engaged):
    assert hold(worker(), requests, seconds).engaged == is_engaged


def test_one_shot_requests_never_engage_it():
    assert not hold(worker(continues=False), 20, 300).engaged


def test_small_one_shot_requests_among_sessions_do_not_turn_it_off():
    parking = worker()
    for _ in range(9):
        parking.traffic.observe_start(request(context=500).facts, shared_tokens=0)
    assert hold(parking, 20, 300).engaged


@pytest.mark.parametrize(("cache", "is_engaged"), [(10**7, False), (400_000, True)])
def test_a_target_that_would_cost_much_output_engages_it_only_to_save_the_cache(cache, is_engaged):
    strict = worker(target=TARGET._replace(token_ms=16), cache=cache)
    assert hold(strict, 20, 300).engaged == is_engaged


def test_a_prefix_that_requests_share_is_counted_once():
    traffic = worker().traffic
    for _ in range(1_000):
        traffic.observe_start(request(context=3_100).facts, shared_tokens=3_000)
    assert traffic.distinct_tokens(Demand(300, 300 * 3_100)) == pytest.approx(3_000 + 300 * 100)


@pytest.mark.parametrize(
    ("waiting", "state"),
    [
        (request(11), "QUEUED"),
        (request(13), "NEXT"),
        (request(1, cost_ms=12_000), "NEXT"),
        (request(100, context=100), "QUEUED"),
    ],
    ids=["within the grace", "late", "late by its own prefill", "light"],
)
def test_who_is_parked(engaged, waiting, state):
    assert review(engaged, [waiting]) == [state]


def test_the_line_is_oldest_first(engaged):
    waiting = [request(age_s) for age_s in (236, 235, 100, 50)]
    assert review(engaged, waiting) == ["DUE", "DUE", "NEXT", "LATE"]


def test_a_long_line_falls_due_early_enough_for_its_last(engaged):
    line = [request(140, cost_ms=10_000) for _ in range(10)]
    assert review(engaged, line[:5])[0] == "NEXT"
    assert review(engaged, line)[0] == "DUE"


@pytest.mark.parametrize(("fetch_ms", "state"), [(0, "DUE"), (9_000, "NEXT")])
def test_fetches_overlap_the_turns_of_those_before(engaged, fetch_ms, state):
    """Twenty wait. Each costs 9 s, and takes a turn of 1 s."""
    waiting = [request(45, cost_ms=9_000, fetch_ms=fetch_ms) for _ in range(20)]
    assert review(engaged, waiting)[0] == state


def test_the_due_go_first_and_no_other_parked_request_gains_by_its_age(engaged):
    due, old, cheap = request(239, cost_ms=900), request(99, cost_ms=500), request(cost_ms=400)
    review(engaged, [due, old, cheap])
    assert TieredAging(5_000, 20_000).order([old, cheap, due], NOW_MS) == [due, cheap, old]


@pytest.mark.parametrize(
    ("age_s", "replies", "is_admitted"),
    [(0, 3, True), (0, 4, False), (50, 2, True), (50, 3, False), (240, 5, True)],
)
def test_the_batch_stays_within_the_target_until_the_bound(age_s, replies, is_admitted):
    engaged = hold(worker(reply_tokens=300), 20, 300)
    review(engaged, [waiting := request(age_s)])
    assert affords(engaged, waiting, [reply() for _ in range(replies)]) == is_admitted


def test_a_full_batch_is_allowed_if_replies_are_too_short_to_be_late_in_it():
    """It is 10 ms a token too slow, which the grace of 2 s covers for 200 tokens."""
    engaged = hold(worker(reply_tokens=190), 20, 300)
    assert affords(engaged, request(), [reply() for _ in range(5)])


def test_a_late_request_yields_to_one_that_can_be_on_time(engaged):
    late = request(50, state=State.NEXT)
    assert affords(engaged, late, [])
    assert not affords(engaged, late, [], others=[request()])
    assert affords(engaged, late, [], others=[request(priority=-1), request(fetch=LOADING)])


@pytest.mark.parametrize(
    ("slack_s", "is_admitted"),
    [(2, True), (0.5, False), (-10, True)],
    ids=["enough", "too little", "the reply is lost"],
)
def test_prefill_spends_only_the_slack_of_replies(engaged, slack_s, is_admitted):
    assert affords(engaged, request(stall_ms=1_000), [reply(slack_s)]) == is_admitted


def test_prefill_gets_half_of_the_time_whatever_the_replies_need(engaged):
    waiting, moment = request(stall_ms=1_000), Moment(NOW_MS, NOW_MS, prefilled_ms=NOW_MS - 1_000)
    assert engaged.affords([reply(slack_s=0.5)], [waiting], moment)(waiting, ())


def test_a_prefill_spares_the_replies_of_other_attention_groups(engaged):
    theirs = engaged.spare_ms([reply(slack_s=0.5)], Moment(NOW_MS, NOW_MS))
    affords = engaged.affords([], [], Moment(NOW_MS, NOW_MS, NOW_MS, others_spare_ms=theirs))
    assert [affords(request(stall_ms=ms), ()) for ms in (400, 600)] == [True, False]


def test_another_groups_late_replies_still_ask_for_a_step_now_and_then(engaged):
    moment = Moment(NOW_MS, decoded_ms=NOW_MS - 1_500)
    assert engaged.spare_ms([reply(slack_s=-10)], moment) == 500
    assert engaged.spare_ms([], moment) == math.inf


def test_replies_get_a_step_between_long_prefills_even_without_overload():
    assert affords(worker(), request(), [reply()], paused_ms=1_000)
    assert not affords(worker(), request(), [reply()], paused_ms=3_000)


def test_with_no_target_no_resident_is_held_back():
    unattended = hold(worker(target=TARGET._replace(token_ms=0), bound_ms=math.inf), 20, 300)
    old = request(10_000, stall_ms=60_000)
    assert review(unattended, [old]) == ["QUEUED"]
    assert affords(unattended, old, [reply() for _ in range(50)], paused_ms=60_000)


def test_the_line_has_the_higher_priority_first(engaged):
    assert review(engaged, [request(90), request(60, priority=1)]) == ["LATE", "NEXT"]


@pytest.mark.parametrize(("priority", "expected"), [(0, True), (1, False)])
def test_even_at_the_bound_a_prefill_spares_a_higher_prioritys_reply(engaged, priority, expected):
    running = reply(slack_s=1, priority=priority)
    assert affords(engaged, request(300, stall_ms=2_000), [running]) == expected


def test_the_work_of_a_decision_does_not_grow_with_the_priorities_squared(engaged, monkeypatch):
    slack_ms, calls = Target.slack_ms, []
    monkeypatch.setattr(Target, "slack_ms", lambda *given: calls.append(1) or slack_ms(*given))
    running = [reply(priority=priority) for priority in range(0, 4_000, 40)]
    waiting = [request(priority=priority) for priority in range(4_000)]
    review(engaged, waiting, running)
    is_affordable = engaged.affords(running, waiting, Moment(NOW_MS, NOW_MS))
    assert sum(is_affordable(candidate, ()) for candidate in waiting)
    assert len(calls) <= len(running) + len(waiting)


@pytest.mark.parametrize(("others_age_s", "is_parked"), [(0, False), (60, True)])
def test_a_heavy_user_is_parked_once_another_has_been(engaged, others_age_s, is_parked):
    crowd = [request(user=1) for _ in range(4)]
    waiting = [*crowd, request(others_age_s, user=2), timely := request(user=3)]
    for _ in range(2):
        review(engaged, waiting)
    assert ({c.state.is_parked for c in crowd}, timely.state.is_parked) == ({is_parked}, False)


def test_a_lone_user_does_not_crowd_itself_out(engaged):
    review(engaged, [late := request(60, user=1)])
    timely = [request(user=1) for _ in range(9)]
    for _ in range(2):
        assert set(review(engaged, [late, *timely])[1:]) == {"QUEUED"}
