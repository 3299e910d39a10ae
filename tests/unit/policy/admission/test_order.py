"""Holds the policy to a literal reading of equations 2-4."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coda_sglang.policy.admission.order import TieredAging, frontier_size
from tests.support.candidates import candidate

NOW = 30_000.0
PAPER = TieredAging(tau_ms=5_000, max_wait_ms=20_000)

# Few distinct values, so that every tie-break and the edge at W_max come up often.
queues = st.lists(
    st.tuples(
        st.sampled_from([0, 5_000, 15_000, 19_999, 20_000, 25_000]) | st.integers(0, 30_000),
        st.sampled_from([0, 100, 200, 400]) | st.integers(0, 50_000),
        st.integers(1, 6),
    ),
    max_size=20,
).map(
    lambda rows: [
        candidate(NOW - wait, arrival, cost, kv_tokens=size, prefill_tokens=size)
        for arrival, (wait, cost, size) in enumerate(rows)
    ]
)
policies = st.just(PAPER) | st.builds(TieredAging, st.integers(1, 10**5), st.integers(1, 40_000))


def equation_4(policy, feasible):
    def wait(c):
        return NOW - c.facts.ready_ms

    def keep_least(candidates, value):
        least = min(map(value, candidates))
        return [c for c in candidates if value(c) == least]

    if max(map(wait, feasible)) < policy.max_wait_ms:
        feasible = keep_least(feasible, lambda c: c.price.cost_ms / (1 + wait(c) / policy.tau_ms))
        feasible = keep_least(feasible, lambda c: c.price.cost_ms)
        feasible = keep_least(feasible, lambda c: c.price.kv_tokens)
    oldest = keep_least(feasible, lambda c: -wait(c))
    return keep_least(oldest, lambda c: c.facts.arrival)[0]


@settings(max_examples=500)
@given(policies, queues, st.integers(0, 60), st.randoms())
def test_walking_the_order_equals_deciding_afresh_after_each_admission(policy, queue, room, rng):
    expected, left = [], room
    while feasible := [c for c in queue if c not in expected and c.price.kv_tokens <= left]:
        expected.append(equation_4(policy, feasible))
        left -= expected[-1].price.kv_tokens

    admitted = []
    for request in policy.order(rng.sample(queue, len(queue)), NOW):
        if request.price.kv_tokens <= room:
            admitted.append(request)
            room -= request.price.kv_tokens

    assert admitted == expected


def test_waiting_for_tau_halves_the_cost():
    assert PAPER.aged_cost_ms(candidate(NOW - 5_000, 0, cost_ms=300), NOW) == 150


@given(policies, queues, st.integers(1, 12), st.integers(0, 6))
def test_the_frontier_is_bounded_and_holds_the_choice_of_equation_4(policy, queue, size, room):
    def fits(request):
        return request.price.kv_tokens <= room

    frontier = policy.frontier(queue, size, fits, NOW, {})

    assert len(set(frontier)) == len(frontier) == min(size, len(queue))
    if feasible := list(filter(fits, queue)):
        assert equation_4(policy, feasible) in frontier


@pytest.mark.parametrize(("free_slots", "size"), [(0, 8), (16, 24), (2_000, 64)])
def test_few_more_are_priced_than_could_start(free_slots, size):
    assert frontier_size(64, free_slots) == size


def test_the_frontier_comes_round_to_every_request():
    queue = [candidate(NOW, arrival, cost_ms=arrival) for arrival in range(200)]
    for version in range(18):
        for request in PAPER.frontier(queue, 64, lambda _: True, NOW, {}):
            request.price = request.price._replace(cache_version=version)
    assert all(request.price.cache_version >= 0 for request in queue)


RIDER_CASES = {
    # (wait, cost, tokens) of each request, and who rides beside 1,000 ms of prefill.
    "cheaper ones, while they fit": ([(0, 10, 60), (0, 20, 60), (0, 30, 40)], [0, 2]),
    "not a dearer one": ([(0, 2_000, 10)], []),
    "a dearer one that has aged": ([(10_000, 2_000, 10)], [0]),
    "an overdue one at any cost": ([(20_000, 10**6, 10)], [0]),
    "nobody past an overdue one": ([(20_000, 5_000, 500), (0, 10, 10)], []),
}


@pytest.mark.parametrize(("rows", "expected"), RIDER_CASES.values(), ids=RIDER_CASES)
def test_who_shares_a_batch_with_a_chunk(rows, expected):
    queue = [candidate(NOW - w, i, cost, prefill_tokens=n) for i, (w, cost, n) in enumerate(rows)]
    riders = PAPER.riders(PAPER.order(queue, NOW), candidate(NOW, -1, 1_000), 100, NOW)
    assert [rider.facts.arrival for rider in riders] == expected
