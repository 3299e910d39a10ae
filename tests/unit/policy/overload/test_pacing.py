"""A worker whose step takes 10 ms, and 5 ms more for each request of 50,000 tokens."""

import math
from types import SimpleNamespace

import pytest

from coda_sglang.policy.admission.candidate import Candidate
from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.overload.control import Moment
from coda_sglang.policy.overload.gauge import Gauge
from coda_sglang.policy.overload.pacing import Pacing
from coda_sglang.policy.overload.target import Target
from coda_sglang.policy.overload.traffic import Demand, Traffic

CONTEXT, NOW_MS, BOUND_MS = 50_000, 1e6, 240_000
DECODE = SimpleNamespace(step_ms=lambda requests, tokens: 10 + tokens / 10_000)
TARGET = Target(base_ms=5_000, ms_per_prompt_token=0.1, token_ms=30)


def request(age_s=0, context=CONTEXT, **fields):
    return Candidate(NOW_MS - age_s * 1e3, 0, context_tokens=context, **fields)


def reply(slack_s=100):
    """The prompt is allowed 10 s, and its 100 tokens 3 s."""
    return request(13 - slack_s, output_tokens=100, admitted_ms=0)


def worker(context=CONTEXT, continues=True, target=TARGET, bound_ms=BOUND_MS, host=10**7):
    traffic = Traffic(DECODE, device_tokens=300_000, request_slots=256)
    traffic.observe_arrival(context, continues)
    traffic.observe_reply(150)
    gauge = Gauge(traffic, target.token_ms, Demand(math.inf, host))
    return Pacing(target, bound_ms, traffic, gauge, refill_ms=lambda _: (0.0, 0.0))


def hold(pacing, requests, seconds, context=CONTEXT):
    for second in range(seconds):
        pacing.gauge.update(Demand(requests, requests * context), second * 1e3)
    return pacing


def mark(pacing, waiting, later_s=0):
    pacing.gauge.update = lambda *_: None
    pacing.mark([], waiting, Moment(NOW_MS + later_s * 1e3))


def affords(pacing, candidate, running, others=(), paused_ms=0):
    moment = Moment(NOW_MS, decoded_ms=NOW_MS - paused_ms, prefilled_ms=NOW_MS)
    return pacing.affords(running, [candidate, *others], moment)(candidate, ())


@pytest.fixture
def engaged():
    return hold(worker(), 20, 300)


def test_slack_is_the_allowance_so_far_less_the_age():
    assert TARGET.slack_ms(request(4), NOW_MS) == 6_000
    assert TARGET.slack_ms(request(4, output_tokens=100), NOW_MS) == 9_000


@pytest.mark.parametrize(
    ("requests", "seconds", "is_engaged"),
    [(20, 300, True), (2_000, 30, False), (8, 3_000, False)],
    ids=["sustained", "a burst", "a small surplus"],
)
def test_only_a_large_and_lasting_overload_engages_it(requests, seconds, is_engaged):
    assert hold(worker(), requests, seconds).engaged == is_engaged


def test_one_shot_requests_never_engage_it():
    assert not hold(worker(continues=False), 20, 300).engaged


def test_small_one_shot_requests_among_sessions_do_not_turn_it_off():
    pacing = worker()
    for _ in range(9):
        pacing.traffic.observe_arrival(500, is_continuation=False)
    assert hold(pacing, 20, 300).engaged


@pytest.mark.parametrize(("host", "is_engaged"), [(10**7, False), (400_000, True)])
def test_a_target_that_would_cost_much_output_engages_it_only_to_save_the_cache(host, is_engaged):
    strict = worker(target=TARGET._replace(token_ms=16), host=host)
    assert hold(strict, 20, 300).engaged == is_engaged


def test_a_prefix_that_the_batch_shares_is_counted_once():
    traffic = worker().traffic
    traffic.observe_sharing(Demand(10, 10 * 3_100), held_tokens=3_000 + 10 * 100)
    assert traffic.distinct_tokens(Demand(300, 300 * 3_100)) == 3_000 + 300 * 100


@pytest.mark.parametrize(
    ("waiting", "is_parked"),
    [
        (request(11), False),
        (request(13), True),
        (request(1, cost_ms=12_000), True),
        (request(100, context=100), False),
    ],
    ids=["within the grace", "late", "late by its own prefill", "light"],
)
def test_who_is_parked(engaged, waiting, is_parked):
    mark(engaged, [waiting])
    assert waiting.is_parked == is_parked


def test_only_the_due_and_the_next_of_the_parked_are_offered(engaged):
    waiting = [request(age_s) for age_s in (236, 235, 100, 50)]
    mark(engaged, waiting)
    assert [c.is_due for c in waiting] == [True, True, False, False]
    assert [c.is_offered for c in waiting] == [True, True, True, False]


def test_a_long_line_falls_due_early_enough_for_its_last(engaged):
    line = [request(140, cost_ms=10_000) for _ in range(10)]
    mark(engaged, line[:5])
    assert not line[0].is_due
    mark(engaged, line)
    assert line[0].is_due


def test_the_due_go_first_and_then_the_cheapest(engaged):
    due, old, cheap = request(239, cost_ms=900), request(9, cost_ms=500), request(cost_ms=400)
    mark(engaged, [due, old, cheap])
    order = engaged.order(TieredAging(1, 1))
    assert order.order([old, cheap, due], NOW_MS) == [due, cheap, old]


@pytest.mark.parametrize(
    ("age_s", "replies", "is_admitted"),
    [(0, 3, True), (0, 4, False), (50, 2, True), (50, 3, False), (240, 5, True)],
)
def test_the_batch_stays_within_the_target_until_the_bound(engaged, age_s, replies, is_admitted):
    assert affords(engaged, request(age_s), [reply() for _ in range(replies)]) == is_admitted


def test_a_late_request_yields_to_one_that_can_be_on_time(engaged):
    assert affords(engaged, request(50), [])
    assert not affords(engaged, request(50), [], others=[request()])


@pytest.mark.parametrize(
    ("age_s", "slack_s", "is_admitted"),
    [(0, 2, True), (0, 0.5, False), (0, -10, True), (50, 2, False), (50, 7, True)],
    ids=["enough", "too little", "the reply is lost", "no reserve", "a reserve"],
)
def test_prefill_spends_only_the_slack_of_replies(engaged, age_s, slack_s, is_admitted):
    assert affords(engaged, request(age_s, stall_ms=1_000), [reply(slack_s)]) == is_admitted


def test_replies_get_a_step_between_long_prefills_even_without_overload():
    assert affords(worker(), request(), [reply()], paused_ms=100)
    assert not affords(worker(), request(), [reply()], paused_ms=1_000)


def test_the_oldest_reply_gives_way_only_when_the_queue_is_stuck_at_the_bound(engaged):
    running, head = [request(admitted_ms=2), request(admitted_ms=1)], request(241)
    mark(engaged, [head])
    assert engaged.victim(running, NOW_MS) is None
    mark(engaged, [head], later_s=10)
    assert engaged.victim(running, NOW_MS + 10_000) is running[1]


def test_with_no_target_and_no_bound_nobody_is_held_back():
    unattended = hold(worker(target=TARGET._replace(token_ms=0), bound_ms=math.inf), 20, 300)
    old = request(10_000, stall_ms=60_000)
    mark(unattended, [old])
    assert (old.is_parked, old.is_due) == (False, False)
    idle = worker(target=unattended.target, bound_ms=math.inf)
    assert not idle.engaged
    assert not idle.order(TieredAging(1, 1)).is_overdue(old, NOW_MS)
    assert affords(unattended, old, [reply() for _ in range(50)], paused_ms=60_000)


@pytest.mark.parametrize(("present", "overflows"), [(19, False), (21, True)])
def test_with_no_target_the_most_cached_goes_first_once_the_cache_overflows(present, overflows):
    long = request(context=60_000, prefill_tokens=2_000, cost_ms=400)
    short = request(9, context=15_000, prefill_tokens=100, cost_ms=20)
    evicted = request(99, context=90_000, prefill_tokens=80_000, cost_ms=9_000)
    unattended = worker(target=TARGET._replace(token_ms=0), host=20 * CONTEXT)
    hold(unattended, present, 1)
    in_turn = unattended.order(TieredAging(1, 1)).order([evicted, short, long], NOW_MS)
    assert in_turn == ([long, short, evicted] if overflows else [short, long, evicted])


def test_only_the_lowest_priority_present_is_parked(engaged):
    high, low = request(60, rank=1), request(60)
    mark(engaged, [high, low])
    assert (high.is_parked, low.is_parked) == (False, True)


@pytest.mark.parametrize(("rank", "expected"), [(0, True), (1, False)])
def test_even_at_the_bound_a_prefill_spares_a_higher_prioritys_reply(engaged, rank, expected):
    running = reply(slack_s=1)
    running.rank = rank
    assert affords(engaged, request(300, stall_ms=2_000), [running]) == expected


@pytest.mark.parametrize(("others_age_s", "is_parked"), [(0, False), (60, True)])
def test_a_crowding_user_is_parked_once_another_has_been(engaged, others_age_s, is_parked):
    crowd = [request(user=1) for _ in range(4)]
    waiting = [*crowd, request(others_age_s, user=2), timely := request(user=3)]
    for _ in range(2):
        mark(engaged, waiting)
    assert ({c.is_parked for c in crowd}, timely.is_parked) == ({is_parked}, False)


@pytest.mark.parametrize(("fetch_ms", "is_due"), [(0, True), (9_000, False)])
def test_fetches_overlap_the_turns_of_those_before(engaged, fetch_ms, is_due):
    """Twenty wait. Each costs 9 s, and takes a turn of 1 s."""
    waiting = [request(45, cost_ms=9_000, fetch_ms=fetch_ms) for _ in range(20)]
    mark(engaged, waiting)
    assert waiting[0].is_due == is_due
