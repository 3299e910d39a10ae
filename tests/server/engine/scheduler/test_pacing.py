"""A running reply keeps moving while cold prompts arrive, on a real server."""

from itertools import groupby

import pytest

from tests.support.server import Server, tokens

pytestmark = pytest.mark.slow

STEP_S, PROMPTS, CHUNKS = 0.03, 8, 24


@pytest.mark.parametrize(
    "flags",
    [pytest.param([], marks=pytest.mark.thorough), ["--enable-mixed-chunk"]],
    ids=["plain", "mixed"],
)
def test_a_stream_of_cold_prompts_does_not_stop_a_reply(tmp_path, tiny_model, flags):
    flags = ["--schedule-policy", "coda", "--chunked-prefill-size", 32, *flags]
    with Server(tmp_path, tiny_model, *flags) as server:
        server.ready().slow_steps(STEP_S)
        server.generate(tokens(100), 40)
        reply = server.start("reply", tokens(30), 2000)
        cold = [server.submit("cold", tokens(CHUNKS * 32)) for _ in range(PROMPTS)]
        assert all(request.result()["output_ids"] for request in cold)
        assert not reply.done()

        stops = [event["stops_replies"] for event in server.events() if "stops_replies" in event]
        longest = max(len([*run]) for is_stop, run in groupby(stops) if is_stop)
        assert longest < PROMPTS * CHUNKS / 2
        assert server.worker()["faults"] == {}


@pytest.mark.thorough
def test_it_serves_beside_sglangs_own_ways_of_putting_off_a_prefill(tmp_path, tiny_model):
    flags = "--schedule-policy", "coda", "--enable-prefill-delayer", "--scheduler-recv-interval", 4
    with Server(tmp_path, tiny_model, *flags) as server:
        server.ready()
        requests = [server.submit("request", tokens(700), 30) for _ in range(12)]
        assert [len(request.result()["output_ids"]) for request in requests] == [30] * 12
        assert server.worker()["faults"] == {}
