from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coda_sglang.policy.sessions import table as sessions_module
from coda_sglang.policy.sessions.idle import IdleModel
from coda_sglang.policy.sessions.reclaim import reclaim_order, touches
from coda_sglang.policy.sessions.table import EXPIRY_MS, SessionTable


def run(start, count):
    return array("q", range(start, start + count))


PREAMBLE, REPLY = run(0, 8_000), run(900_000, 50)
PROMPT = PREAMBLE + run(100_000, 2_000)


def served(table, prompt, waits_on="bash", now_ms=0.0, client_id=None):
    session = table.arrive(prompt, None, now_ms, client_id).session
    session.unserved_since_ms = None
    table.leave(session, REPLY, waits_on, now_ms)
    return session


@pytest.fixture
def table():
    return SessionTable(max_tokens=10**7)


NEXT_PROMPTS = {
    "through the reply": (PROMPT + REPLY + run(200_000, 10), True),
    "reply rendered anew": (PROMPT + run(200_000, 10), True),
    "fork 512 before the end": (PROMPT[:-512] + run(200_000, 600), True),
    "fork 513 before a first prompt's end": (PROMPT[:-513] + run(200_000, 600), False),
    "first token changed": (run(7, 1) + PROMPT[1:] + REPLY, True),
    "the same prompt": (PROMPT[:], False),
    "a shorter prompt": (PROMPT[:-1], False),
    "only the preamble in common": (PREAMBLE + run(200_000, 3_000), False),
}


@pytest.mark.parametrize(("prompt", "continues"), NEXT_PROMPTS.values(), ids=NEXT_PROMPTS)
def test_what_counts_as_a_tools_return(table, prompt, continues):
    served(table, PROMPT)
    assert table.arrive(prompt, None, 700.0).is_continuation == continues
    assert table.idle.samples() == ({"bash": 1} if continues else {})


def test_sessions_never_match_across_namespaces(table):
    served(table, PROMPT)
    assert not table.arrive(PROMPT + REPLY, "salt", 1.0).is_continuation


def test_short_sessions_on_one_preamble_are_told_apart(table):
    first = served(table, PREAMBLE + run(100_000, 100))
    second = served(table, PREAMBLE + run(200_000, 100))

    assert not table.arrive(PREAMBLE + run(300_000, 200), None, 1.0).is_continuation
    assert table.arrive(PREAMBLE + run(200_000, 150), None, 1.0).session is second
    assert table.arrive(PREAMBLE + run(100_000, 90) + REPLY, None, 1.0).session is first


@pytest.mark.parametrize(
    ("aborted_ms", "retried_ms", "ready_ms"),
    [(None, 600_000, 5), (600_000, 601_000, 5), (600_000, 700_000, 700_000)],
    ids=["before the abort is seen", "just after it", "much later"],
)
def test_a_retry_keeps_the_age_of_the_request_it_repeats(table, aborted_ms, retried_ms, ready_ms):
    session = table.arrive(PROMPT, None, 5).session
    if aborted_ms:
        table.leave(session, array("q"), None, aborted_ms)
    assert table.arrive(PROMPT[:], None, retried_ms).ready_ms == ready_ms


def test_repeating_a_prompt_that_was_served_gains_no_age(table):
    served(table, PROMPT)
    assert table.arrive(PROMPT[:], None, 9_000).ready_ms == 9_000


def test_the_table_is_bounded_and_drops_idle_sessions_first(monkeypatch):
    table = SessionTable(max_tokens=1_000)
    waiting = table.arrive(run(0, 100), None, 0).session
    for number in range(1, 50):
        served(table, run(number * 1_000, 100))
    assert waiting in table
    assert sum(len(session.tokens) for session in table if not session.open_requests) <= 1_150

    monkeypatch.setattr(sessions_module, "MAX_SESSIONS", 3)
    served(table, run(99_000, 10))
    assert (waiting in table, len(table)) == (True, 1 + 3 + 1)


def test_an_abandoned_session_expires(table):
    served(table, PROMPT)
    table.expire(EXPIRY_MS - 60_000)
    assert len(table) == 1
    table.expire(EXPIRY_MS)
    assert len(table) == 0


def taught(**durations_ms):
    model = IdleModel()
    for tool, samples in durations_ms.items():
        for sample in samples:
            model.observe(tool, sample)
    return model


def per_second(model, tool, elapsed_ms=0, away=()):
    return 1e3 * model.estimate(away)(tool, elapsed_ms)


def test_hit_density_is_conditional_on_the_time_passed():
    model = taught(bash=[1_000] * 90 + [60_000] * 10)
    assert per_second(model, "bash") == pytest.approx(1, rel=0.1)
    assert per_second(model, "bash", 5_000) == pytest.approx(1 / 55, rel=0.1)


def test_sessions_that_never_return_do_not_outweigh_those_that_do():
    model = taught(bash=[1_000] * 50)
    for _ in range(50):
        model.observe("bash", EXPIRY_MS, has_returned=False)
    assert per_second(model, "bash") == pytest.approx(0.5, rel=0.1)
    assert per_second(model, "bash", 5_000) == 0


def test_sessions_that_are_still_away_count_too():
    model = taught(bash=[1_000] * 50)
    assert per_second(model, "bash", away=[("bash", 9e4)] * 50) == pytest.approx(0.5, rel=0.1)


def test_a_tool_with_few_samples_falls_back_to_all_tools():
    model = taught(read=[100] * 8, rare=[10_100] * 2)
    assert per_second(model, "rare") == per_second(model, "new") < per_second(model, "read")
    assert per_second(model, "rare", 60_000) == 0
    assert per_second(taught(), "rare", 60_000) == pytest.approx(1 / 55, rel=0.2)


def test_a_long_queue_does_not_push_the_residents_out_of_the_table(monkeypatch):
    monkeypatch.setattr(sessions_module, "MAX_SESSIONS", 3)
    table = SessionTable(max_tokens=1_000)
    resident = served(table, run(0, 100))
    first, *_ = [table.arrive(run(n * 1_000, 900), None, 0).session for n in range(1, 9)]
    assert (resident in table, first in table, len(table)) == (True, False, 4)
    table.leave(first, REPLY, "bash", 0)
    assert first in table


def test_a_sessions_history_is_what_the_cache_would_have_of_it(table):
    def history_len(prompt):
        return served(table, prompt, "human", client_id=1).history_len

    assert history_len(PROMPT) == len(PROMPT)
    assert history_len(PROMPT + REPLY + run(200_000, 500)) == len(PROMPT)
    assert history_len(PROMPT + REPLY + run(200_000, 500)) == len(PROMPT)
    assert history_len(PREAMBLE + run(300_000, 100)) == len(PREAMBLE)


def test_invented_tool_names_take_bounded_memory():
    assert len(taught(**{f"tool{number}": [1] for number in range(2_000)}).samples()) == 256


def victims(table, now_ms, waiting=()):
    return reclaim_order(table.hit_densities(now_ms), waiting)


def test_the_order_of_victims(table):
    table.idle = taught(read=[100] * 9, test=[30_000] * 9, human=[200_000] * 9)
    names = ["read", "human", "test", "parked", "waiting"]
    session = {name: served(table, run(at * 1_000, 100), name) for at, name in enumerate(names)}
    for name in names[3:]:
        session[name].open_requests = 1
    densities = table.hit_densities(0) | {session["parked"]: 1 / 100_000}
    order = [victim.waits_on for victim in reclaim_order(densities, [session["waiting"]])]
    assert order == ["human", "parked", "test", "read", "waiting"]


def test_a_branch_left_dead_by_a_rewritten_history_goes_first_and_is_not_waited_for(table):
    other = served(table, PREAMBLE + run(500_000, 2_000))
    served(table, PROMPT)
    rewritten = served(table, PROMPT[:8_500] + PROMPT[9_000:] + REPLY)

    assert victims(table, 0) == [other, rewritten]
    table.expire(EXPIRY_MS)
    assert table.idle.samples() == {"bash": 3}


def test_a_new_session_on_the_same_preamble_kills_no_branch(table):
    sessions = [served(table, PREAMBLE + run(n * 100_000, 2_000)) for n in range(1, 5)]
    assert victims(table, 0) == sessions


@given(st.lists(st.integers(0, 9), unique=True), st.lists(st.integers(0, 9), unique=True))
def test_touches_reach_the_wanted_order_and_no_fewer_would(current, wanted):
    def reaches(touched):
        order = [item for item in current if item not in touched] + touched
        return order[len(order) - len(wanted) :] == wanted

    touched = touches(current, wanted)
    assert reaches(touched)
    assert not touched or not reaches(touched[1:])


def test_a_health_check_is_continued_by_nothing(table):
    served(table, run(0, 1))
    assert not table.arrive(PROMPT, None, 0).is_continuation


@pytest.mark.parametrize("busy_id", [1, 2])
def test_of_two_sessions_with_one_prompt_the_idle_one_is_continued(table, busy_id):
    sessions = {number: table.arrive(PROMPT, None, 0, number).session for number in (1, 2)}
    del sessions[busy_id]
    (idle,) = sessions.values()
    table.leave(idle, REPLY, "bash", 0)
    assert table.find(PROMPT + REPLY, None).session is idle


def test_a_fork_under_a_new_id_is_a_new_session_that_knows_its_parents_kv(table):
    parent = served(table, PROMPT, client_id=1)
    fork = table.arrive(PROMPT + REPLY + run(200_000, 10), None, 1.0, client_id=2)
    assert (fork.is_continuation, fork.seen_tokens) == (False, len(PROMPT + REPLY))
    assert (len(table), parent.is_superseded) == (2, False)
    assert table.arrive(PROMPT + REPLY + run(300_000, 10), None, 2.0, client_id=1).session is parent


def test_a_lower_priority_is_reclaimed_first_though_it_will_be_back_sooner(table):
    away, recent = served(table, PROMPT), served(table, run(500_000, 900), now_ms=9e4)
    assert victims(table, 1e5) == [away, recent]
    away.priority = 1
    assert victims(table, 1e5) == [recent, away]


def test_ever_longer_first_prompts_on_one_preamble_are_not_one_session():
    table, preamble, sessions = SessionTable(10**6), array("q", range(1_536)), set()
    for own in range(70, 190, 15):
        session = table.arrive(preamble + array("q", [own] * own), None, 0.0).session
        table.leave(session, array("q"), "bash", 0.0)
        sessions.add(session)
    # The second cannot be told from a first prompt whose end a template has rewritten.
    assert len(sessions) == 7
