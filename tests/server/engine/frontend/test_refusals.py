"""A full server's answer on each route."""

import pytest

from tests.support.overload import (
    CONTEXT,
    LONG_TASK,
    QUEUE_LIMIT,
    abort_all,
    engage,
    take_both_seats,
)
from tests.support.server import tokens, wait_until, words

IMPATIENT = {"x-coda-max-expected-wait-s": "0.5"}
ROUTES = "/generate", "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
TOOLS = [{"type": "function", "function": {"name": "bash"}}]


@pytest.fixture
def server(paced):
    engage(paced)
    yield paced
    abort_all(paced)
    paced.post("/coda/settings", max_expected_wait_s=0)


def ask(server, route, headers=None, **more):
    text, model = words(50), server.get("/v1/models").json()["data"][0]["id"]
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 4}
    bodies = {"text": text}, {"prompt": text}, chat, chat, {"input": text}
    return server.ask(route, headers, model=model, **bodies[ROUTES.index(route)] | more)


def refusals(server):
    return server.worker()["refused"]


@pytest.mark.admission
def test_past_the_queues_limit_each_route_answers_503_streamed_or_not(server):
    for _ in range(QUEUE_LIMIT - 1):
        server.submit("queued", tokens(CONTEXT))
    before = refusals(server)["queue_full"]
    for route in ROUTES:
        for stream in (False, True):
            reply = ask(server, route, stream=stream)
            assert (reply.status_code, reply.headers.get("retry-after")) == (503, "30"), route
            assert reply.json()["error"]["message"].startswith("The server is too busy.")
            assert (reply.json().get("type") == "error") == (route == "/v1/messages")
    assert refusals(server)["queue_full"] == before + 10
    wait_until(lambda: server.metric("coda_refused_total") >= before + 10, "they are exported")


@pytest.mark.admission
def test_a_new_task_is_refused_if_it_would_wait_for_longer_than_it_accepts(server):
    before = server.worker()
    # SGLang's own abort would end this one too, since the refused request's id begins its id.
    bystander = server.submit("job", tokens(CONTEXT))
    for route, more in (("/v1/messages", {}), ("/generate", {"rid": "job"})):
        reply = ask(server, route, IMPATIENT, stream=True, **more)
        assert reply.status_code == 503 and "would wait for about" in reply.text
    after = server.worker()
    assert after["refused"]["expected_wait"] == before["refused"]["expected_wait"] + 2
    assert (after["parked_aborts"], bystander.done()) == (before["parked_aborts"], False)


def test_the_operators_limit_spares_a_task_under_way_and_one_that_accepts_any_wait(server):
    server.post("/coda/settings", max_expected_wait_s=0.5)
    before, result = refusals(server), {"role": "tool", "content": "ok", "tool_call_id": "1"}
    begun_elsewhere = {"messages": [{"role": "user", "content": words(50)}, result], "tools": TOOLS}
    spared = [
        server.submit("under-way", tokens(CONTEXT), headers=LONG_TASK),
        server.submit("patient", tokens(CONTEXT), headers={"x-coda-max-expected-wait-s": "0"}),
        server.in_background(ask, server, "/v1/chat/completions", **begun_elsewhere),
    ]
    wait_until(
        lambda: server.worker()["waiting"] + refusals(server)["expected_wait"] >= 4, "all came"
    )

    opening = ask(server, "/v1/chat/completions", {"x-session-id": "new"}, tools=TOOLS)
    assert opening.status_code == 503
    assert not any(request.done() for request in spared)
    assert refusals(server)["expected_wait"] > before["expected_wait"]


def test_a_task_that_went_elsewhere_is_sent_there_again_until_it_has_started_here(server):
    def turn(headers):
        call = {"role": "assistant", "content": words(5)}
        result = {"role": "tool", "content": words(20), "tool_call_id": "1"}
        messages.extend([call, result] if messages else [{"role": "user", "content": words(200)}])
        more = {"messages": list(messages), "tools": TOOLS}
        return server.in_background(ask, server, "/v1/chat/completions", headers, **more)

    messages = []
    assert [turn(IMPATIENT).result().status_code for _ in range(2)] == [503, 503]
    abort_all(server)
    assert turn(IMPATIENT).result().ok
    take_both_seats(server)
    under_way = turn(IMPATIENT)
    wait_until(lambda: server.worker()["oldest_wait_ms"] > 3000 or under_way.done(), "it is judged")
    assert not under_way.done()


def test_a_limit_that_is_no_number_gets_400(paced):
    reply = ask(paced, "/generate", {"x-coda-max-expected-wait-s": "soon"})
    assert reply.status_code == 400 and "number of seconds" in reply.text
