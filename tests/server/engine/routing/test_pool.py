"""Two real workers with no store in common: overloaded, and then with one of them killed."""

import os
import signal
from collections import Counter

import pytest
import requests

from tests.support.overload import CONTEXT, GENEROUS_TARGET
from tests.support.server import Server, tokens, wait_until

pytestmark = pytest.mark.thorough


@pytest.fixture
def server(tmp_path, tiny_model):
    flags = "--schedule-policy", "coda", "--dp-size", 2, "--max-running-requests", 2
    flags += "--coda-park-budget", 1
    with Server(tmp_path, tiny_model, *flags, *GENEROUS_TARGET, "--enable-metrics") as server:
        yield server.ready()


def workers(server):
    return server.status()["workers"]


def test_a_new_session_goes_by_pressure_and_a_dead_worker_stops_the_server(server):
    for rank, length in ((0, 2 * CONTEXT), (1, CONTEXT)):
        history = tokens(length)
        for _ in range(40):
            history += tokens(1)
            server.generate(history, routed_dp_rank=rank)
    server.slow_steps(0.05)
    # The first worker has the shorter line, and the second the contexts of the newcomer's length.
    for rank, count, length in ((0, 9, 2 * CONTEXT), (1, 10, CONTEXT)):
        for _ in range(count):
            server.submit("held", tokens(length), 1000, routed_dp_rank=rank)
    wait_until(
        lambda: server.skip_time(1) or all(w["overloaded"] for w in workers(server)),
        "both are overloaded",
    )
    wait_until(lambda: server.router_view()["overloaded"] == [True, True], "the router knows")
    server.submit("new", tokens(CONTEXT))
    assert [w["waiting"] + w["running"] for w in workers(server)] == [10, 10]
    assert server.metric("coda_routing_decisions_total", reason="pressure") == 1

    os.kill(Counter(event["pid"] for event in server.events()).most_common(1)[0][0], signal.SIGKILL)
    with pytest.raises(requests.ConnectionError):
        server.status()
    assert server.exit_code()
    assert "so the server stops" in server.log
