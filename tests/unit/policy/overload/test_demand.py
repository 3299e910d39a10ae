from itertools import pairwise

import pytest

from coda_sglang.policy.cost import DecodeCost
from coda_sglang.policy.overload.demand import demand_on
from coda_sglang.policy.overload.traffic import Traffic
from coda_sglang.policy.sessions.session import Session


def demand(running, waiting, away=0, away_ms=0.0):
    """Ten requests at once are within the target."""
    traffic = Traffic(DecodeCost(10.0, 0.002), device_tokens=10**6, request_slots=100)
    traffic.observe_arrival(1000, is_continuation=True)
    sessions = [Session(None, has_continued=True) for _ in range(away)]
    return demand_on(traffic, 30.0, sessions, running, waiting, now_ms=away_ms)


def test_it_is_in_proportion_to_the_sessions_below_capacity_and_far_past_it():
    assert [demand(0, 0), demand(5, 0, 45), demand(10, 0, 90)] == [0, 0.5, 1]
    assert [demand(10, waiting, 90) for waiting in (10, 100, 900)] == pytest.approx([1.1, 2, 10])


def test_it_rises_with_one_shots_too_and_agents_that_have_gone_do_not_hide_that():
    assert all(a < b for a, b in pairwise(demand(10, waiting) for waiting in range(0, 5000, 50)))
    assert demand(10, 10, away=90, away_ms=1e6) == demand(10, 10) == 2
