"""Two real replicas on a Ray cluster of two nodes, behind two gateways. The tests run in order."""

import json
import time
from collections import Counter

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from coda_sglang.cli import main
from tests.support.fleet import Fleet
from tests.support.server import API_KEY, POOL_TOKENS, tokens, wait_until, words

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, tiny_model):
    server = {"model_path": str(tiny_model), "max_total_tokens": 2 * POOL_TOKENS}
    server |= {"enable_metrics": True, "admin_api_key": "admin", "coda_keep_alive_s": 5}
    with Fleet(tmp_path_factory.mktemp("fleet"), **server) as fleet:
        yield fleet.deploy(replicas=2)


def total(fleet, key):
    return sum(worker[key] for worker in fleet.workers().values())


def as_tokens(fleet, parts):
    prompt = [int(word[1:]) for word in " ".join(parts).split()]
    return fleet.post("/generate", input_ids=prompt, sampling_params={"max_new_tokens": 1})


def as_chat(fleet, parts):
    messages = [{"role": "user", "content": part} for part in parts]
    return fleet.post("/v1/chat/completions", model="tiny", messages=messages, max_tokens=1)


def as_messages(fleet, parts):
    """As Claude Code does, it moves a cache marker to the last block."""
    blocks = [{"type": "text", "text": part} for part in parts[1:]]
    blocks[-1]["cache_control"] = {"type": "ephemeral"}
    messages = [{"role": "user", "content": blocks}]
    return fleet.post("/v1/messages", model="m", system=parts[0], messages=messages, max_tokens=1)


def test_metrics_settings_and_stories_cover_every_replica(fleet, capsys):
    reply = as_tokens(fleet, [words(50)])
    told = fleet.get(f"/coda/requests/{reply.json()['meta_info']['id']}").json()
    assert (told["replica"], told["kv_tokens"]["prefill"]) == (reply.headers["x-coda-replica"], 50)
    families = text_string_to_metric_families(requests.get(f"{fleet.url}/metrics", timeout=60).text)
    (load,) = (family for family in families if family.name == "coda_load")
    assert {sample.labels["replica"] for sample in load.samples} == fleet.workers().keys()
    assert fleet.ask("/coda/settings", max_park_s=99).status_code == 401
    assert main(["set", "max_park_s=99", "--url", fleet.url, "--api-key", API_KEY]) == 1
    assert "admin key" in capsys.readouterr().err
    fleet.post("/coda/settings", {"Authorization": "Bearer admin"}, max_park_s=99)
    states = fleet.get("/server_info").json()["internal_states"]
    assert [state["coda"]["settings"]["max_park_s"] for state in states] == [99, 99]


@pytest.mark.parametrize("send", [as_tokens, as_chat, as_messages])
def test_sessions_spread_and_then_stay_put_through_either_gateway(fleet, send):
    def replica_of(parts):
        replica = send(fleet, parts).headers["x-coda-replica"]
        # A tool runs, and meanwhile the other gateway hears of the session.
        time.sleep(1)
        return replica

    preamble = words(600)
    sessions = [[preamble, words(200)] for _ in range(6)]
    homes = [replica_of(parts) for parts in sessions]
    assert sorted(Counter(homes).values()) in ([2, 4], [3, 3])

    for number in (1, 1, 0, 2, 2, 5, 4, 3, 3):
        sessions[number].append(words(40))
        assert replica_of(sessions[number]) == homes[number]


def test_replies_and_errors_equal_a_single_servers(fleet, fcfs):
    prompt, chat = tokens(200), {"messages": [{"role": "user", "content": words(200)}], **GREEDY}

    def answers(server):
        events = server.stream(prompt, 12).text.split("\n\n")
        pieces = server.post("/v1/chat/completions", model="m", stream=True, **chat).text
        refusals = [
            requests.post(server.url + route, data="{", headers=server.headers, timeout=60)
            for route in ("/generate", "/v1/chat/completions", "/v1/messages")
        ]
        return (
            server.generate(prompt, 12)["output_ids"],
            json.loads(events[-3].removeprefix("data: "))["output_ids"],
            server.post("/v1/chat/completions", model="m", **chat).json()["choices"],
            "".join(
                choice["delta"].get("content") or ""
                for event in pieces.split("\n\n")[:-2]
                for choice in json.loads(event.removeprefix("data: "))["choices"]
            ),
            server.post("/v1/messages", model="m", **chat).json()["content"],
            server.get("/v1/models").json()["data"][0]["id"],
            [(refusal.status_code, refusal.json().keys()) for refusal in refusals],
        )

    ours = answers(fleet)
    assert ours == answers(fcfs)
    assert all(ours)


def test_status_has_every_replica_as_a_worker(fleet):
    status = fleet.get("/coda/status").json()
    assert [worker["dp_rank"] for worker in status["workers"]] == [0, 1]
    assert status["features"]["routing"]["enabled"]


def test_the_key_is_enforced_and_no_replica_can_be_reached_around_it(fleet):
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        for route in ("/coda/status", "/server_info", "/v1/models", "/generate"):
            assert requests.get(fleet.url + route, headers=headers, timeout=60).status_code == 401
    assert fleet.get("/flush_cache").status_code == 404
    assert not fleet.get("/server_info").json().get("api_key", "").strip("*").isalnum()

    addresses = [
        connection.laddr
        for server in fleet.servers()
        for connection in server.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert [address.ip for address in addresses] == ["127.0.0.1"] * 2
    for address in addresses:
        url = f"http://127.0.0.1:{address.port}/v1/models"
        assert requests.get(url, headers=fleet.headers, timeout=60).status_code == 401


def test_requests_queue_in_coda_and_a_hang_up_aborts_them(fleet):
    # More than Serve's default limit for a replica, and more than the pools hold.
    streams = [fleet.in_background(fleet.stream, tokens(100), 7000) for _ in range(14)]
    assert wait_until(lambda: total(fleet, "tracked_requests") == 14, "Coda has them all")
    assert total(fleet, "waiting")
    admin = {"Authorization": "Bearer admin"}
    assert fleet.get("/coda/queue").status_code == 401
    listing = fleet.post("/coda/queue", admin, user="batch", priority=-1).json()
    assert {entry["dp_rank"] for entry in listing["waiting"]} == {0, 1}
    assert [entry["user_name"] for entry in listing["priorities"]] == ["batch"]
    assert fleet.ask("/coda/queue", admin, admit="nobody").status_code == 409
    assert fleet.get("/coda/sessions/nobody").json() == {"state": "idle"}
    refused = fleet.ask("/generate", {"x-coda-max-expected-wait-s": "0.1"}, input_ids=tokens(4000))
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "30")
    admitted = total(fleet, "admitted")
    for stream in streams:
        stream.result().close()
    wait_until(lambda: not total(fleet, "tracked_requests"), "all are aborted")
    assert total(fleet, "admitted") < admitted + 8


def test_a_replay_outlives_a_killed_replica_which_ray_replaces(fleet):
    before, admitted = fleet.workers().keys(), total(fleet, "admitted")
    options = "--sessions", 6, "--max-rounds", 20, "--min-rounds", 20, "--length-scale", 0.01
    replay = fleet.in_background(fleet.replay, *options, time_scale=0.02)
    wait_until(lambda: total(fleet, "admitted") > admitted + 10, "the replay is under way")
    streams = {}
    while len(streams) < 2:
        stream = fleet.stream(tokens(100), 3000)
        if streams.setdefault(stream.headers["x-coda-replica"], stream) is not stream:
            stream.close()

    server = fleet.servers()[0]
    doomed = [server, *server.children(recursive=True)]
    server.parent().kill()

    assert not replay.done()
    wait_until(lambda: not any(map(is_alive, doomed)), "no SGLang process outlives its replica")
    (survivor,) = wait_until(lambda: len(alive := fleet.workers()) == 1 and alive, "one is left")
    streams.pop(survivor).close()
    assert "replica serving this request has stopped" in streams.popitem()[1].text[-300:]
    assert (replay.result()["completed"], replay.result()["failed"]) == (120, 0)
    wait_until(lambda: fleet.workers().keys() - before, "it is replaced", timeout_s=400)


@pytest.mark.thorough
def test_replicas_are_removed_and_added_under_load(fleet):
    before, is_done = fleet.workers().keys(), False

    def load():
        replicas = set()
        while not is_done:
            replicas.add(as_tokens(fleet, [words(100)]).headers["x-coda-replica"])
            time.sleep(0.3)
        return replicas

    served = fleet.in_background(load)
    try:
        fleet.deploy(replicas=1)
        wait_until(lambda: len(fleet.servers()) == 1, "the removed replica's server has ended")
        fleet.deploy(replicas=2)
        (added,) = wait_until(lambda: fleet.workers().keys() - before, "one is added")
        wait_until(lambda: fleet.workers()[added]["admitted"] > 2, "it gets requests")
    finally:
        is_done = True
    assert added in served.result()


def test_nothing_left_the_machine(fleet):
    assert fleet.requests_to_the_outside() == []


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
