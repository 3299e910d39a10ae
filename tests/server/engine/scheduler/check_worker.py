"""What must hold of a whole `Worker`. test_worker.py runs this."""

import gc
import random

import pytest

from coda_sglang.engine.compat import reorder
from coda_sglang.policy.sessions.session import Session
from tests.support.embedded import POOL_TOKENS, SLOTS, Embedded, tokens

SEEDS = range(3)


@pytest.fixture(scope="module")
def engine():
    return Embedded()


def sessions(engine, count, context, turns=2, preamble=lambda: tokens(0)):
    histories = [preamble() + tokens(context) for _ in range(count)]
    for history in histories:
        for _ in range(turns):
            engine.turn(history)
    return histories


def fill_the_batch(engine, length):
    seated = [engine.send(tokens(200), length + place) for place in range(SLOTS)]
    engine.run_until(lambda: all(sent.started_s for sent in seated))


def keep_busy(engine, histories, until, each_step=lambda: None):
    """Each session takes its next turn as soon as its last has ended."""
    turns = [None] * len(histories)

    def go_on():
        for place, history in enumerate(histories):
            if turns[place] is None or not engine.is_open(turns[place]):
                history += tokens(1)
                turns[place] = engine.send(history, 10 + place)
        each_step()
        return until()

    engine.run_until(go_on)


@pytest.mark.parametrize(
    ("settings", "first"),
    [({}, "new"), ({"overload": "off"}, "long"), ({"target_token_ms": 0}, "long")],
    ids=["by task", "the paper", "no target"],
)
def test_a_new_task_goes_before_a_long_one_that_is_cheaper(engine, settings, first):
    (history,) = sessions(engine.restart(**settings), 1, 500, turns=12)
    fill_the_batch(engine, 8)
    sent = {"long": engine.send(history + tokens(4), 5), "new": engine.send(tokens(500), 5)}
    engine.run_until(lambda: all(each.started_s for each in sent.values()))
    assert min(sent, key=lambda name: sent[name].started_s) == first


def test_a_long_task_waits_for_short_ones_only_until_the_bound(engine):
    (history,) = sessions(engine.restart(max_park_s=100), 1, 500, turns=40)
    fill_the_batch(engine, 8)
    long, short = engine.send(history + tokens(4)), []
    histories = [tokens(200) for _ in range(2 * SLOTS)]

    def with_new_tasks():
        for place, history in enumerate(histories):
            if len(short) <= place or not engine.is_open(short[place]):
                history += tokens(1)
                short[place : place + 1] = [engine.send(history, 3 + place % 3, "human")]
        return long.started_s

    engine.run_until(with_new_tasks)
    assert 80 < long.wait_s <= 100


def test_tasks_are_counted_as_they_end(engine):
    (history,) = sessions(engine.restart(), 1, 500)
    engine.turn(history, waits_on="human")
    fill_the_batch(engine, 30)
    engine.turn(history, waits_on="human")
    counters = engine.worker.ledger.counters
    assert (counters.tasks_on_time, counters.tasks_late) == (1, 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_nobody_starves_and_the_budget_holds(engine, seed):
    """Four busy residents fill the cache, and cheap newcomers keep coming."""
    rng = random.Random(seed)
    budget, began_s = rng.choice([0.02, 0.05]), engine.now_s
    residents = sessions(engine.restart(park_budget=budget, max_park_s=60), 4, 4_400, turns=20)
    large, flood = [engine.send(tokens(rng.randint(1_000, 2_000))) for _ in range(3)], []

    def add_newcomers():
        if sum(sent.started_s is None for sent in flood) < 10:
            flood.append(engine.send(tokens(rng.randint(300, 600))))

    keep_busy(engine, residents, lambda: engine.now_s > began_s + 700, add_newcomers)
    assert all(sent.started_s for sent in large)
    spent_s = sum(sent.computed for sent in (*large, *flood)) / 1_000
    earned_s = budget * (engine.now_s - began_s)
    assert earned_s / 2 < spent_s <= earned_s + (POOL_TOKENS + 2_000) / 1_000


def newcomer_is_parked(engine, histories, prompt):
    replies = [engine.send(history + tokens(4), 30) for history in histories[: SLOTS - 1]]
    engine.run_until(lambda: all(reply.started_s for reply in replies))
    newcomer = engine.send(prompt)
    engine.run_until(lambda: newcomer.started_s or engine.worker.ledger.parked)
    return not newcomer.started_s


def test_sessions_that_part_from_a_system_prompt_at_different_tokens_share_it(engine):
    system, rng = tokens(4_000), random.Random(0)
    preamble = lambda: system[: rng.randint(3_800, 4_000)]  # noqa: E731
    histories = sessions(engine.restart(park_budget=1), 23, 400, preamble=preamble)
    assert not newcomer_is_parked(engine, histories, preamble() + tokens(400))


def test_sessions_that_are_first_seen_with_their_kv_in_the_cache_take_their_room(engine):
    histories = sessions(engine.restart(), 4, 4_200)
    engine.restart(flush=False, park_budget=1)
    for history in histories * 5:
        engine.turn(history)
    assert newcomer_is_parked(engine, histories, tokens(2_000))


@pytest.mark.parametrize(
    "settings", [{}, {"enabled": False}, {"overload": "off"}, {"reclaim": "lru"}], ids=str
)
def test_a_forgotten_session_is_let_go_in_every_mode(engine, settings):
    """The table keeps the tokens of about twenty such sessions."""
    sessions(engine.restart(**settings), 60, 4_000, turns=1)
    gc.collect()
    assert sum(type(each) is Session for each in gc.get_objects()) < 30


def test_eviction_ranks_every_one_of_many_idle_sessions(engine):
    engine.restart(overload="off")
    for tool, away_s in (("fast", 120), ("slow", 900)):
        history = tokens(20)
        for _ in range(9):
            engine.turn(history, waits_on=tool)
            engine.now_s += away_s
    oldest = tokens(90)
    engine.turn(oldest, waits_on="fast")
    for _ in range(200):
        engine.turn(tokens(90), waits_on="slow")
    engine.turn(tokens(5_000))
    assert engine.turn(oldest).computed < 10


@pytest.mark.parametrize("seed", SEEDS)
def test_the_order_of_sglangs_queue_changes_no_pick(engine, seed):
    """Ranks keep their own queues, and must admit alike."""

    def starts(shuffle):
        rng = random.Random(seed)
        sessions(engine.restart(), 1, 500, turns=30)
        fill_the_batch(engine, 5)
        sent = [engine.send(tokens(rng.choice([10, 2_000])), rng.choice([2, 9])) for _ in range(25)]
        while not all(each.started_s for each in sent):
            engine.step()
            queue = engine.scheduler.waiting_queue
            reorder(queue, shuffle(list(queue)))
        return sorted(range(25), key=lambda place: sent[place].started_s)

    assert starts(list) == starts(lambda queue: random.sample(queue, len(queue)))
