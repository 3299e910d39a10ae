"""The profile file. profile_v1.json is never edited: every release must open it."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from coda_sglang.attention.cohorts import Planner
from coda_sglang.config import CodaConfig, StartupError
from coda_sglang.policy.cost import Residency
from coda_sglang.profile import ProfileError, read_profile

VERSION_1 = Path(__file__).with_name("profile_v1.json")
REMOVED = object()


def test_a_version_1_file_keeps_its_meaning():
    profile = read_profile(VERSION_1)
    costs = profile.cost_model()
    assert costs.prefill_ms(2000, 10_000) == pytest.approx(100 + 88 + 0.5)
    assert costs.state_ms(Residency(storage=2000, storage_outstanding=1000)) == 10 + 20
    assert profile.decode_cost().step_ms(5, 100_000) == pytest.approx(14 + 5)
    planner = Planner("auto", profile.attention.costs())
    assert planner.plan([1000] * 7 + [50_000]).path == "cohort"
    assert planner.plan([1000] * 3 + [50_000]).path == "balanced"
    assert planner.plan([4000] * 8).path == "single"


def test_a_simulated_token_costs_what_its_real_tokens_do():
    profile = read_profile(VERSION_1)
    real, light = Residency(800, 1600, 2400, 3200, 2400), Residency(100, 200, 300, 400, 300)
    assert profile.cost_model(8).state_ms(light) == pytest.approx(
        profile.cost_model().state_ms(real)
    )
    assert profile.decode_cost(8).step_ms(3, 1000) == profile.decode_cost().step_ms(3, 8000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editors_encoding_changes_nothing(tmp_path, encoding):
    profile, path = read_profile(VERSION_1), tmp_path / "profile.json"
    path.write_text(
        profile.to_json().decode().replace(": 48,", ": 48.0,"), encoding=encoding, newline="\r\n"
    )
    assert read_profile(path) == profile


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("restore.ms", [1, float("nan")], "restore.ms[1]"),
        ("restore.ms", [-1, 2], "restore.ms[0]"),
        ("restore.ms", [2, 1], "$.restore"),
        ("load.sizes", [9, 3], "$.load"),
        ("load.sizes", [3], "$.load"),
        ("load", None, "load is missing"),
        ("prefill.ms_per_token_pair", float("inf"), "prefill.ms_per_token_pair"),
        ("decode.by_requests.ms", [0, 0], "decode.by_requests.ms[0]"),
        ("decode", REMOVED, "decode"),
        ("restor", {}, "restor"),
        ("attention.paired.error", -0.1, "attention.paired.error"),
        ("attention.paired.weights", {"constant": float("nan")}, "constant"),
        ("attention.single.weights", {"totl": 1}, "totl"),
        ("attention.requests", [64, 4], "requests"),
        ("binding.page_size", "one", "binding.page_size"),
        ("format_version", 2, "format_version is 2"),
        ("format_version", REMOVED, "format_version"),
    ],
)
def test_a_bad_edit_is_refused_with_its_field_and_the_way_out(tmp_path, field, value, named):
    section = document = json.loads(VERSION_1.read_text())
    *parents, name = field.split(".")
    for parent in parents:
        section = section[parent]
    section[name] = value
    if value is REMOVED:
        del section[name]
    (path := tmp_path / "my profile.json").write_text(json.dumps(document))
    with pytest.raises(ProfileError) as refusal:
        read_profile(path, "org/model")
    fault, command = str(refusal.value).removeprefix(f"The profile {path}").split("run: ")
    assert named in fault
    assert command.startswith("coda calibrate --model-path org/model")
    assert command.endswith(f"--out '{path}'")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not valid JSON"),
        (VERSION_1.read_bytes()[:500], "not valid JSON"),
        (b"\x89PNG\r\n", "not valid JSON"),
        (b"[" * 100_000, "cannot be used"),
        (b" " * 2**21, "over 1 MiB"),
        (VERSION_1.read_bytes().replace(b'"slots"', b'"slots": 2, "slots"'), "given twice"),
    ],
    ids=["missing", "empty", "cut short", "binary", "nested", "huge", "repeated key"],
)
def test_a_damaged_file_is_refused(tmp_path, content, cause):
    path = tmp_path / "profile.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ProfileError, match=cause):
        read_profile(path)


def test_every_field_of_the_binding_binds():
    binding = read_profile(VERSION_1).binding
    for field in binding.__struct_fields__:
        (difference,) = binding.differences(replace(binding, **{field: "other"}))
        assert difference.startswith(field)


def test_a_server_may_drop_a_tier_but_not_add_one():
    full = read_profile(VERSION_1).binding
    bare = replace(full, host_tier=None, storage_tier=None)
    assert (len(full.differences(bare)), len(bare.differences(full))) == (0, 2)


def test_the_setting_is_a_path_that_every_process_can_open():
    config = CodaConfig.from_keywords({"coda_profile": Path("profile.json")})
    assert config.profile == str(Path.cwd() / "profile.json")
    with pytest.raises(StartupError, match="--coda-profile must be the path"):
        CodaConfig.from_keywords({"coda_profile": ""})
