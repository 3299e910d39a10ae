"""Each way to start SGLang. Every test starts its own server."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.support.server import cpu_environment

pytestmark = pytest.mark.slow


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
