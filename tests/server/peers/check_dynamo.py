"""Dynamo's front end with two Coda workers, found through files."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from coda_sglang.http.ports import free_port
from tests.support import peers, plain
from tests.support.overload import GENEROUS_TARGET
from tests.support.server import API_KEY, CODA, Client, Server, tokens, wait_until, words

MODEL = "tiny"


class Worker(Server):
    def __init__(self, directory, model, environment):
        directory.mkdir()
        port = free_port()
        flags = "--schedule-policy", "coda", "--enable-metrics", "--served-model-name", MODEL
        flags += "--dyn-tool-call-parser", "hermes", "--page-size", 16, *GENEROUS_TARGET
        command = [sys.executable, "-m", "coda_sglang.dynamo"]
        env = environment | {"DYN_SYSTEM_PORT": str(port)}
        super().__init__(directory, model, *flags, command=command, env=env)
        self.system_url = f"http://127.0.0.1:{port}"
        self.url = f"{self.system_url}/engine"

    def ready(self):
        self.wait_for_log(lambda log: "registration succeeded" in log, self._process)
        return self


class FrontEnd(Client):
    def __init__(self, directory, port, workers):
        self.directory, self.url, self.workers = directory, f"http://127.0.0.1:{port}", workers
        self._threads = ThreadPoolExecutor(16)

    def generate(self, prompt, new_tokens=1, headers=None):
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"nvext": {"extra_fields": ["completion_token_ids"]}}
        reply = self.post("/v1/completions", headers, model=MODEL, **body).json()
        return {"output_ids": reply["nvext"]["completion_token_ids"]}

    def total(self, key):
        return sum(worker.worker()[key] for worker in self.workers)


@pytest.fixture(scope="module")
def front_end(tmp_path_factory, tiny_model):
    directory, port = tmp_path_factory.mktemp("dynamo"), free_port()
    env = {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(directory / "discovery")}
    env |= dict.fromkeys(
        ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_SYSTEM_HOST"), "127.0.0.1"
    )
    env["DYN_HTTP_SSE_KEEP_ALIVE_INTERVAL_MS"] = "500"
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker(directory / n, tiny_model, env)) for n in "ab"]
        assert all(worker.ready() for worker in workers)
        flags = "--http-host", "127.0.0.1", "--http-port", port, "--enable-anthropic-api"
        flags += "--router-mode", "kv", "--no-router-kv-events"
        stack.enter_context(
            peers.running(directory / "server.log", "dynamo.frontend", *flags, env=env)
        )
        front_end = FrontEnd(directory, port, workers)

        def is_serving():
            with contextlib.suppress(requests.ConnectionError):
                return front_end.ask("/v1/completions", model=MODEL, prompt=[20], max_tokens=1).ok

        wait_until(is_serving, "the front end serves")
        yield front_end
        assert [worker.worker()["faults"] for worker in workers] == [{}, {}]


def test_it_gives_a_plain_servers_tokens_and_finds_each_continuation(front_end, plain_replies):
    assert plain.replies_of(front_end) == plain_replies
    assert front_end.total("continuations") == plain.CONTINUATIONS
    assert all(worker.worker()["admitted"] for worker in front_end.workers)


def test_status_settings_and_metrics_are_on_the_system_port(front_end):
    worker = front_end.workers[0]
    for command in (["set", "max_park_s=77"], ["status"]):
        shown = subprocess.run(
            [CODA, *command, "--url", worker.url, "--api-key", API_KEY],
            capture_output=True,
            text=True,
        )
        assert "max_park_s=77" in shown.stdout, shown.stderr
    assert not worker.ask("/coda/settings", max_park_s=5, admin_key="wrong").ok
    assert not worker.ask("/coda/settings", max_park_s=5).ok
    assert worker.status()["settings"]["max_park_s"] == 77
    assert "coda_admitted_total" in requests.get(worker.system_url + "/metrics", timeout=60).text


def test_tool_calls_are_read(front_end):
    tools = [{"type": "function", "function": {"name": "list_files", "parameters": {}}}]
    messages = [{"role": "user", "content": words(100)}]
    front_end.post("/v1/chat/completions", model=MODEL, messages=messages, tools=tools)
    wait_until(
        lambda: any("list_files" in w.worker()["idle_sessions"] for w in front_end.workers),
        "a session waits on the tool",
    )


@pytest.mark.parametrize("header", ["x-dynamo-session-id", "x-claude-code-session-id"])
def test_a_session_id_reaches_coda(front_end, header):
    history, before = tokens(400), front_end.total("continuations")
    for name in ("one", "other", "other"):
        history += tokens(10)
        front_end.generate(history, headers={header: name})
    assert front_end.total("continuations") == before + 1


def test_a_parked_request_gets_keep_alives_and_is_released_or_dropped(front_end):
    # Coda parks only where most of the traffic is sessions.
    while min(worker.worker()["continuations"] for worker in front_end.workers) < 60:
        history = tokens(800)
        for _ in range(20):
            history += tokens(1)
            front_end.generate(history)
    for worker in front_end.workers:
        worker.post("/coda/settings", max_park_s=600, park_budget=1, admin_key=API_KEY)
        (worker.directory / "stall-after-replies").touch()
    replies = []

    def are_both_full():
        replies.append(front_end.in_background(front_end.generate, tokens(1_800), 100))
        wait_until(lambda: front_end.total("tracked_requests") == len(replies), "it has come")
        return all(worker.worker()["parked"] for worker in front_end.workers)

    wait_until(are_both_full, "both have parked a request")
    parked = front_end.total("parked")
    body = {"model": MODEL, "prompt": tokens(1_800), "stream": True}
    with requests.post(
        front_end.url + "/v1/completions", json=body, stream=True, timeout=60
    ) as held:
        lines = held.iter_lines(1)
        assert next(lines).startswith(b":")
        assert front_end.total("parked") == parked + 1
    wait_until(lambda: front_end.total("parked_aborts") == 1, "the hang-up reaches it")
    for worker in front_end.workers:
        (worker.directory / "stall-after-replies").unlink()
    assert all(reply.result()["output_ids"] for reply in replies)
