import re
import subprocess
import sys

import pytest

DEMO = [sys.executable, "-m", "coda_sglang.demo"]


@pytest.mark.thorough
def test_the_demo_serves_a_real_model_and_reports_decisions(tmp_path):
    done = subprocess.run(DEMO, cwd=tmp_path, capture_output=True, text=True, timeout=1200)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "SLO throughput" in done.stdout
    # Only Coda's own CPU back end has a path to choose.
    assert "auto needs a profile" in (tmp_path / "results/demo-server.log").read_text()
    assert int(re.search(r"(\d+)  of them ahead of an older request", done.stdout)[1]) > 0
    assert int(re.search(r"(\d+)  parked, since", done.stdout)[1]) > 0
    assert re.search(r"Simulated.*fcfs.*coda .*coda plan", done.stdout, re.DOTALL)


def test_the_demo_refuses_a_missing_trace_before_it_starts_a_server(tmp_path):
    done = subprocess.run([*DEMO, "absent.csv"], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 1
    assert "absent.csv" in done.stderr
    assert not (tmp_path / "results").exists()
