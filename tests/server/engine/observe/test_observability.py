"""What an operator sees: metrics, `coda status`, and the warning about broken prefixes."""

import subprocess

import pytest

from coda_sglang.engine.observe.metrics import MOST_TOOL_LABELS
from tests.support.server import API_KEY, CODA, tokens, wait_until

pytestmark = pytest.mark.admission


def coda_status(server, *options):
    return subprocess.run(
        [CODA, "status", "--url", server.url, *options], capture_output=True, text=True
    )


def test_the_series_follow_what_was_served(coda):
    prompt = tokens(1500)
    coda.generate(prompt)
    coda.push_off_device()
    wait_until(lambda: coda.worker()["reclaims"]["idle"], "a reclaim is counted")
    coda.generate(prompt + tokens(16))
    worker = coda.worker()

    wait_until(lambda: coda.metric("coda_admitted_total") == worker["admitted"], "it is exported")
    assert coda.metric("coda_prompt_tokens_total", tier="host") == worker["host_tokens"] > 0
    assert coda.metric("coda_continuations_total") == worker["continuations"] > 0
    assert coda.metric("coda_arrivals_total") == worker["arrivals"]
    assert coda.metric("coda_reclaims_total", reason="idle") > 0
    assert coda.metric("coda_admission_wait_seconds_count") == worker["admitted"]
    assert coda.metric("coda_predicted_cost_seconds_sum") > 0
    assert coda.metric("coda_decision_seconds_sum") > 0
    assert coda.metric("coda_feature_enabled", feature="overload") == 0


def test_only_sessions_that_left_the_device_count_as_reclaimed(coda):
    before = sum(coda.worker()["reclaims"].values())
    # These are first in the order, and have nothing to lose.
    for _ in range(4):
        coda.generate(tokens(5))
    for _ in range(4):
        coda.generate(tokens(1500))
    coda.skip_time(10)
    # The pool holds two of them.
    assert sum(coda.worker()["reclaims"].values()) == before + 2


def test_invented_tool_names_do_not_make_series_without_end(coda):
    for batch in range(3):
        coda.flush()
        for number in range(20):
            sampling = {
                "max_new_tokens": 1,
                "custom_params": {"coda_waits_on": f"t{batch}-{number}"},
            }
            coda.post("/generate", input_ids=tokens(20), sampling_params=sampling)
        coda.skip_time(2)
        wait_until(lambda: coda.metric("coda_idle_sessions") == 20, "they are exported")
    assert sum(s.name == "coda_idle_sessions" for s in coda.samples()) == MOST_TOOL_LABELS


def test_coda_status_shows_the_same_and_needs_the_key(coda, fcfs):
    coda.generate(tokens(50))
    shown = coda_status(coda, "--api-key", API_KEY).stdout

    assert f"of {coda.worker()['admitted']:,} " in shown
    assert "off: --coda-overload is off" in shown
    assert "Mean admission wait" in shown
    assert "needs an API key" in coda_status(coda).stderr
    assert "--schedule-policy coda?" in coda_status(fcfs, "--api-key", API_KEY).stderr


def test_a_prefix_that_breaks_on_every_turn_is_warned_of_once(coda):
    def turns(changing_tokens):
        top, history, before = tokens(32), tokens(1100), coda.worker()
        for _ in range(20):
            history += tokens(20)
            coda.generate(top + tokens(changing_tokens) + history)
        after = coda.worker()
        return [after[key] - before[key] for key in ("continuations", "broken_prefixes")]

    for _ in range(10):
        coda.generate(tokens(1100))
    assert turns(changing_tokens=0) == [19, 0]
    assert "keep missing the cache" not in coda.log

    assert turns(changing_tokens=3) == [19, 19]
    assert coda.log.count("keep missing the cache") == 1
    assert "a change at token 32 of" in coda.log
