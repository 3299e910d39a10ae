"""Switching Coda off and on, and changing its target, on a server with requests in flight."""

import subprocess
from concurrent.futures import wait
from importlib.metadata import version

import pytest
import requests

from coda_sglang.http.ports import free_port
from tests.support.overload import CONTEXT, GENEROUS_TARGET, engage, park, take_both_seats
from tests.support.server import API_KEY, CODA, cached_by_tier, tokens, wait_until

pytestmark = pytest.mark.admission

AS_STARTED = {"enabled": True, "overload": "auto", "max_park_s": 240, "target_base_s": 5}
AS_STARTED |= {"target_token_ms": GENEROUS_TARGET[1], "park_budget": 0.1, "fallback_policy": "fcfs"}
AS_STARTED |= {"target_prefill_tps": 8000}


@pytest.fixture
def server(paced):
    yield paced
    paced.post("/coda/settings", **AS_STARTED)


def command(server, *words):
    words = [CODA, *words, "--url", server.url, "--api-key", API_KEY]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def test_off_is_first_come_first_served_for_the_parked_too_and_on_brings_coda_back(server):
    seated = engage(server)
    (parked,) = park(server, ("parked", tokens(2 * CONTEXT)))
    cheap = server.submit("cheap", tokens(CONTEXT))
    assert "Coda is disabled" in command(server, "set", "enabled=false")
    assert server.worker()["parked"] == 0
    assert "enabled is false" in server.status()["features"]["admission"]["reason"]
    server.abort(seated[0])
    wait([parked, cheap])
    assert server.start_order(parked, cheap) == ["parked", "cheap"]

    server.start("seated", tokens(CONTEXT), 1500)
    waiting = [server.submit("dear", tokens(3 * CONTEXT)), server.submit("cheap", tokens(20))]
    assert server.post("/coda/settings", enabled=True).json()["enabled"]
    server.abort(seated[1])
    assert all(request.result()["output_ids"] for request in waiting)
    assert server.start_order(*waiting) == ["cheap", "dear"]


def test_while_off_it_follows_sessions_and_counts_who_is_on_time(server):
    server.post("/coda/settings", enabled=False)
    before, history = server.worker(), tokens(CONTEXT)
    server.generate(history)
    server.slow_steps(0.05)
    seated = take_both_seats(server)
    late = server.submit("late", history + tokens(8), 1)
    server.post("/coda/settings", target_token_ms=30)
    server.skip_time(10)
    server.post("/coda/settings", target_token_ms=1000)
    server.abort(seated[0])
    late.result()
    wait_until(lambda: server.worker()["tracked_requests"] == 1, "it has ended")
    gains = {key: n - before[key] for key, n in server.worker().items() if isinstance(n, int)}
    assert (gains["continuations"], gains["on_time"], gains["late"]) == (1, 0, 0)
    assert (gains["on_time_while_off"], gains["late_while_off"]) == (1, 1)


@pytest.mark.smoke
def test_the_stock_policy_that_is_named_takes_over(server):
    seated = take_both_seats(server)
    waiting = [server.submit("long", tokens(3 * CONTEXT)), server.submit("short", tokens(20))]
    server.post("/coda/settings", enabled=False, fallback_policy="shortest-prefill-first")
    assert "shortest-prefill-first" in server.status()["features"]["admission"]["reason"]
    server.abort(seated[0])
    wait(waiting)
    assert server.start_order(*waiting) == ["short", "long"]
    # This server has priorities, which SGLang's hrrn does not.
    server.post("/coda/settings", fallback_policy="hrrn")
    assert "fcfs" in server.status()["features"]["admission"]["reason"]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_request_counts_under_the_mode_in_which_it_waited(server, is_enabled):
    server.post("/coda/settings", enabled=is_enabled)
    seated, before = take_both_seats(server), server.worker()
    waiting = server.submit("waiting", tokens(CONTEXT))
    server.skip_time(10)
    server.post("/coda/settings", enabled=not is_enabled)
    server.abort(seated[0])
    waiting.result()
    wait_until(lambda: server.worker()["tracked_requests"] == 1, "it has ended")
    gains = [server.worker()[key] - before[key] for key in ("on_time", "on_time_while_off")]
    assert gains == [is_enabled, not is_enabled]


@pytest.mark.parametrize("value", [1e-50, 1e50])
@pytest.mark.parametrize("name", ["target_base_s", "target_prefill_tps", "target_token_ms"])
def test_no_target_that_is_accepted_stops_admission(server, name, value):
    server.post("/coda/settings", **{name: value})
    server.slow_steps(0.01)
    server.start("seated", tokens(CONTEXT), 1500)
    assert server.generate(tokens(CONTEXT))["output_ids"]


def test_several_servers_are_asked_and_one_that_is_down_is_named(server):
    down = f"http://127.0.0.1:{free_port()}"
    words = [CODA, "set", "enabled=false", "--url", f"{down},{server.url}", "--api-key", API_KEY]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 1 and f"1 of 2 servers failed: {down}" in done.stderr
    status = server.status()
    assert not status["settings"]["enabled"] and status["version"] == version("coda-sglang")


def test_a_request_whose_fetch_was_put_off_still_gets_its_kv_from_storage(server):
    history = tokens(2 * CONTEXT)
    server.generate(history)
    server.flush()
    seated = engage(server)
    *_, stored = park(server, ("next", tokens(CONTEXT)), ("stored", history + tokens(8)))
    server.post("/coda/settings", enabled=False)
    for request in seated:
        server.abort(request)
    assert cached_by_tier(stored.result()) == {"storage": len(history)}


@pytest.mark.parametrize("change", [{"overload": "off"}, {"target_base_s": 1e15}])
def test_a_change_takes_effect_on_those_already_parked(server, change):
    engage(server)
    park(server, ("parked", tokens(CONTEXT)))
    assert server.worker()["parked"] == 1
    assert server.post("/coda/settings", **change).json().items() >= change.items()
    server.skip_time(1)
    assert (server.worker()["parked"], server.worker()["waiting"]) == (0, 2)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{}", b'{"enabled": 2}', b'{"enabled": null}', b'{"tau_ms": 1}']
    + [b'{"enabled": false, "max_park_s": %s}' % bad for bad in (b"-1", b"NaN", b"[1]")],
)
def test_a_bad_value_gets_a_400_and_changes_nothing(server, body):
    before = server.status()["settings"]
    reply = requests.post(f"{server.url}/coda/settings", body, headers=server.headers, timeout=60)
    assert (reply.status_code, server.status()["settings"]) == (400, before)
