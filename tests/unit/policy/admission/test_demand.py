import pytest

from coda_sglang.policy.admission.demand import DemandMeter, count_away
from coda_sglang.policy.sessions.session import Session


def readings(*states, seconds=1200):
    """Each state, of fullness, waiting and served, lasts for 20 s in turn."""
    meter, values = DemandMeter(), []
    for second in range(seconds):
        meter.observe(*states[second // 20 % len(states)], elapsed_ms=1000)
        values.append(meter.workers)
    return values


def test_it_is_in_proportion_to_the_sessions_below_capacity_and_far_past_it():
    states = (0, 0, 0), (0.5, 0, 50), (1, 10, 100), (1, 900, 100)
    assert [readings(state)[0] for state in states] == pytest.approx([0, 0.5, 1.1, 10])


def test_it_is_steady_although_few_are_served_at_some_moments():
    values = readings((1, 16, 1), (1, 6, 11), (1, 8, 9))[300:]
    assert 2.2 < min(values) < max(values) < 2.7


def test_agents_that_have_gone_are_not_being_served():
    sessions = [Session(None, has_continued=True), Session(None)]
    assert (count_away(sessions, 1e3), count_away(sessions, 1e6)) == (1, 0)
