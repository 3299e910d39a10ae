import os

import pytest

from coda_sglang.engine.scheduler.checkpoint import fingerprint

GB = 10**9


@pytest.fixture
def model(tmp_path):
    """Sparse files, which take no room."""
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    for number in range(4):
        with open(folder / f"{number}.safetensors", "wb") as file:
            file.truncate(5 * GB)
    return folder


def test_a_changed_tensor_or_configuration_changes_it_and_a_readme_does_not(model):
    first = fingerprint(model)
    (model / "README.md").write_text("notes")
    model = model.rename(model.with_name("moved"))
    assert fingerprint(model) == first
    with open(model / "2.safetensors", "r+b") as file:
        os.pwrite(file.fileno(), b"\1" * 2 * 10**6, 3 * GB)
    second = fingerprint(model)
    (model / "config.json").write_text('{"rope_theta": 1}')
    assert len({first, second, fingerprint(model)}) == 3


def test_little_of_a_large_model_is_read(model, monkeypatch):
    sizes = []
    monkeypatch.setattr(os, "pread", lambda _, size, __: sizes.append(size) or b"")
    fingerprint(model)
    assert 6e7 < sum(sizes) < 7e7


def test_one_file_has_a_fingerprint_and_a_place_with_no_weights_has_none(model, tmp_path):
    assert fingerprint(model / "0.safetensors")
    assert fingerprint(tmp_path) is fingerprint(tmp_path / "absent.gguf") is None
