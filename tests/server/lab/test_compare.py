"""`coda compare` as a user runs it."""

import json
import re
import signal
import subprocess

import psutil
import pytest

from tests.support.server import CODA, cpu_environment, interruptible, wait_until

pytestmark = pytest.mark.slow

# PyTorch's rendezvous listens on every interface.
ON_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
HEADER = "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms\n"


@pytest.fixture
def start(tmp_path, tiny_model):
    if subprocess.run(["env", *ON_LOOPBACK, "true"], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be had")
    rows = (f"SECRET{s},{n},100,10,{400 + 110 * n},300\n" for s in "ab" for n in range(8))
    (tmp_path / "SECRET.csv").write_text(HEADER + "".join(rows))
    options = [
        "--trace",
        "SECRET.csv",
        "--preamble-tokens",
        "0",
        "--minutes",
        "7",
        "--seed",
        "0",
        "--stock",
        "lpm",
    ]
    flags = f"--model-path {tiny_model} --device cpu --api-key SECRET --max-total-tokens 4096"

    def start(*more, own=()):
        return subprocess.Popen(
            [
                *ON_LOOPBACK,
                CODA,
                "compare",
                *options,
                *own,
                "--",
                *flags.split(),
                "--sleep-on-idle",
                *more,
            ],
            cwd=tmp_path,
            env=cpu_environment() | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=interruptible,
        )

    return start


def stop(command, how):
    """Returns its output once all that it had started has ended."""
    started = wait_until(lambda: psutil.Process(command.pid).children(recursive=True), "it starts")
    command.send_signal(how)
    output = command.communicate(timeout=60)[0]
    _, left = psutil.wait_procs(started, timeout=30)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []
    return output


def test_a_failed_start_shows_sglangs_reason(start):
    command = start("--page-size", "many")
    assert "argument --page-size: invalid int value" in command.communicate(timeout=400)[0]
    assert command.returncode == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_server_shows_its_key_or_outlives_the_command(start, tmp_path, how):
    command = start()
    wait_until((tmp_path / "compare.lpm.log").exists, "a server is started")
    started = wait_until(psutil.Process(command.pid).children, "it starts")
    assert not any(re.search("[0-9a-f]{64}", " ".join(server.cmdline())) for server in started)
    stop(command, how)


@pytest.mark.thorough
def test_a_comparison_is_interrupted_resumes_and_reports(start, tmp_path):
    results, first = tmp_path / "compare.json", start()
    wait_until(lambda: results.exists() and json.loads(results.read_text())["runs"], "one", 900)
    assert "Traceback" not in stop(first, signal.SIGINT) and first.returncode == 130

    second = start()
    output = second.communicate(timeout=900)[0]
    assert second.returncode == 0 and output.count("Replaying") == 5, output
    assert "Coda gave stock's reply to 12 of those alone" in output
    runs = json.loads(results.read_text())["runs"]
    assert {
        (run["timing"], run["policy"], run["sessions"]) for run in runs if run["completed"]
    } == {
        (timing, policy, sessions)
        for timing in ("measured", "simulated")
        for policy in ("lpm", "coda")
        for sessions in (2, 5, 9)
    }
    assert "SECRET" not in results.read_text() and str(tmp_path.parent) not in results.read_text()
    assert "and lpm carries" in (tmp_path / "compare.html").read_text()


@pytest.mark.thorough
def test_attention_paths_are_timed_against_the_default(start):
    command = start(own=["--attention", "cohort,balanced", "--length-scale", "0.2"])
    output = " ".join(command.communicate(timeout=900)[0].split())
    assert command.returncode == 0, output
    assert re.search(r"With --coda-attention cohort, a decode step takes \d\.\d\d times", output)
    assert "balanced does nothing here: the balanced kernel needs a GPU" in output
