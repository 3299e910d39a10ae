"""The example Deployment: its manifests, and its own flags on a real server that is restarted."""

import json
import shutil
import time

import anthropic
import openai
import pytest
import requests
import yaml

from tests.support.kubernetes import MANIFESTS, api_server, manifest
from tests.support.overload import CONTEXT, GENEROUS_TARGET, engage, park
from tests.support.server import API_KEY, Server, cached_by_tier, tokens, wait_until, words

POD = manifest("deployment.yaml", "Deployment")["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
FLAGS = dict(flag.partition("=")[::2] for flag in CONTAINER["args"])
DRAIN_S = 10


def server_in(directory, model, store, drain_s):
    """With the manifest's flags, but for those that a tiny model on loopback cannot have."""
    kept = FLAGS.keys() - {"--model-path", "--host", "--port", "--api-key", "--admin-api-key"}
    kept -= {"--hicache-size", "--context-length", "--file-storage-path"}
    flags = [flag for flag in CONTAINER["args"] if flag.partition("=")[0] in kept]
    flags += ["--hicache-storage-backend-extra-config", '{"max_size": "1G"}']
    flags += ["--hicache-storage-prefetch-policy", "wait_complete", "--coda-keep-alive-s", 1]
    flags += ["--max-running-requests", 2, "--coda-drain-s", drain_s, *GENEROUS_TARGET]
    directory.mkdir()
    environment = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(store)}
    return Server(directory, model, *flags, env=environment)


def probe(server, kind):
    """As the kubelet does, with no key."""
    path = CONTAINER[f"{kind}Probe"]["httpGet"]["path"]
    return requests.get(server.url + path, timeout=60).status_code


def streams(server):
    """A waiting stream from each of the real SDKs."""
    chat = {"model": "m", "max_tokens": 8, "stream": True}
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0)
    claude = anthropic.Anthropic(base_url=server.url, auth_token=API_KEY, max_retries=0)
    calls = client.chat.completions.create, claude.messages.create
    return [
        server.in_background(
            lambda call=call: list(call(**chat, messages=[{"role": "user", "content": words(200)}]))
        )
        for call in calls
    ]


def test_the_grace_period_outlasts_the_drain():
    assert POD["spec"]["terminationGracePeriodSeconds"] >= float(FLAGS["--coda-drain-s"]) + 30


@pytest.mark.thorough
def test_a_drain_ends_and_the_next_server_finds_the_kv(tmp_path, tiny_model):
    history, store = tokens(640), tmp_path / "store"
    with server_in(tmp_path / "first", tiny_model, store, DRAIN_S) as first:
        # Its successor starts meanwhile, as in a rolling update.
        second = server_in(tmp_path / "second", tiny_model, store, 0)
        with second:
            first.ready().generate(history)
            assert "KV store" not in first.log
            assert "min_free=0 B" in first.log
            drain(first)
            second.ready()
            assert cached_by_tier(second.generate(history + tokens(8))) == {"storage": 640}

            serve_the_parked_when_there_is_no_limit(second)


def drain(server):
    seated = engage(server)
    parked = park(server, ("parked", tokens(CONTEXT)))
    waiting = streams(server)
    wait_until(lambda: server.worker()["waiting"] == 4, "all wait")
    assert [probe(server, kind) for kind in ("startup", "readiness", "liveness")] == [200] * 3
    config = yaml.safe_load(manifest("llm-d.yaml", "ConfigMap")["data"]["config.yaml"])
    (engine,) = config["plugins"][1]["parameters"]["engineConfigs"]
    assert engine["name"] == POD["metadata"]["labels"]["llm-d.ai/engine-type"]
    names = [name for key, name in engine.items() if key.endswith("Spec")]
    for name in (*names, engine["customMetrics"][0]["metricSpec"]):
        assert f"\n{name}{{" in server.get("/metrics").text
    server.slow_steps(0.05)

    server.terminate()
    began_s = time.monotonic()
    wait_until(lambda: probe(server, "readiness") == 503, "it is not ready")
    assert probe(server, "liveness") == 200
    for request in (*parked, *waiting):
        assert "shutting down" in str(request.exception(timeout=60))
    assert time.monotonic() - began_s >= DRAIN_S / 2
    refusal = server.ask("/v1/messages", model="m", max_tokens=1, messages=[])
    assert (refusal.status_code, refusal.json()["type"]) == (503, "error")
    for request in seated:
        answer = json.loads(str(request.exception(timeout=60)).split("\n")[0])
        assert answer["error"]["code"] == 503
    assert time.monotonic() - began_s >= DRAIN_S
    server.exit_code()


@pytest.mark.thorough
def test_a_drain_spares_an_unstreamed_reply_that_has_begun_whatever_its_id(tmp_path, tiny_model):
    """It outlasts the first half, and is too short for SGLang to report before it ends."""
    with server_in(tmp_path / "server", tiny_model, tmp_path / "store", 30) as server:
        server.ready().limit_running(1)
        server.slow_steps(0.5)
        begun = server.in_background(server.generate, tokens(20), 40, rid="job-10")
        wait_until(lambda: "job-10" in server.start_times(), "it starts")
        waiting = server.in_background(server.generate, tokens(20), rid="job-1")
        wait_until(lambda: "job-1" in server.queue_times(), "it waits")
        server.terminate()
        assert "shutting down" in str(waiting.exception(timeout=60))
        assert len(begun.result()["output_ids"]) == 40
        server.exit_code()


def serve_the_parked_when_there_is_no_limit(server):
    engage(server)
    parked = park(server, *(("parked", tokens(CONTEXT), 3) for _ in range(3)))
    assert (server.worker()["parked"], server.worker()["faults"]) == (3, {})
    server.slow_steps(0.003)
    server.terminate()
    assert [len(request.result()["output_ids"]) for request in parked] == [3] * 3
    server.exit_code()


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("kube-apiserver"), reason="kube-apiserver is not installed")
def test_a_real_api_server_takes_the_manifests(tmp_path):
    misspelt = (MANIFESTS / "deployment.yaml").read_text().replace("livenessProbe", "liveProbe")
    (tmp_path / "misspelt.yaml").write_text(misspelt)
    with api_server(tmp_path) as kubectl:
        files = [word for file in MANIFESTS.glob("*.yaml") for word in ("-f", file)]
        applied = kubectl("apply", "--validate=strict", *files)
        assert (applied.stdout.count(" created"), applied.stderr) == (5, "")
        assert "liveProbe" in kubectl("apply", "--validate=strict", "-f", "misspelt.yaml").stderr
