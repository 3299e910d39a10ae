"""Streams that wait in the queue. The server sends a keep-alive after half a second."""

import anthropic
import httpx
import openai
import pytest
import requests

from tests.support.server import API_KEY, tokens, wait_until, words

pytestmark = pytest.mark.admission

# Without keep-alives the clients would give up before the wait is over.
READ_TIMEOUT_S, WAIT_S = 4, 6


def chat():
    return {
        "model": "m",
        "max_tokens": 8,
        "messages": [{"role": "user", "content": f"{words(50)} answer"}],
    }


def openai_client(server):
    timeout = httpx.Timeout(60, read=READ_TIMEOUT_S)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=API_KEY, timeout=timeout, max_retries=0
    )


def by_openai(server):
    chunks = openai_client(server).chat.completions.create(**chat(), stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def by_openais_assembler(server):
    with openai_client(server).chat.completions.stream(**chat()) as stream:
        reply = stream.get_final_completion()
    assert reply.id and reply.created and reply.model == "m"
    return reply.choices[0].message.content


def by_openai_responses(server):
    client = openai_client(server)
    model = client.models.list().data[0].id
    events = list(client.responses.create(model=model, input=f"{words(50)} answer", stream=True))
    kinds = [event.type for event in events]
    assert kinds.count("response.in_progress") > kinds.count("response.created") == 1
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert len({event.response.id for event in events if hasattr(event, "response")}) == 1
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def by_anthropic(server):
    client = anthropic.Anthropic(
        base_url=server.url, auth_token=API_KEY, timeout=READ_TIMEOUT_S, max_retries=0
    )
    with client.messages.stream(**chat()) as stream:
        return stream.get_final_text()


def not_streamed(server):
    return server.post("/v1/chat/completions", **chat()).json()["choices"][0]["message"]["content"]


@pytest.fixture
def blocker(coda):
    coda.limit_running(1)
    coda.slow_steps(0.05)
    return coda.start("blocker", tokens(50), 3000)


def test_the_real_clients_sit_out_a_wait_longer_than_their_read_time_out(coda, blocker):
    clients = by_openai, by_openais_assembler, by_openai_responses, by_anthropic, not_streamed
    replies = [coda.in_background(client, coda) for client in clients]
    wait_until(lambda: coda.worker()["waiting"] == len(clients), "all are queued")
    wait_until(lambda: coda.worker()["oldest_wait_ms"] > 1e3 * WAIT_S, "they have waited")
    coda.abort(blocker)
    assert [reply.result().strip() for reply in replies] == ["done"] * len(clients)


def test_a_chat_stream_that_is_aborted_after_a_keep_alive_ends(coda, blocker):
    body = chat() | {"stream": True, "rid": "late"}
    url = f"{coda.url}/v1/chat/completions"
    with requests.post(url, json=body, headers=coda.headers, stream=True, timeout=60) as stream:
        coda.post("/abort_request", rid="late")
        assert stream.text.startswith('data: {"id":"","object":""')
        assert stream.text.endswith("data: [DONE]\n\n")
