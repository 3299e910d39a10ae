"""What the operator and the person see of the queue, and what the operator can do to it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from coda_sglang.cli import main
from tests.support.overload import CONTEXT, LONG_TASK, abort_all, engage
from tests.support.server import API_KEY, tokens, wait_until

STATUS_LINE = Path(__file__).parents[4] / "examples/status_line.sh"
ODD_NAME = "[bold]Zoë\t=x"


@pytest.fixture
def server(paced):
    paced.seated = engage(paced)
    yield paced
    abort_all(paced)


def send(server, user, session=None, task=LONG_TASK, prompt=None):
    headers = task | {"x-user": user.encode(), "x-session-id": session or f"{user!a}'s/session"}
    return server.submit(user[0], prompt or tokens(CONTEXT), headers=headers)


def coda(server, capsys, *arguments, status=0):
    assert main([*arguments, "--url", server.url, "--api-key", API_KEY]) == status
    printed = capsys.readouterr()
    return printed.out + printed.err


def waiting(server):
    return server.get("/coda/queue").json()["waiting"]


def names(server):
    return [entry["user_name"] for entry in waiting(server)]


def test_the_list_has_who_waits_in_order_and_a_name_is_shown_nowhere_else(server, capsys):
    parked = send(server, ODD_NAME)
    send(server, "short-task", task={})
    server.skip_time(10)
    *_, last = entries = waiting(server)

    assert names(server) == [None, "short-task", ODD_NAME]
    assert [entry["place"] for entry in entries] == [1, 2, 3]
    assert (last["reason"], last["prompt_tokens"], last["rid"]) == ("parked", CONTEXT, parked.rid)
    assert last["task_ms"] > last["waited_ms"] >= 10_000 and last["expected_wait_ms"] > 0
    assert coda(server, capsys, "queue").splitlines()[3].endswith("[bold]Zoë\\t=x")

    coda(server, capsys, "queue", "--priority", f"{ODD_NAME}=1")
    routes = "/coda/status", "/metrics", "/server_info", f"/coda/requests/{parked.rid}"
    assert all("Zo" not in text for text in (server.log, *(server.get(r).text for r in routes)))
    coda(server, capsys, "queue", "--priority", f"{ODD_NAME}=none")


@pytest.mark.admission
@pytest.mark.parametrize("named_by", ["user", "session", "label"])
def test_whoever_is_let_in_takes_the_next_place(server, capsys, named_by):
    send(server, "older")
    chosen = send(server, "chosen", "its-id", {"x-claude-code-prompt-id": named_by})
    label = waiting(server)[names(server).index("chosen")]["session"]
    lines = server.log.count("An operator let in")

    coda(
        server,
        capsys,
        "queue",
        "--admit",
        {"user": "chosen", "session": "its-id"}.get(named_by, label),
    )
    assert names(server)[0] == "chosen"
    server.abort(server.seated[0])
    chosen.result()
    started = list(server.start_times())
    assert started[started.index(server.seated[1].rid) + 1] == chosen.rid
    assert server.log.count("An operator let in") == lines + 1 and "chosen" not in server.log


def test_a_standing_priority_moves_those_who_wait_and_those_who_come(server, capsys):
    send(server, "batch", task={})
    send(server, "person")
    assert names(server) == [None, "batch", "person"]

    assert "Standing priority -5: batch" in coda(server, capsys, "queue", "--priority", "batch=-5")
    send(server, "batch", "another", task={})
    assert names(server) == [None, "person", "batch", "batch"]
    assert "priority -5." in server.log

    coda(server, capsys, "queue", "--priority", "batch=none")
    assert names(server) == [None, "batch", "person", "batch"]


def test_a_person_learns_where_their_own_session_stands(server, capsys):
    send(server, "other")
    send(server, "person", "my/session")
    server.skip_time(10)

    def status_line(session):
        env = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_AUTH_TOKEN": API_KEY}
        given = json.dumps({"session_id": session})
        return subprocess.check_output([STATUS_LINE], input=given, env=os.environ | env, text=True)

    wait_until(lambda: "Waiting" in status_line("my/session"), "the list is fresh")
    told = server.get("/coda/sessions/my%2Fsession").json()
    assert told.keys() == {"state", "ahead", "waited_ms", "expected_wait_ms", "reason"}
    assert status_line("my/session").startswith("Waiting for the server: 2 ahead, about ")
    assert "2 ahead, about " in coda(server, capsys, "queue", "--session", "my/session")
    assert "parked" in coda(server, capsys, "explain", "my/session")
    assert status_line("unknown") == ""
    # The operator's label does not stand in for the id.
    assert server.get(f"/coda/sessions/{waiting(server)[2]['session']}").json() == {"state": "idle"}


def test_an_action_that_cannot_be_done_says_why(server, capsys):
    assert "No waiting request" in coda(server, capsys, "queue", "--admit", "nobody", status=1)
    assert "USER=N" in coda(server, capsys, "queue", "--priority", "batch", status=1)
    for body in ({}, {"admit": " "}, {"user": "a", "priority": 2**63}, {"admit": "a", "user": "a"}):
        assert server.ask("/coda/queue", **body).status_code == 400
    server.post("/coda/settings", enabled=False)
    try:
        assert "enabled is false" in coda(server, capsys, "queue", "--priority", "a=1", status=1)
        assert "settings were changed: enabled=False." in server.log
    finally:
        server.post("/coda/settings", enabled=True)


def test_the_log_has_a_line_when_an_overload_begins_and_when_it_ends(server):
    def lines():
        return [server.log.count(f"Overload has {word}") for word in ("begun", "ended")]

    begun, ended = lines()
    for _ in range(3):
        send(server, "person")
        server.skip_time(2)
    assert lines() == [begun + 1, ended]
    abort_all(server)
    server.skip_time(61)
    wait_until(lambda: lines() == [begun + 1, ended + 1], "it has ended")
