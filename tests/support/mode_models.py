"""Tiny models with seeded weights, for the modes that a plain Llama does not reach."""

import base64
import io
import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.tiny_model import VOCAB

_MEDIA_WORDS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
FIRST_MEDIA_TOKEN = VOCAB - len(_MEDIA_WORDS)
IMAGE = "".join(_MEDIA_WORDS[n] for n in (0, 2, 1))
_MEDIA_IDS = {
    f"{name}_token_id": token
    for token, name in enumerate(
        ("vision_start", "vision_end", "image", "video"), start=FIRST_MEDIA_TOKEN
    )
}
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 16_384,
    # Large, so that wrong KV changes the output.
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 16,
}


def image(seed):
    """A PNG as a data URL."""
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(256, size=(128, 128, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def write_qwen3_5(directory):
    """Multimodal, with one linear-attention layer and one of full attention."""
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    text = _TEXT | {
        "rope_parameters": _ROPE | {"mrope_interleaved": True, "partial_rotary_factor": 1.0},
        "partial_rotary_factor": 1.0,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    vision = _VISION | {"num_position_embeddings": 64, "deepstack_visual_indexes": []}
    config = Qwen3_5Config(text_config=text, vision_config=vision, **_MEDIA_IDS)
    # Transformers drops it, and SGLang reads it in place of the layers' types.
    config.text_config.full_attention_interval = 2
    return _save(directory, Qwen3_5ForConditionalGeneration, config, "Qwen3VL", "Qwen3VL")


def write_qwen2_5_vl(directory):
    """Multimodal. SGLang keys its cache by the images as well as by the tokens."""
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    config = Qwen2_5_VLConfig(
        text_config=_TEXT | {"rope_parameters": _ROPE},
        vision_config=_VISION | {"fullatt_block_indexes": [0], "patch_size": 14},
        **_MEDIA_IDS,
    )
    return _save(directory, Qwen2_5_VLForConditionalGeneration, config, "Qwen2_5_VL", "Qwen2VL")


def _save(directory, model_class, config, processor, video_processor):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    model = model_class(config)
    # It never writes a placeholder, which would stand for an image in the next turn.
    model.lm_head.weight.data[FIRST_MEDIA_TOKEN:] = 0
    model.save_pretrained(directory)

    words = ["<unk>", "<s>", "</s>", *(f"t{n}" for n in range(3, FIRST_MEDIA_TOKEN)), *_MEDIA_WORDS]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_MEDIA_WORDS)
    # Transformers rebuilds a Qwen3.5 tokenizer as BPE, and keeps only added tokens whole.
    tokenizer.add_tokens(words[3:FIRST_MEDIA_TOKEN])
    tokenizer.save(str(directory / "tokenizer.json"))
    media = {
        "processor_class": f"{processor}Processor",
        "patch_size": config.vision_config.patch_size,
        "merge_size": 2,
        "temporal_patch_size": 2,
        "size": {"shortest_edge": 1024, "longest_edge": 1 << 20},
    }
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }} {% else %}"
        f"{{% for part in m.content %}}{{{{ part.text or '{IMAGE}' }}}} {{% endfor %}}"
        "{% endif %}{% endfor %}"
    )
    files = {
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{f"{name}_token": "<unk>" for name in ("unk", "pad")},
            "eos_token": "</s>",
            "chat_template": template,
        },
        "preprocessor_config": media | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config": media
        | {"video_processor_type": f"{video_processor}VideoProcessor"},
    }
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory


def write_eagle_draft(directory, target):
    """One layer that passes a token's embedding on, so it guesses the scripted replies."""
    directory.mkdir(exist_ok=True)
    weights = {
        name.removeprefix("model."): weight
        * (not name.endswith(("o_proj.weight", "down_proj.weight")))
        for name, weight in load_file(target / "model.safetensors").items()
        if ("layers.0." in name and "input_layernorm" not in name) or "embed_tokens" in name
    }
    weights |= {"fc.weight": np.eye(64, 128, dtype=np.float32), "fc.bias": np.zeros(64, np.float32)}
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((target / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def write_adapter(directory, seed):
    """A LoRA adapter for the tiny Llama's attention outputs."""
    directory.mkdir(exist_ok=True)
    random, rank = np.random.default_rng(seed), 8
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{part}.weight": (
            random.standard_normal(shape).astype(np.float32) / 4
        )
        for layer in range(2)
        for part, shape in (("A", (rank, 64)), ("B", (64, rank)))
    }
    save_file(weights, directory / "adapter_model.safetensors", metadata={"format": "pt"})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return directory


# What these families' checkpoints give, and Transformers' default configs leave out.
_CHECKPOINT_FIELDS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), (("full_attention_interval", 4),)),
    "deepseek_v4": (("num_hidden_layers", 4), ("compress_ratios", [0, 4, 128, 4])),
    "mimo_v2_flash": (("hybrid_layer_pattern", [0, 1, 1, 1, 1, 1] * 8),),
}


def write_default_config(directory, architecture, family):
    """A family's full-sized config, with no weights."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(family).to_dict() | {"architectures": [architecture]}
    config.get("text_config", config).update(_CHECKPOINT_FIELDS.get(family, ()))
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)
