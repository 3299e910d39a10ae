import re
import subprocess
import sys

import pytest

DEMO = [sys.executable, "-m", "coda_sglang.lab.demo"]


@pytest.mark.thorough
def test_the_demo_serves_a_real_model_and_reports_decisions(tmp_path):
    done = subprocess.run(DEMO, cwd=tmp_path, capture_output=True, text=True, timeout=1200)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "Coda counted no fault" in done.stdout
    assert len(re.findall(r"At \d+ sessions, against", " ".join(done.stdout.split()))) == 2
    assert (tmp_path / "results/demo.html").exists()
    # Only Coda's own CPU back end has a path to choose.
    assert "auto needs a profile" in (tmp_path / "results/demo.coda.log").read_text()
    assert re.search(r"Simulated.*fcfs.*coda .*coda plan", done.stdout, re.DOTALL)


def test_the_demo_refuses_a_missing_trace_before_it_starts_a_server(tmp_path):
    done = subprocess.run([*DEMO, "absent.csv"], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 1
    assert "absent.csv" in done.stderr
    assert not any((tmp_path / "results").iterdir())
