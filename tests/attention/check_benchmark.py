"""The GPU benchmark's FlashInfer paths and graph replay, which its CPU mode leaves out."""

import json

import pytest

from benchmarks import attention_paths, gpu_attention
from tests.attention.cpu_graph import CpuGraph
from tests.attention.no_gpu import flashinfer_on_cpu


def capture(run, _device):
    with CpuGraph() as graph:
        result = run()
    return lambda: graph.replay() or result


@pytest.mark.parametrize("is_broken", [False, True])
def test_it_passes_right_answers_and_fails_wrong_ones(monkeypatch, tmp_path, is_broken):
    monkeypatch.setattr(gpu_attention, "capture", capture)
    monkeypatch.setattr(gpu_attention, "flashinfer_version", lambda _: "any")
    if is_broken:
        run = attention_paths.Cohorts.run
        monkeypatch.setattr(attention_paths.Cohorts, "run", lambda self: run(self).roll(1, 0))

    with flashinfer_on_cpu():
        status = gpu_attention.main(["--cpu", "--json", str(tmp_path / "out.json")])

    report = json.loads((tmp_path / "out.json").read_text())
    assert (status, report["correct"]) == (is_broken, not is_broken)
    assert set(report["shapes"]["skewed"]["ms"]) == {"balanced", "one_wrapper", "cohorts", "copy"}
