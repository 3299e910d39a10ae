"""What must hold of overload control for any traffic."""

import copy
import random
from functools import partial

import pytest

from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.admission.plan import Room, Situation, choose
from coda_sglang.policy.admission.state import State
from coda_sglang.policy.admission.users import turns_of
from coda_sglang.policy.overload.control import Moment
from coda_sglang.policy.overload.preemption import victim
from tests.support.parking import BOUND_MS, NOW_MS, cold, hold, reply, request, review, worker

SEEDS = range(20)
ORDER = TieredAging(5_000, 20_000)
STEP_S = 10


def flood(rng, parking, first, seconds, replies):
    """Cheap new sessions keep coming. Yields each request that may start, and when."""
    line = list(first)
    for second in range(0, seconds, STEP_S):
        line += [cold(-second, rng.randint(2_000, 9_000)) for _ in range(30 - len(line))]
        review(parking, line, [reply() for _ in range(rng.choice(replies))], later_s=second)
        for entering in [waiting for waiting in line if waiting.state.is_offered]:
            line.remove(entering)
            yield entering, second


@pytest.mark.parametrize("seed", SEEDS)
def test_nobody_starves(seed):
    rng = random.Random(seed)
    budget = rng.choice([0.05, 0.1, 0.5, 1])
    first = [cold(rng.uniform(1, 99), rng.randint(50_000, 300_000)) for _ in range(5)]
    # The budget may start in debt for one request.
    costs_ms = sum(c.price.cost_ms for c in first) + 900
    longest_s = round((BOUND_MS + costs_ms / budget) / 1e3) + STEP_S * len(first)
    started = flood(rng, worker(budget=budget), first, longest_s, replies=[1, *[20] * 30])
    assert {entering for entering, _ in started} >= set(first)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_budget_holds(seed):
    """The worker never has room. It can save up for the time to compute its cache, 50 s."""
    rng = random.Random(seed)
    budget, spent_ms, largest_ms = rng.choice([0.01, 0.02, 0.05]), 0.0, 0.0
    first = [cold(rng.uniform(0, 500), rng.randint(2_000, 100_000)) for _ in range(20)]
    for entering, second in flood(rng, worker(budget=budget), first, 2_000, replies=[20]):
        spent_ms, largest_ms = (
            spent_ms + entering.price.cost_ms,
            max(largest_ms, entering.price.cost_ms),
        )
        assert spent_ms <= budget * (second + 50) * 1e3 + largest_ms
    assert spent_ms >= budget * 1_500_000


def test_a_preemption_always_lets_someone_start():
    paused = 0
    for rng in map(random.Random, range(2_000)):
        shared, context = rng.choice([0, 900]), partial(rng.randint, 1_000, 5_000)
        replies = [
            request(0, context(), shared_tokens=shared, admitted_ms=NOW_MS - rng.uniform(0, 5e5))
            for _ in range(3)
        ]
        waiting = [request(rng.uniform(200, 300), context(), shared_tokens=shared) for _ in "ab"]
        for candidate in waiting:
            candidate.state = rng.choice([State.DUE, State.DUE, State.NEXT])
            needed = rng.randint(1, candidate.facts.context_tokens - shared)
            candidate.price = candidate.price._replace(kv_tokens=needed)
        free = rng.randint(0, 2_000)
        situation = Situation(
            NOW_MS, ORDER, Room(free, free), 1, 20_000, makes_room=True, free_slots=rng.randrange(5)
        )
        if chosen := victim(situation, waiting, replies, BOUND_MS):
            free += chosen.facts.context_tokens - shared
            assert choose(situation._replace(room=Room(free, free)), waiting, waiting, []).picks
            paused += 1
    assert paused > 200


def decision(parking, waiting, running):
    review(parking, waiting, running)
    offered = [candidate for candidate in waiting if candidate.state.is_offered]
    turns = turns_of(running, offered, partial(ORDER.order, now_ms=NOW_MS))
    affords = parking.affords(running, offered, Moment(NOW_MS, NOW_MS))
    situation = Situation(
        NOW_MS,
        ORDER,
        Room(90_000, 90_000),
        1,
        300_000,
        makes_room=True,
        affords=affords,
        turns=turns,
    )
    picks = choose(situation, offered, offered, running).picks
    return {c.facts.arrival: c.state for c in waiting}, [c.facts.arrival for c in picks]


@pytest.mark.parametrize("seed", SEEDS)
def test_equal_inputs_in_any_queue_order_give_equal_picks(seed):
    """Few distinct values, so that there are many ties."""
    rng = random.Random(seed)
    waiting = [
        rng.choice([request, cold])(
            rng.choice([0, 30, 300]),
            rng.choice([100, 40_000]),
            priority=rng.choice([0, 0, 0, 1]),
            user=rng.choice([None, 1, 1, 2]),
        )
        for _ in range(25)
    ]
    running, held_s = [reply(user=1) for _ in range(rng.randint(0, 2))], rng.choice([0, 100])
    decisions = [
        decision(hold(worker(), 20, held_s), rng.sample(copy.deepcopy(waiting), 25), running)
        for _ in range(4)
    ]
    assert decisions[0][1]
    assert decisions == [decisions[0]] * 4
