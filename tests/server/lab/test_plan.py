"""`coda plan` as a user runs it, on short replies so that each run is quick."""

import json
import os
import re
import signal
import subprocess

import pytest

from tests.support.server import CODA, interruptible, wait_until

pytestmark = pytest.mark.thorough

HEADER = "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms\n"


def test_a_plan_is_interrupted_resumes_and_makes_a_report(tmp_path):
    rows = (f"{s},{n},4000,80,{40_000 + 4080 * n},9000\n" for s in "ab" for n in range(12))
    (tmp_path / "trace.csv").write_text(HEADER + "".join(rows))
    plan, runs = tmp_path / "plan.json", tmp_path / "plan.runs.json"
    command = [CODA, "plan", "--trace", tmp_path / "trace.csv", "--json", plan, "--seed", "0"]
    command += ["--host-gb", "48GiB", "--duration-s", "100", "--slo-token-ms", "40"]
    command += ["--agents", "100"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=interruptible
    ) as first:
        wait_until(runs.exists, "a run is saved", timeout_s=600)
        os.killpg(first.pid, signal.SIGINT)
        assert "Traceback" not in first.communicate(timeout=60)[1]
    saved = len(json.loads(runs.read_text())["runs"])
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert (first.returncode, done.returncode) == (130, 0), done.stderr

    document, every_run = json.loads(plan.read_text()), json.loads(runs.read_text())["runs"]
    assert done.stderr.count("on time, longest wait") == len(every_run) - saved
    assert {"fcfs", "coda"} <= {option["policy"] for option in document["options"]}
    for option in document["options"]:
        assert 0 < option["sessions"] < option["fails_at"]
        assert option["task_slo_share"] >= 0.9
    policies = {run["policy"] for run in every_run}
    assert {"coda:coda_target_token_ms=40", "fcfs:hicache_write_policy=write_back"} <= policies
    assert any(run["max_running_requests"] for run in document["past_capacity"])
    assert "/~" in done.stderr and "min left" in done.stderr
    most = max(option["sessions"] for option in document["options"])
    assert {run["sessions"] for run in document["past_capacity"]} == {2 * most}
    assert f"100 agents need {document['service']['nodes']} nodes" in document["verdict"]
    assert "--hicache-size 51" in document["launch"] in done.stdout

    subprocess.run([CODA, "report", plan, "--out", tmp_path / "report.html"], check=True)
    page = (tmp_path / "report.html").read_text().replace("&#39;", "'")
    assert page.index(document["verdict"]) < page.index("Tasks on time against sessions")
    assert "<h1>Coda report: qwen3-30b-a3b on 1 x a100" in page and "twice that load" in page
    assert not re.findall(
        r"\w+_\w+",
        re.sub(r"<style>.*?</style>|<[^>]*>", "", page, flags=re.S)
        .replace("write_back", "")
        .replace("sglang.launch_server", "")
        .replace("round_robin", "")
        .replace(tmp_path.name, ""),
    )
