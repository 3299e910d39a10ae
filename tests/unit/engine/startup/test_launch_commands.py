"""Coda's start-up checks, on the flags that models' makers and SGLang's cookbook publish.

Each model is its family's default config. Flags that SGLang 1.0 renamed have their new names.
"""

import msgspec
import pytest

from tests.support.mode_models import write_default_config


def drafts(algorithm, steps):
    return (
        f"--speculative-algorithm {algorithm} --speculative-num-steps {steps} "
        f"--speculative-eagle-topk 1 --speculative-num-draft-tokens {steps + 1}"
    )


EAGLE, ONE_STEP = drafts("EAGLE", 3), drafts("EAGLE", 1)
QWEN, GLM = "--tool-call-parser qwen3_coder", "--tool-call-parser glm47"
SHORT_PAGES, LONG_CHUNKS = "--context-length 8192 --page-size 32", "--chunked-prefill-size 32768"
DEEP_EP = "--moe-a2a-backend deepep"
QWEN3_MOE = "Qwen3MoeForCausalLM", "qwen3_moe"
QWEN3_5_MOE = "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"
GLM4, GLM5 = ("Glm4MoeForCausalLM", "glm4_moe"), ("GlmMoeDsaForCausalLM", "glm_moe_dsa")
COMMANDS = {
    "Qwen3-Coder-30B": (*QWEN3_MOE, f"--tp 1 {SHORT_PAGES} {QWEN}"),
    "Qwen3-Coder-480B": (*QWEN3_MOE, f"--tp 8 --ep 2 {SHORT_PAGES}"),
    "Qwen3-Coder-Next": ("Qwen3NextForCausalLM", "qwen3_next", f"--tp 2 {QWEN}"),
    "Qwen3.5-397B": (*QWEN3_5_MOE, f"--tp 8 {QWEN} {drafts('NEXTN', 3)}"),
    "Qwen3.6-35B": (*QWEN3_5_MOE, f"{QWEN} {EAGLE}"),
    "Qwen3.8-27B": (
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        f"--attention-backend flashinfer {LONG_CHUNKS} {QWEN}",
    ),
    "GLM-4.6": (*GLM4, "--tp 8 --tool-call-parser glm"),
    "GLM-4.7": (*GLM4, f"--tp-size 8 {GLM} {EAGLE}"),
    "GLM-4.7-Flash": (
        "Glm4MoeLiteForCausalLM",
        "glm4_moe_lite",
        f"--tp 1 --attention-backend triton {GLM}",
    ),
    "GLM-5.1": (*GLM5, f"--tp 8 {GLM} {EAGLE}"),
    "GLM-5.2": (*GLM5, f"--tp 8 --attn-dp-size 8 {DEEP_EP} {ONE_STEP} {LONG_CHUNKS}"),
    "Kimi-K2": ("DeepseekV3ForCausalLM", "deepseek_v3", "--tp 8 --attn-dp-size 4"),
    "Kimi-K2.5": (
        "KimiK25ForConditionalGeneration",
        "kimi_k25",
        "--tp 8 --tool-call-parser kimi_k2",
    ),
    "DeepSeek-V3.2": (
        "DeepseekV32ForCausalLM",
        "deepseek_v32",
        "--tp 8 --tool-call-parser deepseekv31",
    ),
    "DeepSeek-V4-Flash": (
        "DeepseekV4ForCausalLM",
        "deepseek_v4",
        f"--tp 4 --attn-dp-size 4 {DEEP_EP} {ONE_STEP}",
    ),
    "MiniMax-M2": ("MiniMaxM2ForCausalLM", "minimax_m2", "--tp 4 --tool-call-parser minimax-m2"),
    "gpt-oss-120b": ("GptOssForCausalLM", "gpt_oss", "--tp 8 --tool-call-parser gpt-oss"),
    "Devstral-2": ("Ministral3ForCausalLM", "ministral3", "--tp 2 --tool-call-parser mistral"),
    "Devstral-Small-2": ("Mistral3ForConditionalGeneration", "mistral3", ""),
    "Gemma-4": ("Gemma4ForConditionalGeneration", "gemma4", "--tool-call-parser gemma4"),
    "Nemotron-3-Super": ("NemotronHForCausalLM", "nemotron_h", f"--tp 4 {QWEN}"),
    "MiMo-V2-Flash": (
        "MiMoV2FlashForCausalLM",
        "mimo_v2_flash",
        f"--tp 8 --attn-dp-size 2 {EAGLE} --enable-multi-layer-eagle --tool-call-parser mimo",
    ),
}


def parse(srt, *flags):
    args = srt.parse("--schedule-policy", "coda", *flags)
    # SGLang keeps this when it resolves the flags, which for these needs their GPUs.
    args._raw_input = msgspec.structs.asdict(args)
    return args


@pytest.mark.parametrize(("architecture", "family", "flags"), COMMANDS.values(), ids=COMMANDS)
def test_a_published_command_is_accepted_and_priced(srt, tmp_path, architecture, family, flags):
    from sglang.srt.configs.model_config import ModelConfig

    from coda_sglang.engine.startup import validation
    from coda_sglang.engine.startup.shape import model_shape

    write_default_config(tmp_path, architecture, family)
    args = parse(srt, "--model-path", str(tmp_path), *flags.split())

    shown_to_sglang = []
    validation.check(lambda args: shown_to_sglang.append(args.schedule_policy), args)
    assert (shown_to_sglang, args.schedule_policy) == (["fcfs"], "coda")
    assert validation.why_not_admitting(args) is None
    assert (validation.why_not_routing(args) is None) == ("--attn-dp-size" in flags)
    ranks = args.tp_size, args.tp_size // args.attn_dp_size
    shape = model_shape(ModelConfig(str(tmp_path)), 50_000, *ranks)
    assert shape.active_parameters > 0 and shape.attention_width > 0


def test_routing_steps_aside_where_workers_are_on_other_machines(srt):
    from coda_sglang.engine.startup.validation import why_not_routing

    flags = "--tp 16 --attn-dp-size 16 --nnodes 2"
    assert "--nnodes" in why_not_routing(parse(srt, *flags.split()))


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-unified-memory",
        "--enable-hisparse",
        "--attn-cp-size 2",
        "--enable-kv-cache-sharding",
        "--radix-cache-backend other",
        "--enable-streaming-session",
        "--uocr-doc-split",
        "--enable-flexkv",
        "--enable-unified-cache-external-linker",
        "--pp-size 2 --disaggregation-mode prefill",
        "--enable-pd-role-switch --disaggregation-mode decode",
        "--optimistic-prefill-attempts 1 --disaggregation-mode prefill",
    ],
)
def test_admission_steps_aside_from_a_cache_that_it_cannot_price(srt, flags):
    from coda_sglang.engine.startup.validation import why_not_admitting

    args = srt.parse("--schedule-policy", "coda", *flags.split())
    assert flags.split()[0] in why_not_admitting(args)
