"""The bytes of caches that no CPU can serve, from SGLang's own sizing of the models' configs."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.model_executor.model_runner import resolve_layer_indices

from coda_sglang.engine import compat
from coda_sglang.engine.startup.shape import model_shape
from tests.support.mode_models import write_default_config
from tests.support.runner import build_scheduler

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
LATENT, INDEX = 512 + 64, 128 + 4


@pytest.fixture(scope="module")
def sizing(tmp_path_factory):
    sizes = {"heads": 1, "kv_heads": 1, "head_size": 16, "layers": 1, "context": 512}
    scheduler = build_scheduler(tmp_path_factory.mktemp("model"), **sizes)
    return scheduler.tp_worker.model_runner.kv_cache_configurator


def runner_of(sizing, directory, architecture, family, dtype, page=1):
    model = ModelConfig(write_default_config(directory, architecture, family))
    window = model.sliding_window_size if model.is_hybrid_swa else None
    sizing = dataclasses.replace(
        sizing,
        model_config=model,
        kv_cache_dtype=dtype,
        kv_cache_dtype_str={BF16: "bfloat16", FP8: "fp8_e4m3"}[dtype],
        page_size=page,
        sliding_window_size=window,
        is_hybrid_swa=model.is_hybrid_swa,
        use_mla_backend=model.attention_arch == AttentionArch.MLA,
        layer_info=resolve_layer_indices(
            model=None, model_config=model, is_draft_worker=False, draft_model_idx=None
        ),
    )
    return SimpleNamespace(
        kv_cache_configurator=sizing, model_config=model, sliding_window_size=window
    )


@pytest.mark.parametrize(
    ("architecture", "family", "dtype", "per_token", "per_request"),
    [
        pytest.param("DeepseekV3ForCausalLM", "deepseek_v3", BF16, 61 * LATENT * 2, 0, id="MLA"),
        pytest.param("DeepseekV3ForCausalLM", "deepseek_v3", FP8, 61 * LATENT, 0, id="FP8"),
        pytest.param(
            *("DeepseekV32ForCausalLM", "deepseek_v32", BF16, 61 * (LATENT * 2 + INDEX), 0),
            id="sparse",
        ),
        pytest.param(
            # Half of 36 layers see a window of 128. Each has 8 heads of 64, for keys and values.
            *("GptOssForCausalLM", "gpt_oss", BF16, 18 * 2048, 18 * 2048 * 128),
            id="sliding window",
        ),
        pytest.param(
            # 12 layers of 2 heads of 256, and 36 with 32 matrices of 128 x 128 and a convolution.
            *("Qwen3NextForCausalLM", "qwen3_next", BF16, 12 * 2048),
            36 * (32 * 128 * 128 * 4 + 8192 * 3 * 2),
            id="linear",
        ),
    ],
)
def test_bytes(sizing, tmp_path, architecture, family, dtype, per_token, per_request):
    runner = runner_of(sizing, tmp_path, architecture, family, dtype)
    assert compat.cache_bytes(runner) == (per_token, per_request)


def test_deepseek_v4_is_priced_by_its_compressed_layers(sizing, tmp_path):
    runner = runner_of(sizing, tmp_path, "DeepseekV4ForCausalLM", "deepseek_v4", FP8, 256)
    per_token, per_request = compat.cache_bytes(runner)
    # Two layers keep every fourth token, with an index, and one every 128th.
    # An entry is 584 bytes, and its pages are padded.
    assert per_token == pytest.approx(2 * (584 + INDEX) / 4 + 584 / 128, rel=0.02)
    assert per_request > 4 * 584 * 128
    assert model_shape(runner.model_config, per_token, 1, 1).scanned_share < 0.25
