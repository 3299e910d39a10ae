"""Nodes of real models: SGLang's sizing, the launch command, and a hybrid's simulated cache."""

import argparse
import json
import shlex

import pytest

from coda_sglang.errors import CommandError
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.plan.launch import launch_command
from coda_sglang.lab.plan.search import WRITE_BACK, capped
from coda_sglang.lab.simulate.hardware.pools import Deployment
from coda_sglang.lab.simulate.pool import _map, simulate_all
from coda_sglang.lab.simulate.spec import Fleet
from coda_sglang.lab.simulate.sweep import specs_of
from coda_sglang.lab.simulate.systems import node_of, system_of
from coda_sglang.lab.traces.trace import Round, Session
from tests.support.mode_models import write_default_config
from tests.support.pool_building import build_pools

pytest.importorskip("aiconfigurator_core")
from coda_sglang.lab.simulate.models import find_model, known_models
from coda_sglang.lab.simulate.nvidia import find_gpu

pytestmark = pytest.mark.slow


def parsed(command):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.entrypoints.engine import Engine

    parser = argparse.ArgumentParser()
    Engine.server_args_class.add_cli_args(parser)
    return parser.parse_args(shlex.split(command)[3:])


# The tokens are worked out from SGLang's formulas, apart from this code.
@pytest.mark.parametrize(
    ("model", "gpu", "tp_size", "tokens"),
    [("Qwen3.5-27B", "h100", 1, 90_000), ("Kimi-K2.5", "h200", 8, 695_000)],
)
def test_a_pool_is_what_sglang_would_make(model, gpu, tp_size, tokens):
    node = node_of(gpu=gpu, model=model, tp_size=tp_size)
    assert node.defaults["device_tokens"] == pytest.approx(tokens, rel=0.05)


def test_layers_that_share_an_index_store_it_once():
    node = node_of(gpu="h200", model="GLM-5.2-FP8", tp_size=8)
    assert node.token_bytes("storage") == pytest.approx(53_940, rel=1e-3)
    assert node.token_bytes("host") == 8 * node.token_bytes("storage")


def test_a_step_that_checks_drafts_reads_the_kv_once_and_needs_a_draft_model():
    plain, drafted = (
        node_of(gpu="h200", model="MiniMax-M2.7", tp_size=4, accept_length=n) for n in (1, 3)
    )
    plain_ms, drafted_ms = (
        node.hardware.timing.decode_ms([100_000] * 16) - node.hardware.timing.decode_ms([1] * 16)
        for node in (plain, drafted)
    )
    assert 3 * drafted_ms == pytest.approx(plain_ms * (1 + 3 / 62), rel=0.02)
    args = parsed(launch_command(drafted, system_of(drafted), "fcfs", 9000))
    assert (args.speculative_algorithm, args.trust_remote_code) == ("EAGLE3", True)
    assert args.speculative_draft_model_path
    assert args.max_running_requests == system_of(drafted).max_running == 48
    command = launch_command(drafted, system_of(drafted), capped(8), 9000)
    assert (parsed(command).max_running_requests, command.count("--max-running-requests")) == (8, 1)


@pytest.mark.thorough
def test_the_command_is_of_the_simulated_server():
    node = node_of(gpu="b200", model="Qwen/Qwen3.5-397B-A17B-FP8", tp_size=4, accept_length=3)
    system = system_of(node, host_tokens="1200GB", storage_tokens="4TB")
    args = parsed(launch_command(node, system, f"coda:coda_max_park_s=9{WRITE_BACK}", 200_000, 2))
    expected = {
        "schedule_policy": "coda",
        "coda_max_park_s": "9",
        "hicache_write_policy": "write_back",
        "tool_call_parser": "auto",
        "reasoning_parser": "auto",
        "context_length": 200_000,
        "chunked_prefill_size": 16_384,
        "page_size": 64,
        "kv_cache_dtype": "fp8_e4m3",
        "hybrid_cache_checkpoints_level": 3,
        "speculative_draft_model_path": None,
        "hicache_size": 300,
        "hicache_storage_backend": "fast_file",
        "dp_size": 2,
    }
    assert {key: getattr(args, key) for key in expected} == expected
    assert json.loads(args.hicache_storage_backend_extra_config) == {"max_size": "1000000M"}
    assert 0.7 < args.mem_fraction_static < 0.9 and args.file_storage_path.startswith("/")


def test_a_model_that_the_tables_lack_is_estimated_from_its_config(tmp_path):
    folder = write_default_config(tmp_path, "Olmo2ForCausalLM", "olmo2")
    node = node_of(gpu="h100", model=folder)
    assert "rough estimates" in node.notes[0]
    # 7 billion parameters, and half a megabyte for each token.
    assert node.defaults["device_tokens"] == pytest.approx(110_000, rel=0.1)
    assert 4 < node.hardware.timing.decode_ms([1000]) < 8


def test_weights_that_leave_no_room_for_a_hybrids_states_are_refused():
    with pytest.raises(CommandError, match="raise --tp-size"):
        node_of(gpu="h100", model="Qwen3.5-35B-A3B")


def reuse_of(node, rounds, policy="coda", sessions=1, **tiers):
    load = Load(sessions=sessions, once=True, ramp_s=50.0, warmup_s=0.0, duration_s=None)
    workload = WorkloadOptions(min_rounds=1, preamble_tokens=0, length_scale=1 / 8)
    (run,) = simulate_all(
        specs_of(
            *([Fleet(policy, "round_robin", 1)], [load], [workload], system_of(node, **tiers)),
            *(Slo(), node.hardware, [Session("s", rounds)], "made up", True),
        )
    )
    return [r.device_tokens + r.host_tokens + r.storage_tokens for r in run.records]


def test_a_hybrids_hit_ends_at_a_saved_state():
    node = node_of(gpu="h200", model="Qwen3.5-27B")
    assert reuse_of(node, (Round(0, 20_000, 8, 1.0), Round(12_000, 800, 8))) == [0, 8192]


def test_under_write_back_the_tiers_add_up():
    rounds, tiers = (Round(0, 8000, 8, 60.0), Round(8000, 8, 8)), {"device_tokens": 30_000}
    kept, lost = (
        sum(reuse_of(node_of(), rounds, policy, 5, host_tokens=32_000, **tiers))
        for policy in ("coda" + WRITE_BACK, "coda")
    )
    assert kept == 5 * 8000 > lost


def error_in_building(name):
    model = find_model(name)
    node = node_of(gpu="b300", model=name, tp_size=8)
    if any("could not size" in note for note in node.notes):
        pytest.skip("SGLang needs the publisher's own code to read this config")
    command = launch_command(node, system_of(node, storage_tokens=10**7), "fcfs", 100_000)
    deployment = Deployment(model.config, (), *find_gpu("b300", 8)[2:], weights_bytes=0)
    (error,) = _map(build_pools, [(deployment, command)], 1)
    return error


def test_deepseek_v4s_command_builds_every_tier():
    assert error_in_building("DeepSeek-V4-Flash") is None


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", {find_model(name).config["architectures"][0]: name for name in known_models()}.values()
)
def test_each_architectures_command_builds_every_tier(name):
    try:
        assert error_in_building(name) is None
    except CommandError as error:
        pytest.skip(f"a plan prints no command: {error}")


def test_blackwell_is_timed_on_the_back_end_that_sglang_would_choose():
    node = node_of(gpu="b200", model="Qwen3.5-397B-A17B-NVFP4", tp_size=4, accept_length=3)
    assert not node.hardware.backend.is_balanced
    # NVIDIA's own choice for this model is Triton, on which it would be over 6 ms.
    assert node.hardware.timing.decode_ms([100_000]) < 2.5


def test_dcp_deals_out_an_mla_models_kv():
    node = node_of(gpu="b200", model="DeepSeek-V3.1-NVFP4", tp_size=4)
    assert node.dcp_device_tokens == pytest.approx(4 * node.defaults["device_tokens"], rel=0.2)
