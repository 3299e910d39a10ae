"""What an operator can learn of one request's wait."""

import json
import subprocess

import pytest
import requests

from tests.support.overload import CONTEXT, engage, park
from tests.support.server import API_KEY, CODA, tokens, wait_until, words

pytestmark = pytest.mark.admission


def story(server, rid):
    return server.get(f"/coda/requests/{rid}").json()


def longest(told):
    return max(told["waited_for_ms"], key=told["waited_for_ms"].get)


def waiting_for(server, reason, prompt):
    request = server.submit(reason, prompt)
    wait_until(lambda: story(server, request.rid).get("waited_for_ms", {}).get(reason), reason)
    return request


def test_a_parked_request_is_explained_while_it_waits_and_in_its_reply(paced):
    seated = engage(paced)
    (late,) = park(paced, ("parked", tokens(CONTEXT)))
    paced.skip_time(30)
    told = story(paced, late.rid)
    assert (told["state"], longest(told), told["kv_tokens"]) == ("waiting", "parked", None)
    assert told["task"]["earlier_requests"] >= 60
    paced.abort(seated[0])
    in_reply = late.result()["meta_info"]["coda"]
    assert in_reply["waited_ms"] >= 40_000
    assert in_reply.items() <= story(paced, late.rid).items()
    command = [CODA, "explain", late.rid, "--url", paced.url, "--api-key", API_KEY]
    said = subprocess.run(command, capture_output=True, text=True).stdout
    assert " s parked, behind shorter tasks" in said and "of its task" in said


def test_a_wait_for_memory_and_one_behind_a_prefill(coda):
    coda.slow_steps(0.3)
    blocker = coda.start("blocker", tokens(2600), 300)
    assert longest(coda.generate(tokens(600))["meta_info"]["coda"]) == "prefill"
    large = waiting_for(coda, "memory", tokens(2000))
    coda.skip_time(2)
    coda.abort(blocker)
    assert longest(large.result()["meta_info"]["coda"]) == "memory"


def test_a_wait_for_the_store(paced):
    history = tokens(800)
    paced.generate(history)
    paced.flush()
    with paced.fault("hold-store"):
        stored = waiting_for(paced, "fetch", history + tokens(8))
        paced.skip_time(3)
    told = stored.result()["meta_info"]["coda"]
    assert longest(told) == "fetch"
    assert told["kv_tokens"] == {"device": 0, "host": 0, "storage": 800, "prefill": 8}


def test_kv_that_was_lost_counts_as_computed_again(coda):
    history, before = tokens(800), coda.worker()["recomputed_tokens"]
    coda.generate(history)
    # Coda's own eviction order might keep it.
    coda.post("/coda/settings", enabled=False)
    try:
        for _ in range(12):
            coda.generate(tokens(2000))
    finally:
        coda.post("/coda/settings", enabled=True)
    for page in (coda.directory / "store").rglob("*.bin"):
        page.unlink()
    told = coda.generate(history + tokens(8))["meta_info"]["coda"]
    assert told["recomputed_tokens"] == told["lost_tokens"]["evicted"] == 800
    assert coda.worker()["recomputed_tokens"] == before + 800


def test_every_event_of_a_stream_has_it(coda):
    lines = coda.stream(tokens(50), 5).text.splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    assert {event["meta_info"]["coda"]["kv_tokens"]["prefill"] for event in events} == {50}


def test_each_routes_id_leads_to_it_behind_the_key(coda):
    chat = {"model": "m", "max_tokens": 2, "messages": [{"role": "user", "content": words(9)}]}
    rids = [coda.post("/v1/chat/completions", **chat).json()["id"]]
    for stream in (False, True):
        rids.append(coda.post("/v1/messages", **chat, stream=stream).headers["request-id"])
    wait_until(lambda: [story(coda, rid)["on_time"] for rid in rids] == [True] * 3, "all end")
    assert requests.get(f"{coda.url}/coda/requests/{rids[0]}", timeout=60).status_code == 401
    assert coda.get("/coda/requests/never").status_code == 404
