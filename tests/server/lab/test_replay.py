"""`coda replay` against real servers."""

import subprocess
from pathlib import Path

import pytest

from tests.support.server import CODA

pytestmark = pytest.mark.admission

REAL_TRACE = Path(__file__).parents[4] / "shared/traces/swe-agent-runs/rounds.csv.gz"
TRACE = """session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms,tool_name
a,0,320,5,0,700,bash
a,1,75,7,325,0,edit
a,2,40,3,160,0,human
"""


@pytest.mark.parametrize(("server", "policy"), [("coda", "coda-paper"), ("fcfs", "fcfs")])
def test_a_session_keeps_its_order_lengths_reuse_and_gaps(request, tmp_path, server, policy):
    (tmp_path / "trace.csv").write_text(TRACE)
    options = ["--trace", tmp_path / "trace.csv", "--min-rounds", 1, "--preamble-tokens", 0]
    run = request.getfixturevalue(server).replay("--sessions", 1, *options, time_scale=1)

    first, second, _ = records = run["records"]
    assert (run["policy"], run["timing"]) == (policy, "measured")
    assert [r["prompt_tokens"] for r in records] == [320, 400, 200]
    assert [r["output_tokens"] for r in records] == [5, 7, 3]
    assert [r["device_tokens"] for r in records] == [0, 320, 160]
    assert second["sent_s"] - first["end_s"] == pytest.approx(0.7, abs=0.001)


def test_the_synthetic_workload_is_labelled(coda):
    run = coda.replay("--sessions", 8, "--max-rounds", 5, "--length-scale", 0.02)
    assert (run["synthetic"], run["completed"]) == (True, 40)


def test_reuse_from_the_host_tier_is_reported(coda, tmp_path):
    """Three sessions of 2,000 tokens do not fit a pool of 4,096."""
    rows = [f"{name},0,2000,1,0,5000,bash\n{name},1,16,1,2000,0,human\n" for name in "abc"]
    (tmp_path / "trace.csv").write_text(TRACE.splitlines(keepends=True)[0] + "".join(rows))
    options = ["--trace", tmp_path / "trace.csv", "--min-rounds", 1, "--preamble-tokens", 0]
    run = coda.replay("--sessions", 3, *options, time_scale=1)

    assert run["reuse_host"] > 0
    assert run["recomputed_tokens"] == 0


@pytest.mark.skipif(not REAL_TRACE.exists(), reason="the swe-agent-runs trace is not at hand")
def test_real_sessions_are_served(coda):
    run = coda.replay("--trace", REAL_TRACE, "--sessions", 4, "--max-rounds", 6)
    assert (run["completed"], run["failed"], run["synthetic"]) == (24, 0, False)


def test_a_wrong_api_key_is_one_clear_line(coda):
    command = [CODA, "replay", "--url", coda.url, "--sessions", "1", "--api-key", "wrong"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "--api-key" in done.stderr
    assert "Traceback" not in done.stderr
