"""Server settings and models that the shared servers do not have."""

import time

import pytest

from tests.support.probe import DCP_VARIABLE
from tests.support.server import ALL_TIERS, POOL_TOKENS, Server, cached_by_tier, tokens
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.thorough

REPLAY = "--sessions", 10, "--max-rounds", 5, "--length-scale", 0.02


def test_with_no_radix_cache_and_no_overlap_it_serves_and_says_what_is_off(
    tmp_path, tiny_model, fcfs
):
    flags = "--schedule-policy", "coda", "--disable-radix-cache", "--disable-overlap-schedule"
    with Server(tmp_path, tiny_model, *flags) as server:
        prompt = tokens(1500)
        assert (
            server.ready().generate(prompt, 8)["output_ids"]
            == fcfs.generate(prompt, 8)["output_ids"]
        )
        assert server.replay(*REPLAY)["completed"] == 50

        features = server.get("/coda/status").json()["features"]
        assert features["reclaim"]["reason"] == "the radix cache is disabled"
        assert not server.worker()["faults"]
        server.wait_until_empty()


def test_a_sliding_window_model_is_served_in_pages_of_64(tmp_path):
    model = write_tiny_model(tmp_path / "model", sliding_window=128)
    with Server(tmp_path, model, "--schedule-policy", "coda", "--page-size", 64) as server:
        history = tokens(640)
        server.ready().generate(history)
        history += tokens(30)
        warm, cold = (
            server.generate(history, 8, return_logprob=True, cache_salt=salt)
            for salt in (None, "cold")
        )
        logprobs = [
            [row[0] for row in r["meta_info"]["output_token_logprobs"]] for r in (warm, cold)
        ]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
        assert (cached_by_tier(warm), warm["output_ids"]) == ({"device": 640}, cold["output_ids"])
        assert server.replay(*REPLAY)["completed"] == 50

        features = server.get("/coda/status").json()["features"]
        assert "sliding" in features["attention"]["reason"]
        assert not server.worker()["faults"]
        assert "SWA" in server.log
        server.wait_until_empty()


def test_where_admission_steps_aside_the_server_serves_in_sglangs_order(tmp_path, tiny_model):
    flags = "--schedule-policy", "coda", "--enable-streaming-session", "--enable-metrics"
    with Server(tmp_path, tiny_model, *flags) as server:
        assert server.ready().replay(*REPLAY)["completed"] == 50
        features = server.status()["features"]
        for name in ("admission", "reclaim", "overload"):
            assert "--enable-streaming-session" in features[name]["reason"]
        assert "Coda admission is off" in server.log
        assert (server.worker()["decisions"], server.worker()["faults"]) == (0, {})


def test_a_load_that_is_staged_outside_the_tree_is_priced_as_cached(tmp_path, tiny_model):
    flags = "--schedule-policy", "coda", *ALL_TIERS, "--hicache-host-memory-mode", "buffer_only"
    with Server(tmp_path, tiny_model, *flags, "--coda-tau-ms", 1e9) as server:
        history = tokens(1600)
        server.ready().generate(history)
        server.flush()
        server.limit_running(1)
        server.slow_steps(0.02)
        blocker = server.start("blocker", tokens(50), 2000)
        cold = server.submit("cold", tokens(800))
        stored = server.submit("stored", history + tokens(16))
        time.sleep(3)
        server.abort(blocker)

        assert cached_by_tier(stored.result()) == {"storage": 1600} and cold.result()
        assert server.start_order(cold, stored) == ["stored", "cold"]


def test_under_dcp_the_ranks_pools_add_up_and_the_cheapest_goes_first(tmp_path):
    """The CPU has no kernels for it, so the replies mean nothing. The scheduler is the real one."""
    flags = ["--schedule-policy", "coda", "--tp-size", 2, "--dcp-size", 2, "--page-size", 16]
    flags += ["--load-format", "dummy"]
    env = {DCP_VARIABLE: "1", "TORCHDYNAMO_DISABLE": "1"}
    with Server(tmp_path, write_tiny_model(tmp_path / "model", heads=2), *flags, env=env) as server:
        history = tokens(500)
        server.ready().generate(history)
        # A page of the cache is now 32 tokens, so the 20 past the last one are not a loss.
        assert cached_by_tier(server.generate(history + tokens(30))) == {"device": 480}
        server.generate([tokens(900), tokens(900), tokens(20)])
        worker = server.worker()
        assert (worker["cache_tokens"], worker["recomputed_tokens"]) == (2 * POOL_TOKENS, 0)
        assert worker["admitted_ahead"] and not worker["faults"]
