"""A real LiteLLM, with the example's settings, in front of two real servers."""

import contextlib
import os
import signal
import subprocess
import uuid

import pytest
import requests

from coda_sglang.http.ports import free_port
from tests.support.agents import ROOT
from tests.support.server import API_KEY, Server, tokens, wait_until, words

LITELLM, KEY = ROOT / ".tools/litellm/bin/litellm", "sk-only-for-this-test"
pytestmark = pytest.mark.skipif(not LITELLM.exists(), reason="make test-agents installs LiteLLM")


@pytest.fixture(scope="module")
def servers(tmp_path_factory, tiny_model):
    flags = "--schedule-policy", "coda", "--served-model-name", "MODEL"
    with (
        Server(tmp_path_factory.mktemp("first"), tiny_model, *flags) as first,
        Server(tmp_path_factory.mktemp("second"), tiny_model, *flags) as second,
    ):
        yield first.ready(), second.ready()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, servers):
    home, port = tmp_path_factory.mktemp("litellm"), free_port()
    settings = (ROOT / "examples/litellm.yaml").read_text()
    (home / "litellm.yaml").write_text(settings.replace('wait-s: "60"', 'wait-s: "1"'))
    env = {"HOME": str(home), "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": KEY}
    env |= {"FIRST_URL": f"{servers[0].url}/v1", "SECOND_URL": f"{servers[1].url}/v1"}
    flags = "--host", "127.0.0.1", "--port", str(port), "--telemetry", "False"
    with open(home / "log", "w") as log:
        process = subprocess.Popen(
            [LITELLM, "--config", "litellm.yaml", *flags],
            cwd=home,
            env=env | {"CODA_API_KEY": API_KEY, "PATH": os.defpath},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def is_up():
        assert process.poll() is None, (home / "log").read_text()[-4000:]
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/health/liveliness", timeout=60).ok

    try:
        wait_until(is_up, "LiteLLM is up", timeout_s=180)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ask(gateway, route, session, messages):
    headers = {"Authorization": f"Bearer {KEY}", "x-claude-code-session-id": session}
    body = {"input" if route == "responses" else "messages": messages, "stream": True}
    body |= {"model": "MODEL", "max_output_tokens" if route == "responses" else "max_tokens": 16}
    reply = requests.post(f"{gateway}/v1/{route}", json=body, headers=headers, timeout=60)
    assert reply.ok and "done" in reply.text, reply.text


@pytest.mark.parametrize("route", ["chat/completions", "messages", "responses"])
def test_a_new_session_moves_from_a_full_server_and_goes_on_at_the_second(servers, gateway, route):
    first, second = servers
    first.reset()
    session, messages = str(uuid.uuid4()), [{"role": "user", "content": f"{words(200)} answer"}]
    refused, admitted = first.worker()["refused"]["expected_wait"], second.worker()["admitted"]
    ask(gateway, route, str(uuid.uuid4()), [{"role": "user", "content": f"{words(9)} answer"}])
    assert second.worker()["admitted"] == admitted

    first.limit_running(1)
    first.slow_steps(0.05)
    first.start("blocker", tokens(50), 3000)
    ask(gateway, route, session, messages)
    assert first.worker()["refused"]["expected_wait"] == refused + 1

    # LiteLLM tries the first server again, which knows that it never had this task.
    messages += [{"role": "assistant", "content": "done"}, {"role": "user", "content": "answer"}]
    ask(gateway, route, session, messages)
    assert second.worker()["admitted"] == admitted + 2
    assert second.get(f"/coda/requests/{session}").json()["kv_tokens"]["device"] >= 200
