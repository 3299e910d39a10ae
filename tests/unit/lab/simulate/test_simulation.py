"""The parts of `coda simulate` that need no SGLang."""

import pytest

from coda_sglang.cli import main
from coda_sglang.lab.simulate.hardware.backend import Backend
from coda_sglang.lab.simulate.hardware.setup import server_keywords
from coda_sglang.lab.simulate.presets import GPUS, MODELS, load_timing

MISTAKES = {
    "--sessions 8,,16": "--sessions takes one value",
    "--sessions 8 --seed one": "--seed takes one value",
    "--sessions 8 --rate 1": "either --sessions",
    "--sessions 8 --policy fcfs:max_running_requests": "write each setting as :keyword=value",
    "--sessions 8 --host-tokens 1000": "--host-tokens must be 0, or more than --device-tokens",
    "--sessions 8 --host-tokens 0 --storage-tokens 9": "a storage tier needs a host tier",
    "--sessions 8 --restore-gb-per-s nan": "--restore-gb-per-s must be above 0",
    "--sessions 8 --routing coda": "--routing needs --workers",
    "--sessions 8 --workers 2 --routing random": "--routing takes round_robin",
    "--sessions 8 --gpu v100": "--gpu",
}


@pytest.mark.parametrize(("arguments", "message"), MISTAKES.items())
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(["simulate", *arguments.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_file_that_is_no_result_is_not_overwritten(tmp_path):
    notes = tmp_path / "notes.json"
    notes.write_text("{}")
    assert main(["simulate", "--sessions", "8", "--json", str(notes)]) == 1
    assert notes.read_text() == "{}"


def test_a_policy_carries_server_settings():
    assert server_keywords("coda-paper:coda-tau-ms=2.5:coda_reclaim=lru:a.b=1:a.c=2") == {
        "a": {"b": 1, "c": 2},
        "schedule_policy": "coda",
        "coda_overload": "off",
        "coda_tau_ms": 2.5,
        "coda_reclaim": "lru",
    }


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("model", MODELS)
def test_no_preset_reads_kv_faster_than_its_memory_allows(gpu, model):
    timing, tokens = load_timing(gpu, model), 100_000
    kv_s = (timing.decode_ms([2 * tokens]) - timing.decode_ms([tokens])) / 1e3
    share_of_peak = tokens * MODELS[model].shape.kv_bytes_per_token / kv_s
    share_of_peak /= {"a100": 2.04e12, "h100": 3.35e12}[gpu]
    assert 0.3 < share_of_peak < 1


def balanced_ms(contexts):
    return len(contexts) + sum(contexts) / 100


# Five requests run in a graph of eight, whose three rows of padding have one token each.
@pytest.mark.parametrize(
    ("name", "splits", "step_ms"),
    [
        ("fa3", False, 8 + 20.03),
        ("fa3", True, 8 + 20.03),
        ("flashinfer", True, 8 + 20.03 + 0.3),
        ("trtllm_mha", False, 8 + 8 * 10),
        ("trtllm_mha", True, 8 + 4 * 1 + 4 * 10 + 0.3),
        ("trtllm_mla", True, 8 + 8 * 10),
    ],
)
def test_a_step_is_timed_as_its_back_end_runs_it(name, splits, step_ms):
    backend = Backend(name, (1, 2, 4, 8))
    assert backend.step_ms(balanced_ms, [200, 1000, 100, 300, 400], splits) == pytest.approx(
        step_ms
    )


def test_a_batch_beyond_the_largest_graph_is_not_padded():
    assert Backend("trtllm_mha", (1, 2)).step_ms(balanced_ms, [100, 100, 700], False) == 3 + 21
