"""Named cases of the rule, from what a client sends to the session that it is given."""

import json
import random
from array import array

import pytest

from coda_sglang.http.client_ids import sender_of
from coda_sglang.policy.sessions.table import SessionTable
from coda_sglang.policy.sessions.tasks import Tasks

# A prompt is written as the names of its parts.
LENGTHS = {"system": 6_000, "other_system": 3_000, "long": 2_800, "brief": 900}


def tokens_of(text):
    parts = (
        random.Random(name).choices(range(50_000), k=LENGTHS.get(name, 150))
        for name in text.split()
    )
    return array("q", [token for part in parts for token in part])


def send(session, prompt, reply="", waits_on="human", header=None, **body):
    headers = {"x-session-id": header} if header else {}
    ids = sender_of(headers, json.dumps(body).encode(), None).ids
    return session, tokens_of(prompt), tokens_of(reply), waits_on, ids


def sub_agent(name):
    first = f"other_system brief{name}"
    return [
        send(name, first, f"call{name}", "bash", header="p"),
        send(name, f"{first} call{name} result{name}", f"report{name}", header="p"),
    ]


# Each request names the session that it should be given.
CASES = {
    "a second conversation of one user": [
        send("a", "system task long", "answer", user="u"),
        send("b", "system other", user="u"),
        send("a", "system task long answer next", user="u"),
    ],
    "a second conversation under one header": [
        send("a", "system task long", "answer", header="h"),
        send("b", "system other", header="h"),
        send("a", "system task long answer next", header="h"),
    ],
    "four sub-agents one after another under their parent's id": [
        send("parent", "system task", "calls", "task", header="p"),
        *(request for name in "abcd" for request in sub_agent(name)),
        send("parent", "system task calls reporta reportb reportc reportd", header="p"),
    ],
    "a sub-agent that has its parent's system prompt, and its call for a brief": [
        send("parent", "system long", "brief", "task", header="p"),
        send("child", "system brief more", "report", header="p"),
        send("parent", "system long brief report", header="p"),
    ],
    "a new cache key for each request": [
        send("a", "system task" + " more" * number, prompt_cache_key=str(number))
        for number in range(5)
    ],
    "two runs of one task, without ids": [
        send("a", "system task"),
        send("a", "system task"),
        send("a", "system task a1"),
        send("b", "system task b1 b2"),
        send("a", "system task a1 a2 a3"),
        send("b", "system task b1 b2 b3 long"),
        send("a", "system task a1 a2 a3 a4"),
    ],
    "the same prompts under two headers": [
        send(header, "system task" + " more" * number, header=header)
        for number in range(3)
        for header in "ab"
    ],
    "a person goes back to an earlier message, and then returns": [
        send("a", "system task", "answer", header="h"),
        send("a", "system task answer long", "done", header="h"),
        send("b", "system task answer other", header="h"),
        send("a", "system task answer long done next", header="h"),
    ],
}


def play(table, requests):
    for _, prompt, reply, waits_on, ids in requests:
        arrival = table.arrive(prompt, None, 0.0, ids.session)
        yield arrival
        table.start(arrival.session)
        table.leave(arrival.session, reply, waits_on, 0.0)


@pytest.mark.parametrize("requests", CASES.values(), ids=CASES)
def test_each_request_gets_its_session_and_no_rewrite_or_loss_of_kv_is_reported(requests):
    table, sessions = SessionTable(10**8), {}
    for (name, *_), arrival in zip(requests, play(table, requests), strict=True):
        assert sessions.setdefault(name, arrival.session) is arrival.session
        assert arrival.rewrite is None
    assert set(table.hit_densities(0)) == set(sessions.values())
    assert len(table) == len(sessions)


AFTER_A_TOOL_CALL = {
    "a compaction": (send("b", "system summary", header="h"), True),
    "a title request": (send("b", "other_system task", header="h"), False),
    "another header's first prompt": (send("b", "system summary", header="i"), False),
    "the same user's": (send("b", "system summary", user="u"), False),
}


@pytest.mark.parametrize(("second", "follows"), AFTER_A_TOOL_CALL.values(), ids=AFTER_A_TOOL_CALL)
def test_a_conversation_that_follows_keeps_the_task_and_is_not_a_newcomer(second, follows):
    requests = [send("a", "system task long", "call", "bash", header="h", user="u"), second]
    table, tasks = SessionTable(10**8), Tasks()
    (first_task, _), (task, history_len) = (
        (tasks.join(arrival, request[-1], table, 0.0), arrival.session.history_len)
        for request, arrival in zip(requests, play(table, requests), strict=True)
    )
    assert (task is first_task) == follows
    assert history_len == (LENGTHS["system"] if follows else len(second[1]))


def test_of_sub_agents_that_start_together_only_one_follows():
    table = SessionTable(10**8)
    table.leave(table.arrive(tokens_of("system task"), None, 0.0, 1).session, array("q"), "task", 0)
    arrivals = [table.arrive(tokens_of(f"system brief{n}"), None, 0.0, 1) for n in range(3)]
    assert [arrival.last is not None for arrival in arrivals] == [True, False, False]


@pytest.mark.parametrize(("earlier_compactions", "is_worth_keeping"), [(0, True), (8, False)])
def test_a_followed_session_loses_its_hit_density_only_once_such_sessions_are_seen_not_to_return(
    earlier_compactions, is_worth_keeping
):
    table = SessionTable(10**8)
    appending = [send("a", "system task" + " more" * n, "", "bash", header="a") for n in range(20)]
    compacting = [
        send("", f"system {name}{number} long{number}", "", "bash", header=str(number))
        for number in range(earlier_compactions + 1)
        for name in ("task", "summary")
    ]
    *_, followed, follower = play(table, appending + compacting)
    densities = table.hit_densities(0)
    assert (densities[followed.session] > densities[follower.session] / 2) == is_worth_keeping
