"""Each way to start SGLang, and each kind of parallelism. Every test starts its own server."""

import json
import subprocess
import sys
import textwrap
from itertools import cycle

import pytest

from tests.support import probe
from tests.support.server import ALL_TIERS, Server, cpu_environment, tokens, wait_until


def run_program(tmp_path, model, body):
    """Runs `body`, which must set `result`, as a user's script that never imports Coda."""
    script, output = tmp_path / "program.py", tmp_path / "result.json"
    script.write_text(
        f"import json, requests, sglang\nMODEL = {str(model)!r}\n"
        f"if __name__ == '__main__':\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        f"    open({str(output)!r}, 'w').write(json.dumps(result))\n"
    )
    done = subprocess.run(
        [sys.executable, script], env=cpu_environment(), capture_output=True, text=True, timeout=500
    )
    assert output.exists(), done.stderr[-4000:]
    return json.loads(output.read_text()), done.stderr


@pytest.mark.admission
def test_engine_takes_codas_keywords_and_works_without_hicache(tmp_path, tiny_model):
    (reply, info, story, settings), log = run_program(
        tmp_path,
        tiny_model,
        """
        engine = sglang.Engine(
            model_path=MODEL, device="cpu", schedule_policy="coda", coda_tau_ms=1234,
            log_level="warning",
        )
        reply = engine.generate("t20 t21", {"max_new_tokens": 4, "temperature": 0})
        result = (
            reply["output_ids"],
            engine.get_server_info()["coda"],
            engine.get_coda_request(reply["meta_info"]["id"]),
            engine.set_coda_settings(enabled=False, max_park_s=9),
        )
        engine.shutdown()
        """,
    )
    assert len(reply) == 4
    assert (story["kv_tokens"]["prefill"], settings["enabled"], settings["max_park_s"]) == (
        2,
        False,
        9,
    )
    assert info["settings"]["tau_ms"] == 1234
    assert info["features"]["admission"]["tiers"] == ["device"]
    assert info["workers"][0]["admitted"] == 1
    assert "Add --enable-hierarchical-cache" in log


@pytest.mark.thorough
def test_runtime_serves_with_codas_defaults(tmp_path, tiny_model):
    status, _ = run_program(
        tmp_path,
        tiny_model,
        """
        runtime = sglang.Runtime(
            model_path=MODEL, device="cpu", schedule_policy="coda"
        )
        runtime.generate("t20 t21", {"max_new_tokens": 4, "temperature": 0})
        result = requests.get(runtime.url + "/coda/status").json()
        runtime.shutdown()
        """,
    )
    assert status["settings"]["tau_ms"] == 5000
    assert status["workers"][0]["admitted"] >= 1


@pytest.mark.admission
def test_two_ranks_finish_a_replay_on_skewed_clocks_and_stop_at_a_fault(tmp_path, tiny_model):
    flags = ["--tp-size", 2, *ALL_TIERS, "--schedule-policy", "coda"]
    flags += ["--coda-tau-ms", 100, "--coda-max-wait-ms", 400, "--enable-metrics"]
    flags += ["--admin-api-key", "admin"]
    admin = {"Authorization": "Bearer admin"}
    # On the fast clock, a rank would give up waiting for the other to compile a kernel.
    env = {probe.SKEW_VARIABLE: "1", "TORCHDYNAMO_DISABLE": "1"}
    with Server(tmp_path, tiny_model, *flags, env=env) as server:
        server.ready().post(
            "/set_internal_state", admin, server_args={"pp_max_micro_batch_size": 2}
        )
        assert server.ask("/coda/settings", enabled=False).status_code == 401
        switches = cycle([False, True, True, True])
        options = "--sessions", 12, "--max-rounds", 5, "--length-scale", 0.01
        replay = server.in_background(server.replay, *options)
        # One rank alone reports, and SGLang drops a probe from the queue with no word to Coda.
        while not replay.done():
            assert all(server.get(route).ok for route in ("/health_generate", "/metrics"))
            server.post("/coda/settings", admin, enabled=next(switches))
        server.post("/coda/settings", admin, enabled=True)
        run = replay.result()

        def the_cheapest_goes_ahead():
            server.generate([tokens(1200), tokens(1200), tokens(20)])
            return server.worker()["admitted_ahead"]

        wait_until(the_cheapest_goes_ahead, "one passes an older request")
        worker = server.worker()

        assert run["completed"] == 60
        assert server.prefills(rank=0) == server.prefills(rank=1)
        # Both branches of equation 4 ran, so a rank on its own clock would have disagreed.
        assert 0 < worker["admitted_overdue"] < worker["admitted"]

        with server.fault("break-decisions"):
            request = server.in_background(server.generate, tokens(50))
            assert server.exit_code() != 0
        assert request.exception(timeout=60)
        assert "Coda's admission failed, and this server cannot go on" in server.log
