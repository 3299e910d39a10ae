"""What `coda calibrate` and `coda simulate --profile` do before they need SGLang."""

import contextlib
from pathlib import Path

import pytest
from msgspec.structs import replace

from coda_sglang.cli import main
from coda_sglang.lab.commands import calibration
from coda_sglang.lab.simulate.systems import node_of, system_of
from coda_sglang.lab.simulate.tau import Outcome, recommend
from coda_sglang.profile import read_profile
from tests.support.generated_device import DEPLOYMENT, GeneratedDevice

VERSION_1 = Path(__file__).with_name("profile_v1.json")


@pytest.fixture
def calibrate(tmp_path, monkeypatch):
    """Runs the command on generated measurements, and returns how many it asked for."""

    def run(*options, **changes):
        device = GeneratedDevice()
        device.describe = lambda: replace(DEPLOYMENT, paths=[], **changes)
        monkeypatch.setattr(calibration, "remote_rig", lambda *_: contextlib.nullcontext(device))
        monkeypatch.setattr(calibration.signal, "signal", lambda *_: None)
        assert main(["calibrate", "--out", str(tmp_path / "p.json"), *options]) == 0
        return len(device.calls)

    return run


def test_saved_measurements_are_reused_and_never_lost(calibrate, tmp_path, capsys):
    assert calibrate("--model-path", "m") > 50
    assert "prefill" in capsys.readouterr().out
    assert (tmp_path / "p.validation.png").read_bytes().startswith(b"\x89PNG")
    profile, raw = read_profile(tmp_path / "p.json"), (tmp_path / "p.measurements.json").read_text()
    (tmp_path / "p.json").unlink()
    assert calibrate("--refit") == calibrate("--model-path", "m") == 0
    assert read_profile(tmp_path / "p.json") == profile

    assert calibrate("--model-path", "m", binding=replace(DEPLOYMENT.binding, page_size=1)) > 50
    assert (tmp_path / "p.measurements.1.json").read_text() == raw
    assert calibrate(
        "--model-path", "m", "--fresh", binding=read_profile(tmp_path / "p.json").binding
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("calibrate --model-path m", "--out"),
        ("calibrate --out p.json", "--model-path"),
        ("calibrate --model-path m --out missing/p.json", "cannot write"),
        ("calibrate --model-path m --out .", "cannot write"),
        ("calibrate --refit --out p.json", "cannot read p.measurements.json"),
        ("calibrate --refit --fresh --out p.json", "cannot go with"),
        ("calibrate --model-path m --out damaged.json", "--fresh"),
        ("calibrate tau --values 5000", "two or more"),
        ("calibrate tau --values 1,nan", "two or more"),
        ("calibrate tau --policy fcfs", "must be coda"),
        ("simulate --sessions 1 --profile missing.json", "coda calibrate"),
        ("simulate --sessions 1 --profile v1.json --gpu h100", "leave out --gpu"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("damaged.measurements.json").write_text("{")
    Path("v1.json").write_bytes(VERSION_1.read_bytes())
    assert main(arguments.split()) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_profile_gives_the_simulator_its_sizes_and_times():
    profile = read_profile(VERSION_1)
    system = system_of(node_of(profile), host_tokens=400_000, chunk_tokens=None)
    assert (system.device_tokens, system.host_tokens) == (300_000, 400_000)
    assert (system.chunk_tokens, system.restore_gb_per_s, system.storage_gb_per_s) == (4096, 20, 5)
    # Two requests share one pass over the weights: 10 ms, not 20.
    attention_ms = 2 * 100 * 50 * 4e-6
    timing = node_of(profile).hardware.timing
    assert timing.prefill_ms([100, 100], [0, 0]) == pytest.approx(10 + attention_ms)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        pytest.param(([60, 70], [90, 90]), 500, id="more throughput wins, whatever the wait"),
        pytest.param(([50, 60], [20, 20]), 500, id="the same throughput and less waiting"),
        pytest.param(([40, 50], [1, 1]), 5000, id="less waiting does not buy throughput"),
        pytest.param(([50.5, 60.5], [29, 29]), 5000, id="a tie keeps the default"),
        pytest.param(([65, 55], [30, 30]), 5000, id="seeds that disagree are a tie"),
    ],
)
def test_the_recommended_tau(other, expected):
    assert recommend([Outcome(500, *other), Outcome(5000, [50, 60], [30, 30])]).tau_ms == expected
