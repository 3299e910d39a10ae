import re

import pytest
import requests

from tests.support.server import MAX_WAIT_S, tokens, wait_until

pytestmark = [pytest.mark.admission, pytest.mark.smoke]


def test_status_gives_the_config_files_settings_and_each_feature(coda):
    status = coda.get("/coda/status").json()

    settings = {"tau_ms": 600_000, "max_wait_ms": MAX_WAIT_S * 1000, "frontier": 64}
    assert settings.items() <= status["settings"].items()
    assert status["features"]["admission"]["enabled"]
    assert status["features"]["admission"]["tiers"] == ["device", "host", "storage"]
    for name, feature in status["features"].items():
        assert feature["enabled"] != bool(feature["reason"])
        assert f"Coda {name} is {'on' if feature['enabled'] else 'off'}" in coda.log
    assert "estimated from the model's shape" in coda.log


def test_a_store_with_no_limit_keeps_space_free_only_under_coda(coda, fcfs):
    keeps_space = re.compile(r"eviction enabled: cap=0 B.* min_free=[1-9]\d{6}")
    assert keeps_space.search(coda.log)
    assert not keeps_space.search(fcfs.log)


def test_status_follows_requests_and_forgets_them(coda):
    def gauges():
        worker = coda.worker()
        return worker["waiting"], worker["running"], worker["tracked_requests"]

    before = coda.worker()
    coda.limit_running(1)
    coda.slow_steps(0.03)
    prompt = tokens(160)
    running = coda.start("running", prompt, 1000)
    aborted = coda.submit("aborted", tokens(50))
    served = coda.submit("served", prompt + tokens(20))
    assert gauges() == (2, 1, 3)

    coda.abort(aborted)
    coda.abort(running)
    served.result()

    wait_until(lambda: gauges() == (0, 0, 0), "nothing is tracked")
    after = coda.worker()
    gained = [after[key] - before[key] for key in ("admitted", "device_tokens", "prefill_tokens")]
    assert gained == [2, 160, 180]


def test_status_needs_the_api_key(coda):
    assert requests.get(coda.url + "/coda/status", timeout=30).status_code == 401


def test_coda_leaves_no_trace_when_it_is_not_selected(fcfs):
    assert fcfs.get("/coda/status").status_code == 404
    assert "coda" not in fcfs.get("/server_info").json()["internal_states"][0]
    assert "Coda " not in fcfs.log
