import random
from array import array

import pytest

from coda_sglang.policy.sessions.table import SessionTable


def text(count, seed):
    return array("q", random.Random(seed).choices(range(50_000), k=count))


SYSTEM, OPENING = text(6_000, "system"), text(3, "<think>")
FIRST = SYSTEM + text(100, "task")
# Each reply's reasoning, and its call with the result.
LOOP = [(text(400, f"thought {n}"), text(900, f"result {n}")) for n in range(3)]
ANSWER, NEW = text(120, "answer"), text(60, "new")
HISTORY = sum((OPENING + thought + result for thought, result in LOOP), FIRST)
WITHOUT_THOUGHTS = sum((result for _, result in LOOP), FIRST)


def send(table, prompt, reply, waits_on, client_id=None):
    arrival = table.arrive(prompt, None, 0.0, client_id)
    table.start(arrival.session)
    table.leave(arrival.session, reply, waits_on, 0.0)
    return arrival


def after_a_tool_loop(client_id=None, others=0):
    table, prompt = SessionTable(10**8), FIRST
    for thought, result in LOOP:
        send(table, prompt + OPENING, thought, "bash", client_id)
        prompt = prompt + OPENING + thought + result
    old = send(table, prompt + OPENING, ANSWER, "human", client_id).session
    for number in range(others):
        send(table, SYSTEM + text(700, number), text(60, -number - 1), "bash")
    return table, old


def changed(at, removed, added):
    return HISTORY[:at] + text(added, "change") + HISTORY[at + removed :] + OPENING + ANSWER + NEW


# The prompt, the kind of change, its place, and the old tokens that come after it.
TAIL = len(HISTORY) + len(ANSWER)
REWRITES = {
    "the reasoning dropped": (WITHOUT_THOUGHTS + ANSWER + NEW, "last_loop", len(FIRST), 2_820),
    "a billing line": (changed(20, 3, 3), "top", 20, TAIL - 23),
    "many tools added": (changed(3_000, 0, 9_000), "top", 3_000, TAIL - 3_000),
    "an old result cleared": (changed(6_600, 700, 5), "middle", 6_600, TAIL - 7_300),
    "a reminder removed": (changed(len(HISTORY) - 40, 40, 0), "end", len(HISTORY) - 40, 120),
    "the last messages kept": (SYSTEM + NEW + HISTORY[-1_500:] + NEW, "compacted", 6_000, 1_500),
}


@pytest.mark.parametrize(("client_id", "others"), [(None, 0), (None, 200), (7, 3)])
@pytest.mark.parametrize(("prompt", "kind", "at_token", "twice"), REWRITES.values(), ids=REWRITES)
def test_a_change_anywhere_is_still_the_same_session(
    prompt, kind, at_token, twice, client_id, others
):
    table, old = after_a_tool_loop(client_id, others)
    arrival = send(table, prompt, ANSWER, "bash", client_id)

    assert (arrival.is_continuation, arrival.last) == (True, old)
    assert arrival.rewrite[:2] == (kind, at_token)
    # Whole passages are counted, so each edit may hide two.
    assert twice - 200 <= arrival.rewrite.lost_tokens <= twice + len(OPENING)
    assert arrival.session.history_len == arrival.repeated_tokens == at_token
    assert old.is_superseded == (kind != "end")
    following = send(table, prompt + ANSWER + NEW, ANSWER, "bash", client_id)
    assert (following.session, following.rewrite) == (arrival.session, None)


STRANGERS = {
    "a new task": SYSTEM + text(3_000, "other"),
    "a new task under another billing line": changed(20, 3, 3)[:6_000] + text(3_000, "other"),
    "the same task again": FIRST + OPENING,
    "only a common ending": text(9_000, "other") + HISTORY[-200:] + OPENING,
    "a long session with the same stock phrase": SYSTEM + text(9_000, 1) + ANSWER + text(900, 2),
}


@pytest.mark.parametrize("prompt", STRANGERS.values(), ids=STRANGERS)
def test_another_sessions_prompt_rewrites_nothing(prompt):
    table, old = after_a_tool_loop()
    assert not table.arrive(prompt, None, 0).is_continuation
    assert not old.is_superseded


@pytest.mark.parametrize("prompt", [FIRST + OPENING, SYSTEM + text(50, "other")])
def test_a_first_prompt_is_a_new_session_beside_another_agents_too(prompt):
    table, _ = after_a_tool_loop()
    send(table, text(50, "another agent"), ANSWER, "human")
    assert not table.arrive(prompt, None, 0).is_continuation


def test_another_id_is_never_the_same_session():
    table, _ = after_a_tool_loop(client_id=7)
    assert not table.arrive(changed(20, 3, 3), None, 0, 8).is_continuation
