"""Flags, keywords and refusals, through SGLang's own parser with the installed plugin."""

import argparse
import json
import pickle
import shutil

import pytest

from coda_sglang.config import CodaConfig, StartupError
from tests.support.server import IS_OLD

pytestmark = [pytest.mark.admission, pytest.mark.smoke]


def config_of(server_args):
    from coda_sglang.engine.startup.arguments import config_of

    return config_of(pickle.loads(pickle.dumps(server_args)))


def test_help_lists_the_policy_and_its_flags(srt):
    parser = argparse.ArgumentParser()
    srt.ServerArgs.add_cli_args(parser)
    text = parser.format_help()
    assert all(f"--coda-{flag}" in text for flag in ("tau-ms", "max-wait-ms", "frontier"))
    assert ",coda}" in text


def test_the_defaults_are_the_papers(srt):
    config = config_of(srt.parse("--schedule-policy", "coda"))
    assert (config.tau_ms, config.max_wait_ms, config.frontier) == (5_000, 20_000, 64)


def test_a_flag_overrides_the_config_file(srt, tmp_path):
    file = tmp_path / "server.yaml"
    file.write_text("schedule-policy: coda\ncoda-tau-ms: 1.5\ncoda-frontier: 8\n")
    server_args = srt.parse("--config", str(file), "--coda-frontier", "9")
    assert config_of(server_args) == CodaConfig(tau_ms=1.5, frontier=9)


def test_a_bare_off_in_a_config_file_means_off(srt, tmp_path):
    file = tmp_path / "server.yaml"
    file.write_text("schedule-policy: coda\ncoda-overload: off\n")
    assert config_of(srt.parse("--config", str(file))).overload == "off"


def test_a_switch_is_on_when_it_is_named_or_true_in_a_config_file(srt, tmp_path):
    file = tmp_path / "server.yaml"
    file.write_text("coda-keep-prefixes: true\n")
    cases = (
        (),
        ("--coda-keep-prefixes",),
        ("--config", str(file)),
        ("--coda-keep-prefixes", "false"),
    )
    configs = [config_of(srt.parse(*flags, "--schedule-policy", "coda")) for flags in cases]
    assert [config.keep_prefixes for config in configs] == [False, True, True, False]


def test_codas_routing_needs_codas_policy(srt):
    with pytest.raises(SystemExit, match="needs --schedule-policy coda"):
        srt.parse("--dp-size", "2", "--load-balance-method", "coda")


def test_settings_without_the_policy_draw_a_warning(srt, capsys):
    srt.parse("--coda-tau-ms", "10")
    assert "no effect without --schedule-policy coda" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--coda-tau-ms 0", "--coda-tau-ms must be a number from 1e-50 to 1e50, not '0'"),
        ("--coda-tau-ms nan", "--coda-tau-ms"),
        ("--coda-max-wait-ms inf", "--coda-max-wait-ms"),
        ("--coda-max-wait-ms 20s", "--coda-max-wait-ms"),
        ("--coda-overload on", "--coda-overload must be auto or off, not 'on'"),
        ("--coda-reclaim off", "--coda-reclaim must be tool-aware or lru"),
        ("--coda-max-park-s -1", "--coda-max-park-s must be a number from 0"),
        ("--coda-route-min-hit 1", "--coda-route-min-hit must be a share from 0 to under 1"),
        ("--coda-frontier -1", "--coda-frontier"),
        ("--coda-frontier 2.5", "--coda-frontier must be a whole number"),
        ("--dllm-algorithm LowConfidence", "diffusion models"),
    ],
)
def test_bad_flags_stop_start_up_with_one_line(srt, flags, named):
    with pytest.raises(SystemExit, match=named) as stop:
        srt.parse("--schedule-policy", "coda", *flags.split())
    assert "\n" not in str(stop.value)


@pytest.mark.skipif(not IS_OLD, reason="SGLang 1.0 serves these")
@pytest.mark.parametrize(
    "flags",
    [
        "--tp-size 2 --attn-dp-size 2",
        "--speculative-algorithm NGRAM",
        "--enable-lora",
        "--lora-paths a=b",
        "--enable-multimodal",
        "--pp-size 2",
        "--disaggregation-mode decode",
        "--enable-lmcache",
    ],
)
def test_the_old_line_refuses_what_needs_the_new(srt, flags):
    with pytest.raises(SystemExit, match=r"on SGLang 0\.5\. Upgrade to SGLang 1\.0"):
        srt.parse("--schedule-policy", "coda", *flags.split())


def test_those_modes_are_not_refused_under_another_policy(srt):
    assert srt.parse("--pp-size", "2", "--enable-lora").pp_size == 2


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"coda_tau_ms": True}, "--coda-tau-ms"),
        ({"coda_tau_ms": 10**400}, "--coda-tau-ms"),
        ({"coda_tau": 5}, "no setting coda_tau. It takes .*coda_tau_ms"),
        ({"dllm_algorithm": "LowConfidence"}, "diffusion models"),
    ],
)
def test_engine_refuses_bad_keywords(srt, keywords, named):
    with pytest.raises(StartupError, match=named):
        srt.Engine(model_path="unused", schedule_policy="coda", **keywords)


@pytest.mark.parametrize("version", ["0.5.22", "1.1.0", "unknown"])
def test_an_unsupported_sglang_is_named_only_when_coda_is_selected(srt, monkeypatch, version):
    monkeypatch.setattr("sglang.__version__", version)
    assert srt.parse().schedule_policy == "fcfs"
    with pytest.raises(SystemExit, match=rf"Found SGLang {version}; Coda supports sglang>=0\.5"):
        srt.parse("--schedule-policy", "coda")


def test_a_missing_hook_target_is_an_error(srt):
    from coda_sglang.engine.patches import QUEUED, install

    with pytest.raises(StartupError, match=r"cannot hook .*Scheduler\.gone.* Found SGLang"):
        install({QUEUED._replace(signature="managers.scheduler.Scheduler.gone"): print})


@pytest.mark.skipif(not IS_OLD, reason="SGLang 1.0 serves it")
def test_a_multimodal_model_is_refused_by_name(srt, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "vision")
    text = json.loads((model / "config.json").read_text())
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
    (model / "config.json").write_text(json.dumps(config | {"text_config": text}))
    server_args = srt.ServerArgs(model_path=str(model), device="cpu", schedule_policy="coda")

    with pytest.raises(StartupError, match=r"multimodal input on SGLang 0\.5\..* as text only"):
        server_args.check_server_args()


def test_the_estimate_reads_a_mixture_of_experts_shape(srt, tmp_path):
    from sglang.srt.configs.model_config import ModelConfig
    from transformers import Qwen3MoeConfig

    from coda_sglang.engine.startup.shape import model_shape

    Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"], num_hidden_layers=48, head_dim=128
    ).save_pretrained(tmp_path)
    shape = model_shape(ModelConfig(str(tmp_path)), 96 * 1024, tp_size=1, attention_ranks=1)

    # Qwen3-30B-A3B: 3.3B active parameters, of which 0.6B are embeddings.
    assert shape.active_parameters == pytest.approx(2.7e9, rel=0.02)
    assert shape.attention_width == 48 * 32 * 128
