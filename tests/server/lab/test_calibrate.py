"""`coda calibrate` on the real CPU platform, and what then uses its profile."""

import json
import signal
import subprocess
from types import SimpleNamespace

import pytest

from coda_sglang.profile import read_profile
from tests.support.mode_models import write_qwen3_5
from tests.support.server import (
    ALL_TIERS,
    CODA,
    Server,
    cpu_environment,
    interruptible,
    tokens,
    wait_until,
)
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.slow

SIZES = ["--max-total-tokens", 4096, "--max-running-requests", 16, "--chunked-prefill-size", 512]
# A plugin under which a cohort's rows come back in sorted order, not the batch's.
BROKEN_COHORTS = """
def register():
    from coda_sglang.attention.cpu import CohortDecode

    run = CohortDecode.run

    def shuffled(self, query, keys, values, scale, out):
        run(self, query, keys, values, scale, out)
        if self._order is not None:
            out.copy_(out[self._order])

    CohortDecode.run = shuffled
"""


def start(directory, *arguments, **variables):
    store = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(directory / "store")}
    return subprocess.Popen(
        [CODA, *map(str, arguments)],
        env=cpu_environment() | store | {"OMP_NUM_THREADS": "1"} | variables,
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=interruptible,
    )


def finish(process, exit_code=0):
    try:
        output = process.communicate(timeout=900)[0]
    finally:
        process.terminate()
    assert process.returncode == exit_code, output
    assert "Traceback" not in output
    return output


def calibrate(directory, model, *flags, **variables):
    flags = ["--model-path", model, "--device", "cpu", *SIZES, *flags]
    return start(directory, "calibrate", *flags, "--out", "p.json", **variables)


def raw(directory):
    path = directory / "p.measurements.json"
    return json.loads(path.read_text()) if path.exists() else {}


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory, tiny_model):
    """The flags are a server's own, which name the profile before it exists."""
    directory = tmp_path_factory.mktemp("calibrated")
    flags = [*ALL_TIERS, "--schedule-policy", "coda", "--coda-profile", "p.json"]
    output = finish(calibrate(directory, tiny_model, *flags))
    return SimpleNamespace(directory=directory, path=directory / "p.json", output=output)


def edited(calibrated, directory, edit):
    document = json.loads(calibrated.path.read_text())
    edit(document)
    (directory / "edited.json").write_text(json.dumps(document))
    return [*ALL_TIERS, "--schedule-policy", "coda", "--coda-profile", "edited.json"]


def test_every_cost_is_measured_on_the_shapes_asked_for(calibrated):
    for row in ("prefill", "decode step", "restore", "storage load", "attention, one launch"):
        assert f"\n{row}" in calibrated.output
    measured = raw(calibrated.directory)
    for name, sample in measured["prefill"].items():
        _, new, _, prefix = name.split()
        assert (sample["new"], sample["prefix"]) == (int(new), int(prefix) // 16 * 16)
    assert all(0 <= shape["cohort"] < 1e-4 for shape in measured["disagreement"].values())
    assert len(measured["attention"]) > 100


def test_only_the_pages_that_time_the_store_are_written_to_it(calibrated):
    pages = read_profile(calibrated.path).load.sizes[-1] // 16
    assert len([p for p in (calibrated.directory / "store").rglob("*") if p.is_file()]) == pages


def test_a_server_decides_by_its_profile_and_says_so(calibrated, tmp_path, tiny_model):
    def make_distinctive(document):
        document["restore"] = {"sizes": [1, 1000], "ms": [1, 777]}
        document["attention"] |= {
            "split_from_requests": 4,
            "paired": {"weights": {"constant": 0.5}, "error": 0},
        }

    with Server(tmp_path, tiny_model, *edited(calibrated, tmp_path, make_distinctive)) as server:
        features = server.ready().get("/coda/status").json()["features"]
        assert features["admission"]["cost_model"] == "measured"
        assert features["admission"]["profile"] == str(tmp_path / "edited.json")
        assert "777.0 ms to restore" in server.log
        assert features["attention"]["paths"] == ["cohort"]
        server.generate([tokens(length) for length in (400, 30, 200, 60)], 16)
        assert server.worker()["cohort_iterations"] > 0


@pytest.mark.thorough
def test_a_profile_of_another_configuration_stops_the_server(calibrated, tmp_path, tiny_model):
    flags = [*edited(calibrated, tmp_path, lambda _: None), "--page-size", 8]
    with Server(tmp_path, tiny_model, *flags) as server:
        wait_until(lambda: "run: coda calibrate" in server.log, "it refuses", timeout_s=400)
        assert "page_size is 16 in the profile and 8 on this server" in server.log
        assert "ready to roll" not in server.log


@pytest.mark.thorough
def test_two_ranks_are_interrupted_and_resume(tmp_path, tiny_model):
    first = calibrate(tmp_path, tiny_model, "--tp-size", 2)
    try:
        wait_until(lambda: first.poll() or raw(tmp_path).get("decode"), "decode", timeout_s=600)
    finally:
        first.send_signal(signal.SIGINT)
    assert "resumes" in finish(first, 130)
    saved = raw(tmp_path)
    assert not saved["is_complete"] and not (tmp_path / "p.json").exists()
    finish(calibrate(tmp_path, tiny_model, "--tp-size", 2))
    # A size's runs are spread over rounds, so the rest of them follow those that were saved.
    assert saved["prefill"]
    for name, before in saved["prefill"].items():
        assert raw(tmp_path)["prefill"][name]["ms"][: len(before["ms"])] == before["ms"]
    assert read_profile(tmp_path / "p.json").binding.parallelism.startswith("tp 2")


@pytest.mark.thorough
def test_a_path_with_wrong_output_is_caught(tmp_path, tiny_model):
    (metadata := tmp_path / "broken-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[sglang.srt.plugins]\nbroken = broken:register\n")
    (tmp_path / "broken.py").write_text(BROKEN_COHORTS)
    path = ":".join(filter(None, [str(tmp_path), cpu_environment().get("PYTHONPATH")]))
    output = finish(calibrate(tmp_path, tiny_model, PYTHONPATH=path))
    assert "The cohort path is off: its output differs" in output
    assert read_profile(tmp_path / "p.json").attention is None


def test_sglangs_refusal_of_a_flag_is_passed_on(tmp_path, tiny_model):
    output = finish(calibrate(tmp_path, tiny_model, "--no-such-flag"), 1)
    assert "unrecognized arguments: --no-such-flag" in output


@pytest.mark.thorough
def test_tau_is_swept_on_the_measured_deployment(calibrated, tmp_path):
    # Times that are set here, so that the result does not depend on this machine's speed.
    def slow_down(document):
        document["decode"] = {
            "by_requests": {"sizes": [1, 2], "ms": [100, 100]},
            "ms_per_context_token": 0,
        }

    edited(calibrated, tmp_path, slow_down)
    rounds = "".join(f"s,{n},64,16,{80 * n},10\n" for n in range(6))
    header = "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms\n"
    (tmp_path / "trace.csv").write_text(header + rounds)
    options = "--values 500,5000 --seed 0 --mode exact --warmup-s 4 --duration-s 20 --sessions 4"
    files = "--profile edited.json --trace trace.csv --preamble-tokens 0 --json runs.json"
    output = finish(start(tmp_path, "calibrate", "tau", *options.split(), *files.split()))
    assert "Recommended: --coda-tau-ms 5000" in output
    runs = json.loads((tmp_path / "runs.json").read_text())["runs"]
    assert [run["policy"] for run in runs] == ["coda:coda_tau_ms=500", "coda:coda_tau_ms=5000"]
    assert runs[0]["system"]["device_tokens"] == 4096
    assert runs[0]["tbt_p50_s"] == pytest.approx(0.1, rel=0.2)


@pytest.mark.thorough
def test_a_sliding_window_cache_in_pages_has_its_transfers_measured(tmp_path):
    model = write_tiny_model(tmp_path / "model", sliding_window=128)
    output = finish(calibrate(tmp_path, model, "--page-size", 16, "--enable-hierarchical-cache"))
    assert "\nrestore" in output and "Not measured: the transfer of a request's state" in output
    # One of its two layers: keys and values of two heads of 16, in four bytes.
    assert read_profile(tmp_path / "p.json").worker.kv_bytes_per_token == 256


@pytest.mark.thorough
def test_a_speculating_hybrid_is_measured_without_its_draft_and_takes_the_profile(tmp_path):
    model = write_qwen3_5(tmp_path / "model")
    flags = ["--speculative-algorithm", "NEXTN", "--speculative-draft-load-format", "dummy"]
    flags += ["--speculative-num-steps", 1, "--speculative-num-draft-tokens", 2]
    flags += ["--speculative-eagle-topk", 1, "--page-size", 16, "--enable-hierarchical-cache"]
    flags += ["--max-running-requests", 4, "--max-mamba-cache-size", 32]
    output = finish(calibrate(tmp_path, model, *flags))
    assert all(f"\n{row}" in output for row in ("prefill", "decode step", "restore"))
    assert "Not measured: drafting and verifying" in output
    assert "Not measured: the encoders of images" in output
    flags += ["--schedule-policy", "coda", "--coda-profile", "p.json"]
    with Server(tmp_path, model, *flags) as server:
        assert server.ready().status()["features"]["admission"]["cost_model"] == "measured"
