"""Coda on both sides. The last test kills the prefill server."""

import json
import socket
import subprocess

import pytest

from tests.support import plain
from tests.support.live_settings import each_live_setting
from tests.support.server import API_KEY, CODA, tokens, wait_until
from tests.support.split import Pair

TIMEOUT_S, CONTEXT, LONG = 4, 850, 3_584


@pytest.fixture(scope="module")
def pair(tmp_path_factory, tiny_model):
    flags = "--schedule-policy", "coda", "--enable-metrics", "--coda-keep-alive-s", 0.5
    # A budget of 1 lets no newcomer in before the bound.
    prefill = *flags, "--coda-max-park-s", 60, "--coda-park-budget", 1
    decode = *flags, "--max-total-tokens", 16_384
    times_s = {
        "BOOTSTRAP_TIMEOUT": TIMEOUT_S,
        "HEARTBEAT_INTERVAL": 2,
        "DEFERRED_DECODE_KV_RELEASE_TIMEOUT": 2,
    }
    env = {f"SGLANG_DISAGGREGATION_{name}": str(value) for name, value in times_s.items()}
    with Pair(tmp_path_factory.mktemp("split"), tiny_model, prefill, decode, env=env) as pair:
        yield pair.ready()


def fill_prefill_server(pair):
    """A long prefill takes the cache for seven slow steps. Returns its halves, and a history."""
    history = tokens(200)
    for _ in range(40):
        history += tokens(1)
        pair.generate(history)
    pair.prefill.slow_steps(1)
    long = pair.halves(tokens(LONG))
    wait_until(lambda: long[0].rid in pair.prefill.start_times(), "it starts")
    return long, history


def wait_until_parked(pair, count):
    wait_until(lambda: pair.prefill.worker()["parked"] == count, f"{count} are parked")


def assert_nothing_is_left(pair):
    pair.prefill.slow_steps(None)
    for side in pair.sides:
        side.wait_until_empty()
        assert side.worker()["faults"] == {}


def explain(server, name):
    command = [CODA, "explain", name, "--url", server.url, "--api-key", API_KEY]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_they_give_a_plain_servers_tokens_and_both_find_each_continuation(pair, plain_replies):
    assert plain.replies_of(pair) == plain_replies
    for name, side in zip(("prefill", "decode"), pair.sides, strict=True):
        worker = side.worker()
        assert (worker["side"], worker["continuations"]) == (name, plain.CONTINUATIONS)
        assert worker["recomputed_tokens"] == 0
        wait_until(lambda: side.metric("coda_side", side=name) == 1, "it is exported")  # noqa: B023
        assert side.get("/health_generate").ok
    assert_nothing_is_left(pair)


def test_a_parked_request_holds_no_memory_outlasts_the_time_out_and_is_served(pair):
    _, history = fill_prefill_server(pair)
    prompt = tokens(CONTEXT)
    parked = pair.in_background(pair.generate, prompt, 8)
    wait_until_parked(pair, 1)
    assert pair.decode.worker()["waiting"] == 1
    assert pair.decode_tokens_in_use() == LONG
    assert pair.generate(history + tokens(8))["meta_info"]["cached_tokens"] >= 200
    assert not parked.done()

    reply = parked.result()
    story = pair.decode.get(f"/coda/requests/{reply['meta_info']['id']}").json()
    assert story["waited_for_ms"]["peer"] > TIMEOUT_S * 1000
    assert f"other side knows it as {story['room']}" in explain(pair.decode, story["rid"])
    assert all(part in explain(pair.prefill, story["room"]) for part in ("on prefill", "parked"))
    pair.prefill.slow_steps(None)
    assert pair.generate(prompt, 8)["output_ids"] == reply["output_ids"]
    assert_nothing_is_left(pair)


def test_a_parked_request_that_ends_on_either_side_ends_on_the_other(pair):
    fill_prefill_server(pair)
    ended_on_prefill, ended_on_decode = (pair.halves(tokens(CONTEXT)) for _ in range(2))
    body = json.dumps({"input_ids": tokens(CONTEXT), "stream": True})
    head = f"POST /generate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {API_KEY}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", int(pair.url.rpartition(":")[2]))) as hangs_up:
        hangs_up.sendall((head + body).encode())
        wait_until_parked(pair, 3)
    admitted = pair.prefill.worker()["admitted"]
    pair.prefill.post("/abort_request", rid=ended_on_prefill[0].rid)
    pair.decode.post("/abort_request", rid=ended_on_decode[1].rid)

    assert ended_on_prefill[1].result().status_code == 503
    assert not ended_on_decode[0].result().ok
    wait_until_parked(pair, 0)
    assert_nothing_is_left(pair)
    assert pair.prefill.worker()["admitted"] == admitted


def test_the_decode_server_keeps_a_stream_alive_until_it_is_called(pair):
    room = {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": pair.bootstrap_port,
        "bootstrap_room": 1,
    }
    with pair.decode.stream(tokens(CONTEXT), 2, **room) as stream:
        assert next(stream.iter_lines(1)).startswith(b":")
    assert_nothing_is_left(pair)


def test_a_half_that_never_meets_the_other_gets_a_retryable_error(pair):
    (alone,) = pair.halves(tokens(CONTEXT), sides=[pair.decode])
    wait_until(lambda: pair.decode.worker()["waiting"], "it waits")
    assert pair.decode_tokens_in_use() == 0
    assert alone.result().status_code == 503
    assert_nothing_is_left(pair)


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_every_live_setting_can_change_on_either_side(pair, side):
    for _ in each_live_setting(getattr(pair, side)):
        assert pair.generate(tokens(CONTEXT), 4)["output_ids"]
    assert_nothing_is_left(pair)


def test_coda_queue_says_that_it_has_nothing_to_show(pair):
    command = [CODA, "queue", "--url", pair.prefill.url, "--api-key", API_KEY]
    assert "Split servers" in subprocess.run(command, capture_output=True, text=True).stderr


def test_after_a_fault_on_the_prefill_server_its_parked_requests_are_called(pair):
    fill_prefill_server(pair)
    _, parked = pair.halves(tokens(CONTEXT))
    wait_until_parked(pair, 1)
    with pair.prefill.fault("break-decisions"):
        wait_until(lambda: pair.prefill.worker()["faults"], "it has failed")
    pair.prefill.slow_steps(None)
    assert parked.result().ok
    pair.prefill.skip_time(61)
    assert pair.prefill.status()["features"]["admission"]["enabled"]


def test_the_death_of_the_prefill_server_leaves_nothing_on_the_decode_server(pair):
    long, _ = fill_prefill_server(pair)
    parked = pair.halves(tokens(CONTEXT))
    wait_until_parked(pair, 1)
    pair.prefill.__exit__()
    assert all(halves[1].result().status_code >= 500 for halves in (long, parked))
    pair.decode.wait_until_empty()
