"""Cohorts on a linear hybrid with an FP8 cache, whose layers have scales of their own."""

import os

import pytest
import torch

from coda_sglang.lab.in_process import dummy_scheduler
from tests.attention.rig import HEADS, KV_HEADS, LAYERS, SIZE, Rig, prepared
from tests.support.runner import VOCAB

MIXED, COHORTS = [90, 3, 200, 17, 40, 5, 150], [[3, 5, 17, 40], [90, 150, 200]]
QWEN3_NEXT = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_hidden_layers": 2 * LAYERS,
    "full_attention_interval": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": SIZE,
    "partial_rotary_factor": 0.5,
    "vocab_size": VOCAB,
    "max_position_embeddings": 512,
    "linear_conv_kernel_dim": 4,
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 64),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_experts"), 2),
    "shared_expert_intermediate_size": 64,
    "num_experts_per_tok": 1,
}


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    keywords = {"schedule_policy": "coda", "disable_overlap_schedule": True, "dtype": "bfloat16"}
    keywords |= {"max_total_tokens": 2048, "max_running_requests": 12, "max_mamba_cache_size": 64}
    keywords["kv_cache_dtype"] = "fp8_e4m3"
    return prepared(dummy_scheduler(tmp_path_factory.mktemp("model"), QWEN3_NEXT, keywords))


@pytest.fixture
def rig(scheduler, monkeypatch):
    with Rig(scheduler, monkeypatch).running() as rig:
        assert rig.runner.kv_cache_dtype == torch.float8_e4m3fn
        for layer, scales in zip(rig.layers, [(0.5, 0.25), (0.25, 2.0)], strict=True):
            layer.k_scale_float, layer.v_scale_float = scales
            layer.k_scale, layer.v_scale = map(torch.tensor, scales)
        yield rig


def test_eagerly(rig):
    rig.start("flashinfer", "cohort")
    assert rig.decode(MIXED) == COHORTS
    assert rig.decode([30, 31]) == [[30, 31]]


def test_under_graphs(rig):
    rig.start("flashinfer", "cohort")
    rig.capture()
    # No kernel runs during a capture, so it has left NaN in the linear layers' states.
    states = rig.runner.req_to_token_pool.mamba_pool.mamba_cache
    for state in (*states.conv, states.temporal):
        state.zero_()
    assert (rig.decode(MIXED, replay=True), rig.replayed) == (COHORTS, (8, "cohort"))
    assert rig.decode([50, 1, 2, 3, 60], replay=True) == [[1, 2, 3], [50, 60]]


def test_the_balanced_kernel_steps_aside(rig):
    rig.start("flashinfer", "balanced")
    assert "quantized" in rig.feature()["reason"]
