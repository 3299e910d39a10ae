import json
from pathlib import Path

import msgspec
import pytest

from coda_sglang.errors import CommandError
from coda_sglang.lab.files import check_writable
from coda_sglang.lab.load.metrics import compute_metrics
from coda_sglang.lab.load.results import Run, read_results, write_results

# Never regenerate this file: it stands for the results that users already have.
VERSION_1 = Path(__file__).with_name("result_v1.json")
TEXT = VERSION_1.read_text()

DAMAGED = {
    "empty": ("", "damaged"),
    "cut short": (TEXT[:200], "damaged"),
    "NaN": (TEXT.replace('"seed": 0', '"seed": NaN'), "damaged"),
    "other JSON": ("[1]", "not a result file"),
    "newer": ('{"format_version": 2}', "version 2 .* upgrade"),
    "run of the wrong type": ('{"format_version": 1, "runs": [3]}', "run 1 is damaged"),
    "missing key": (TEXT.replace('"slo_tps"', '"x"'), "run 1 is damaged.*slo_tps"),
    "wrong type": (TEXT.replace('"seed": 0', '"seed": "a"'), "run 1 is damaged.*seed"),
}


def test_version_1_is_still_read_and_written_with_the_same_keys_and_values(tmp_path):
    write_results(tmp_path / "out.json", read_results(VERSION_1))
    written = json.loads((tmp_path / "out.json").read_text())
    (old,), (new,) = json.loads(TEXT)["runs"], written["runs"]
    assert written["format_version"] == 1
    assert {key: new[key] for key in old} == old
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_the_stored_records_give_the_stored_metrics():
    (run,) = read_results(VERSION_1)
    again = compute_metrics(run.records, run.window, run.slo)
    for name in ("output_tps", "slo_tps", "useful_tps", "ttft_p99_s", "tbt_p50_s", "reuse"):
        assert getattr(again, name) == pytest.approx(getattr(run.metrics, name))


def test_a_file_with_no_figures_by_task_gets_them_from_its_records():
    (run,) = read_results(VERSION_1)
    again = compute_metrics(run.records, run.window, run.slo)
    for name in ("interactivity_p90", "tasks", "task_slo_share", "task_slowdown_p90"):
        assert name not in TEXT
        assert getattr(run.metrics, name) == getattr(again, name) is not None


def test_no_two_parts_of_a_run_claim_the_same_key():
    parts = [field.type for field in msgspec.structs.fields(Run) if field.name != "records"]
    keys = [key for part in parts for key in part.__struct_fields__]
    assert len(keys) == len(set(keys))


@pytest.mark.parametrize(("text", "message"), DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_or_newer_file_is_refused(tmp_path, text, message):
    (tmp_path / "in.json").write_text(text)
    with pytest.raises(CommandError, match=message):
        read_results(tmp_path / "in.json")


@pytest.mark.parametrize("name", [".", "absent/out.json"])
def test_an_unwritable_path_is_refused(tmp_path, name):
    with pytest.raises(CommandError, match="cannot write"):
        check_writable(tmp_path / name)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "out.json"
    path.write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(CommandError, match="No space left"):
        write_results(path, [])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
