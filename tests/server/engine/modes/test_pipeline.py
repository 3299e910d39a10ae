"""A pipeline of two stages, with one layer and two, and clocks that differ. It stops at the end."""

import pytest

from tests.support import plain, probe
from tests.support.live_settings import each_live_setting
from tests.support.overload import GENEROUS_TARGET, park_and_release
from tests.support.server import Server, tokens, wait_until
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("three-layers"), layers=3)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    flags = ["--schedule-policy", "coda", "--pp-size", 2, "--enable-metrics", *GENEROUS_TARGET]
    flags += ["--enable-hierarchical-cache", "--hicache-ratio", 1.25, "--page-size", 16]
    flags += ["--coda-tau-ms", 100, "--coda-max-wait-ms", 400]
    env = {probe.SKEW_VARIABLE: "1", "TORCHDYNAMO_DISABLE": "1", "SGLANG_PP_LAYER_PARTITION": "1,2"}
    with Server(tmp_path_factory.mktemp("pipeline"), model, *flags, env=env) as server:
        yield server


def test_it_gives_a_plain_servers_tokens_and_finds_each_continuation(server, model, tmp_path):
    with Server(tmp_path, model) as reference:
        expected = plain.replies_of(reference.ready())
    assert plain.replies_of(server.ready()) == expected
    assert server.worker()["continuations"] == plain.CONTINUATIONS
    wait_until(
        lambda: server.metric("coda_admitted_total") == server.worker()["admitted"],
        "one stage alone has exported them",
    )


def test_the_stages_decide_alike_under_overload_and_with_a_host_tier(server):
    park_and_release(server)
    history = tokens(900)
    server.generate(history)
    server.push_off_device()
    server.generate([tokens(2_500), history + tokens(8), tokens(700), tokens(20)], 8)
    replay = server.replay("--sessions", 12, "--max-rounds", 5, "--length-scale", 0.01)

    worker = server.worker()
    assert (replay["completed"], worker["faults"]) == (60, {})
    assert worker["host_tokens"] and worker["admitted_ahead"]
    assert 0 < worker["admitted_overdue"] < worker["admitted"]
    assert server.prefills(rank=0) == server.prefills(rank=1)


def test_a_long_prefill_is_set_aside_once_its_chunks_have_left_the_pipeline(server):
    server.reset()
    before, prompts = server.worker()["set_aside"], [tokens(3_000), tokens(600)]
    server.slow_steps(0.1)
    replies = [server.start("long", prompts[0], 8), server.submit("short", prompts[1], 8)]
    outputs = [reply.result()["output_ids"] for reply in replies]
    server.reset()
    assert server.worker()["set_aside"] == before + 1
    assert [server.generate(prompt, 8)["output_ids"] for prompt in prompts] == outputs


def test_it_serves_under_every_live_setting(server):
    for _ in each_live_setting(server.ready()):
        assert len(server.generate([tokens(100) for _ in range(5)], 2)) == 5


def test_a_fault_in_one_stage_stops_the_server_and_does_not_hang_it(server):
    with server.fault("break-second-ranks-decisions"):
        server.in_background(server.generate, tokens(100))
        assert server.exit_code()
    assert "this server cannot go on" in server.log
