import pytest

from coda_sglang.policy.cost import DecodeCost
from coda_sglang.policy.overload.traffic import Demand, Traffic
from coda_sglang.policy.overload.working_set import ROTATION_MS, Parked, WorkingSet

CONTEXT = 50_000
NOBODY = Demand()


def sessions(count):
    return Demand(count, count * CONTEXT)


def working_set(ms_per_context=10.0, max_park_s=480):
    """A step takes 2 ms plus `ms_per_context` for each session, and eight fit the device."""
    gate = WorkingSet(
        Traffic(
            DecodeCost(2.0, ms_per_context / CONTEXT), device_tokens=8 * CONTEXT, request_slots=256
        ),
        target_token_ms=32,
        max_park_ms=max_park_s * 1e3,
    )
    gate.traffic.observe_arrival(CONTEXT)
    gate.traffic.observe_reply(400)
    gate.update(NOBODY, 0)
    return gate


def engaged(**options):
    gate = working_set(**options)
    gate.update(sessions(40), 300_000)
    gate.seats([], NOBODY, NOBODY, [], 0)
    return gate


def parked(count, ready_ms=0, cost_ms=100):
    return [Parked(ready_ms, CONTEXT, cost_ms)] * count


@pytest.mark.parametrize(
    ("everyone", "seconds", "engages"),
    [
        pytest.param(sessions(20), 120, True, id="sustained overload"),
        pytest.param(sessions(1_000), 30, False, id="a huge but short burst"),
        pytest.param(sessions(7), 3_600, False, id="a small surplus"),
        pytest.param(Demand(1, 40 * CONTEXT), 3_600, False, id="one slow request"),
    ],
)
def test_when_it_engages(everyone, seconds, engages):
    gate = working_set()
    gate.update(everyone, seconds * 1e3)
    assert gate.engaged == engages


def test_it_lets_go_and_seats_everyone_when_the_overload_ends():
    gate = engaged()
    gate.update(sessions(1), 310_000)
    assert gate.engaged
    gate.update(sessions(1), 600_000)
    assert not gate.parks(sessions(8), CONTEXT)
    assert gate.seats(parked(5), sessions(8), NOBODY, [], 0) == 5


@pytest.mark.parametrize(
    ("ms_per_context", "seats"),
    [pytest.param(9, 3, id="bound by speed"), pytest.param(1, 8, id="bound by memory")],
)
def test_the_set_is_sized_from_the_hardware(ms_per_context, seats):
    assert engaged(ms_per_context=ms_per_context).seats(parked(20), NOBODY, NOBODY, [], 0) == seats


def test_a_target_that_the_hardware_cannot_meet_does_not_cost_its_throughput():
    gate = working_set()
    gate.traffic.decode = DecodeCost(100.0, 1.0 / CONTEXT)
    gate.update(sessions(40), 300_000)
    assert gate.seats(parked(20), NOBODY, NOBODY, [], 0) == 7


def test_step_times_from_the_clock_correct_the_estimate():
    gate = working_set()
    gate.traffic.observe_step(sessions(3), 64, held_tokens=3 * CONTEXT)
    assert gate.load(sessions(3)) == pytest.approx(2)


def test_a_preamble_that_the_device_holds_once_is_counted_once():
    gate = working_set(ms_per_context=0.1)
    gate.traffic.observe_step(sessions(3), 2.3, held_tokens=2 * CONTEXT)
    assert gate.load(sessions(15)) == pytest.approx(1)


def test_a_seat_is_freed_ahead_of_a_request_that_nears_the_bound():
    gate, smaller = engaged(), CONTEXT // 2
    gate.seats(parked(1), sessions(3), NOBODY, [], 0)
    assert not gate.parks(sessions(3), smaller)
    gate.seats(parked(1, ready_ms=-425_000), sessions(3), NOBODY, [], 0)
    assert gate.parks(sessions(3), smaller)


def test_who_is_parked():
    gate = engaged()
    assert gate.parks(sessions(6), CONTEXT)
    assert not gate.parks(sessions(2), CONTEXT)
    assert not gate.parks(sessions(6), 500)
    assert not gate.parks(NOBODY, 8 * CONTEXT)


def test_a_seat_is_kept_across_a_tool_call_unless_the_gpu_would_idle():
    gate = engaged()
    assert gate.seats(parked(5), sessions(1), sessions(2), [], 0) == 0
    assert gate.seats(parked(5), NOBODY, sessions(3), [], 0) == 1


@pytest.mark.parametrize(
    ("count", "waited_s", "seats"), [(1, 400, 0), (1, 440, 1), (10, 300, 0), (40, 300, 1)]
)
def test_it_rotates_sooner_the_more_are_near_the_bound(count, waited_s, seats):
    queue = parked(count, ready_ms=-waited_s * 1e3)
    assert engaged().seats(queue, sessions(4), NOBODY, [], 0) == seats


def test_with_no_bound_it_still_rotates():
    gate, queue = engaged(max_park_s=0), parked(5, ready_ms=-1e7)
    assert gate.seats(queue, sessions(4), NOBODY, [], ROTATION_MS - 1) == 0
    assert gate.seats(queue, sessions(4), NOBODY, [], ROTATION_MS) == 1
