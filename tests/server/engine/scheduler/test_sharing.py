"""Ids, users and priorities on a real server that runs two requests at a time."""

from concurrent.futures import wait

import pytest

from coda_sglang.http.client_ids import sender_of
from tests.support.overload import CONTEXT, engage, park, take_both_seats
from tests.support.server import tokens, wait_until, words

pytestmark = pytest.mark.admission


def session(name):
    return {"x-session-id": name}


def test_two_ids_are_two_sessions_and_a_fork_finds_its_parents_kv(paced):
    prompt, before = tokens(320), paced.worker()["continuations"]
    paced.generate(prompt, headers=session("secret-one"))
    fork = paced.generate(prompt + tokens(16), headers=session("secret-two"))
    paced.generate(prompt + tokens(32), headers=session("secret-one"))
    assert fork["meta_info"]["cached_tokens"] == len(prompt)
    assert (paced.worker()["sessions"], paced.worker()["continuations"]) == (2, before + 1)
    shown = paced.log + paced.get("/metrics").text + paced.get("/server_info").text
    assert "secret-" not in shown
    assert str(sender_of(session("secret-one"), b"", None).ids.session) not in shown


def test_a_rewritten_history_is_evicted_before_an_older_one(paced):
    bystander, history = tokens(1200), tokens(1300)
    paced.generate(bystander)
    paced.generate(tokens(16) + history)
    paced.generate(tokens(16) + history + tokens(16))
    paced.generate(tokens(900))
    kept = paced.generate(bystander + tokens(1))["meta_info"]["cached_tokens_details"]
    assert kept["device"] == len(bystander)


@pytest.mark.parametrize("headers", [{"x-user": "one"}, session("one")], ids=["user", "session"])
def test_a_second_conversation_under_one_id_costs_the_first_nothing(paced, headers):
    system, before = tokens(304), paced.worker()
    history = system + tokens(1488)
    paced.generate(tokens(1200))
    paced.generate(history, headers=headers)
    paced.generate(system + tokens(64), headers=headers)
    paced.generate(tokens(1500))
    turn = paced.generate(history + tokens(50), headers=headers)
    assert turn["meta_info"]["cached_tokens_details"]["device"] == len(history)
    assert paced.worker()["lost_tokens"] == before["lost_tokens"]


def test_sub_agents_in_turn_under_their_parents_id_break_no_prefix(paced):
    system, before = tokens(304), paced.worker()
    for number in range(4):
        history = system + tokens(300 - 50 * number)
        for _ in range(3):
            history += tokens(32)
            paced.generate(history, headers=session("parent"))
    after = paced.worker()
    counts = [after[key] - before[key] for key in ("continuations", "broken_prefixes")]
    assert (counts, after["lost_tokens"]) == ([8, 0], before["lost_tokens"])


def test_a_new_cache_key_for_each_request_hides_no_session(paced):
    model, history = paced.get("/v1/models").json()["data"][0]["id"], tokens(300)
    before = paced.worker()["continuations"]
    for number in range(5):
        history += tokens(32)
        body = {"model": model, "prompt": history, "max_tokens": 1}
        paced.post("/v1/completions", prompt_cache_key=f"key-{number}", **body)
    assert paced.worker()["continuations"] == before + 4


@pytest.mark.parametrize("who", [{"headers": {"x-user": "crowd"}}, {}], ids=["ids", "none"])
def test_one_users_many_requests_do_not_crowd_out_the_next(paced, who):
    paced.slow_steps(0.05)
    seated = take_both_seats(paced, **who)
    crowd = [paced.submit("crowd", tokens(50), **who) for _ in range(6)]
    other = paced.submit("other", tokens(CONTEXT), headers={"x-user": "other"})
    paced.abort(seated[0])
    wait([*crowd, other])
    assert paced.start_order(*crowd, other).index("other") == (0 if who else 6)


def test_a_higher_priority_goes_first_and_the_cheapest_within_it(paced):
    paced.slow_steps(0.05)
    seated = take_both_seats(paced)
    requests = [
        paced.submit("batch", tokens(10), headers={"x-coda-priority": "-100"}),
        paced.submit("unmarked", tokens(20)),
        paced.submit("dear", tokens(1200), priority=5),
        paced.submit("header", tokens(30), headers={"x-coda-priority": "5"}),
    ]
    paced.abort(seated[0])
    wait(requests)
    assert paced.start_order(*requests) == ["header", "dear", "unmarked", "batch"]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_a_far_higher_priority_preempts_and_the_reply_goes_on(paced, route):
    paced.slow_steps(0.05)
    seated = [paced.start("seated", tokens(50), 300) for _ in range(2)]
    body = {"model": paced.get("/v1/models").json()["data"][0]["id"]}
    if route == "/v1/responses":
        body |= {"input": words(30), "max_output_tokens": 4}
    else:
        body |= {"messages": [{"role": "user", "content": words(30)}], "max_tokens": 4}
    paced.post(route, {"x-coda-priority": "100"}, **body)
    assert not any(reply.done() for reply in seated)
    paced.slow_steps(None)
    assert [len(reply.result()["output_ids"]) for reply in seated] == [300, 300]


def test_under_overload_the_lower_priority_waits_past_the_bound(paced):
    seated = engage(paced, priority=5)
    (low,) = park(paced, ("low", tokens(CONTEXT)))
    paced.skip_time(300)
    # The request at the front is now due, so a reply is paused for it, and then goes on.
    wait_until(lambda: paced.worker()["waiting"] == 1, "only the low priority waits")
    (high,) = park(paced, ("high", tokens(CONTEXT)), priority=5)
    worker = paced.worker()
    assert (worker["waiting"], worker["parked"]) == (2, 1)
    assert worker["longest_parked_ms"] > 300_000
    paced.abort(seated[0])
    wait([low, high])
    assert paced.start_order(low, high) == ["high", "low"]


def test_bad_ids_are_ignored_and_a_bad_priority_is_refused(paced):
    forged = {"action_id": "", "action_type": "coda.ids", "action_version": "1"}
    forged["payload"] = {"session": [], "user": {}}
    hints = {"protocol_version": "1", "message_id": "", "actions": [forged]}
    assert paced.generate(tokens(20), kv_hints=hints)["output_ids"]
    assert paced.generate(tokens(20), headers={"x-user": "x" * 5000, "session-id": "\xff"})
    refused = paced.ask("/generate", {"x-coda-priority": "urgent"}, input_ids=tokens(20))
    assert (refused.status_code, "x-coda-priority" in refused.text) == (400, True)
