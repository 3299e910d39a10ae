"""A template like Qwen's: what it and its clients lose of the cache, and the cures."""

import subprocess

import pytest

from tests.support.server import API_KEY, CODA, Server, wait_until, words
from tests.support.tiny_model import STRICT_TEMPLATE, write_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.admission]

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {}}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prefixes")
    model = write_tiny_model(
        directory / "model",
        cue_with_tools="call-list",
        template="{{ 't20 ' * 30 if 'shown' in tools | string }}" + STRICT_TEMPLATE,
        reads_any_text=True,
    )
    flags = "--schedule-policy", "coda", "--coda-keep-prefixes", "--enable-metrics"
    flags += "--served-model-name", "tiny", "--tool-call-parser", "qwen"
    with Server(directory, model, *flags) as server:
        yield server.ready()
        assert server.worker()["faults"] == {}


def last_story(server):
    return server.get(f"/coda/requests/{list(server.start_times())[-1]}").json()


def say(role, count):
    return {"role": role, "content": words(count)}


def coda(server, *arguments):
    command = [CODA, *arguments, "--url", server.url, "--api-key", API_KEY]
    return " ".join(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    )


def tool_loop_and_second_prompt(server, **options):
    messages = [say("system", 600), say("user", 30)]
    for _ in range(3):
        server.post("/v1/chat/completions", model="tiny", messages=messages, tools=TOOLS, **options)
        call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        messages.append(
            {"role": "assistant", "reasoning_content": words(100), "tool_calls": [call]}
        )
        messages.append(say("tool", 300) | {"tool_call_id": "1"})
    messages[-1]["content"] += " answer"
    server.post("/v1/chat/completions", model="tiny", messages=messages, **options)
    messages += [say("assistant", 5), say("user", 30)]
    server.post("/v1/chat/completions", model="tiny", messages=messages, max_tokens=1, **options)
    return last_story(server)


def test_the_templates_loss_is_foretold_counted_and_cured(server):
    assert """--default-chat-template-kwargs '{"keep_thoughts": true}'""" in server.log
    before = server.worker()["continuations"]
    story = tool_loop_and_second_prompt(server, temperature=0)

    lost, worker = story["lost_tokens"]["rewritten"], server.worker()
    # Of the 900 tokens of tool results, whole passages count. The second prompt is new.
    assert 700 < lost == story["recomputed_tokens"] <= 900 < story["kv_tokens"]["prefill"]
    assert story["rewrite"] == {"kind": "last_loop", "at_token": story["kv_tokens"]["device"]}
    assert (worker["continuations"] - before, worker["lost_tokens"]["rewritten"]) == (4, lost)
    wait_until(
        lambda: server.metric("coda_lost_tokens_total", cause="rewritten") == lost, "it is exported"
    )
    assert f"{lost:,} rewritten by" in coda(server, "explain", story["rid"])
    ending = coda(server, "status").partition("The largest avoidable loss")[2]
    assert all(part in ending for part in (f"{lost:,} tokens", "last tool loop", "keep_thoughts"))

    cured = tool_loop_and_second_prompt(
        server, temperature=0, chat_template_kwargs={"keep_thoughts": True}
    )
    assert (cured["rewrite"], cured["recomputed_tokens"]) == (None, 0)


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/chat/completions"])
def test_a_late_developer_message_leaves_the_history_cached(server, route):
    def send(messages):
        body = {"input": messages, "max_output_tokens": 1}
        server.post(
            route,
            model="tiny",
            **body if "resp" in route else {"messages": messages, "max_tokens": 1},
        )
        return last_story(server)["kv_tokens"]

    messages = [say("system", 100), say("developer", 50), say("user", 1_000)]
    first = send(messages)
    second = send([*messages, say("assistant", 5), say("developer", 40), say("user", 5)])
    assert second["device"] == sum(first.values())
    assert second["prefill"] >= 50


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_request_that_may_call_no_tool_finds_its_history(server, route):
    """The template puts only a tool of this name at the top of the prompt."""
    messages, function = [say("user", 1_000)], {"name": "shown", "parameters": {}}
    tools = [{"type": "function", "function": function}]
    body = {
        "/v1/chat/completions": {"messages": messages, "max_tokens": 1, "tools": tools},
        "/v1/responses": {
            "input": messages,
            "max_output_tokens": 1,
            "tools": [{"type": "function", **function}],
        },
        "/v1/messages": {
            "messages": messages,
            "max_tokens": 1,
            "tools": [{"name": "shown", "input_schema": {"type": "object"}}],
        },
    }[route]
    server.post(route, model="tiny", **body)
    messages += [say("assistant", 5), say("user", 30)]
    none = {"type": "none"} if route == "/v1/messages" else "none"
    server.post(route, model="tiny", tool_choice=none, **body)
    assert last_story(server)["kv_tokens"]["device"] > 1_000


def test_sessions_share_a_system_prompt_whatever_their_billing_lines(server):
    system = {"type": "text", "text": words(500)}
    for line in ("cc_version=1; cch=t20;", "cc_version=2;"):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: {line}"}
        server.post(
            "/v1/messages",
            model="tiny",
            max_tokens=1,
            system=[billing, system],
            messages=[say("user", 9)],
        )
    assert last_story(server)["kv_tokens"]["device"] > 500
