"""A real server reads what a reply waits on, and knows the session when it comes back."""

import pytest

from tests.support.server import tokens, wait_until, words
from tests.support.tiny_model import TOKEN_OF

pytestmark = pytest.mark.admission


def returns(server, tool):
    return server.worker()["tool_returns"].get(tool, 0)


def idle_sessions(server):
    """A reply can reach its client before the scheduling pass that sees it end."""
    wait_until(lambda: not server.worker()["tracked_requests"], "all have ended")
    return server.worker()["idle_sessions"]


def send_generate(server, text):
    server.post("/generate", text=text, sampling_params={"max_new_tokens": 8, "temperature": 0})


def send_chat(server, text, route="/v1/chat/completions", **options):
    messages = [{"role": "user", "content": text}]
    server.post(route, model="tiny", messages=messages, max_tokens=8, temperature=0, **options)


def send_messages(server, text):
    send_chat(server, text, "/v1/messages")


def send_responses(server, text):
    model = server.get("/v1/models").json()["data"][0]["id"]
    server.post("/v1/responses", model=model, input=text, max_output_tokens=8, temperature=0)


@pytest.mark.parametrize("send", [send_generate, send_chat, send_messages, send_responses])
def test_the_tool_is_read_from_the_reply_on_every_route(coda, send):
    history, before = f"{words(100)} call-fast", returns(coda, "fast")
    send(coda, history)
    assert idle_sessions(coda) == {"fast": 1}

    send(coda, f"{history} {words(20)} answer")
    assert idle_sessions(coda) == {"human": 1}
    assert returns(coda, "fast") == before + 1


@pytest.mark.parametrize(("keeps_reply", "cached"), [(True, 208), (False, 144)])
def test_a_continuation_is_known_whether_or_not_its_hit_covers_the_reply(coda, keeps_reply, cached):
    prompt = tokens(160)
    reply = coda.generate(prompt, 49)["output_ids"]
    before = coda.worker()["continuations"]

    # A call that is rendered again forks just before the end of the prompt.
    history = prompt + reply if keeps_reply else prompt[:-1]
    answer = coda.generate(history + tokens(80))

    assert answer["meta_info"]["cached_tokens"] == cached
    assert coda.worker()["continuations"] == before + 1


def test_a_continuation_is_known_when_it_arrives_before_the_next_step(coda):
    history, before = tokens(160), coda.worker()["continuations"]
    with coda.fault("stall-after-replies"):
        for _ in range(3):
            history += tokens(16)
            coda.generate(history)
    assert coda.worker()["continuations"] == before + 2


def test_the_same_prompt_again_and_several_samples_are_no_tool_returns(coda):
    prompt, before = f"{words(100)} call-fast", coda.worker()
    send_chat(coda, prompt)
    send_chat(coda, prompt)
    send_chat(coda, prompt, n=3)

    after = coda.worker()
    assert after["admitted"] >= before["admitted"] + 5
    assert after["continuations"] == before["continuations"]
    assert after["tool_returns"] == before["tool_returns"]


def test_a_hint_names_the_tool(coda):
    sampling = {"max_new_tokens": 8, "temperature": 0, "custom_params": {"coda_waits_on": "ci"}}
    coda.post("/generate", input_ids=[*tokens(50), TOKEN_OF["answer"]], sampling_params=sampling)
    assert idle_sessions(coda) == {"ci": 1}


def test_a_reply_that_was_cut_off_is_not_taken_to_wait_on_a_person(coda):
    coda.generate([*tokens(50), TOKEN_OF["answer"]], 1)
    assert idle_sessions(coda) == {"unknown": 1}


def test_flushing_the_cache_forgets_sessions(coda):
    coda.generate(tokens(50))
    assert coda.worker()["sessions"] == 1
    coda.flush()
    assert coda.worker()["sessions"] == 0
