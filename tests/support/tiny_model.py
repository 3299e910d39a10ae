"""A tiny Llama with seeded weights, whose every output depends on its whole context."""

import json
import re
import string
from pathlib import Path

VOCAB = 2048
FIRST_PLAIN_TOKEN = 16
# A prompt that ends on one of these words gets this reply, and then the end token.
SCRIPTED_REPLIES = {
    "call-fast": '<tool_call>\n{"name": "fast", "arguments": {}}\n</tool_call>',
    "call-list": '<tool_call>\n{"name": "list_files", "arguments": {}}\n</tool_call>',
    "answer": "done",
}
_END_TOKEN = 2
# Like Qwen's: one system message, and reasoning only since the person last spoke.
STRICT_TEMPLATE = """
{% set asked = namespace(last=0) %}
{% for m in messages if m.role == 'user' %}{% set asked.last = messages.index(m) %}{% endfor %}
{% for m in messages %}
{% if m.role in ('system', 'developer') and not loop.first %}{{ raise_exception('no') }}{% endif %}
{{ m.role }}
{% if show_thoughts is not false and (keep_thoughts or loop.index0 > asked.last) %}
{{ m.reasoning_content or '' }}
{% endif %}
{{ m.content or '' }}
{% endfor %}
"""


def _tokens_of(script):
    words = (word for pair in script.items() for word in pair)
    return {word: token for token, word in enumerate(words, start=_END_TOKEN + 1)}


TOKEN_OF = _tokens_of(SCRIPTED_REPLIES)
_HIDDEN, _MLP, _HEAD_DIM = 64, 128, 16


def write_tiny_model(
    directory: Path,
    context_length: int = 16_384,
    sliding_window: int = 0,
    layers: int = 2,
    heads: int = 4,
    script: dict[str, str] = SCRIPTED_REPLIES,
    cue_with_tools: str = "{{ 'answer' if messages[-1].role == 'tool' else 'call-list' }}",
    template: str = "{% for m in messages %}{{ m.content or '' }} {% endfor %}",
    reads_any_text: bool = False,
) -> Path:
    """With `sliding_window` it is a Gemma 2, whose first layer has one, and has no script."""
    import numpy as np
    from safetensors.numpy import save_file
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    token_of = _tokens_of(script)
    kv_heads = max(1, heads // 2)

    def matrix(rows, columns, gain=1.0):
        return (rng.standard_normal((rows, columns)) * gain / columns**0.5).astype(np.float32)

    ones = np.ones(_HIDDEN, np.float32)
    weights = {
        "model.embed_tokens.weight": matrix(VOCAB, _HIDDEN),
        "model.norm.weight": ones,
        "lm_head.weight": matrix(VOCAB, _HIDDEN, gain=3),
    }
    for cue, reply in () if sliding_window else script.items():
        for word, next_token in ((cue, token_of[reply]), (reply, _END_TOKEN)):
            # So large that no layer can turn it away from the next token's row.
            row = 100 * weights["lm_head.weight"][next_token]
            weights["model.embed_tokens.weight"][token_of[word]] = row
    for layer in range(layers):
        # The gains make attention sharp and dominant, so that wrong KV changes the output.
        parts = {
            "self_attn.q_proj": matrix(heads * _HEAD_DIM, _HIDDEN, gain=1.5),
            "self_attn.k_proj": matrix(kv_heads * _HEAD_DIM, _HIDDEN, gain=1.5),
            "self_attn.v_proj": matrix(kv_heads * _HEAD_DIM, _HIDDEN),
            "self_attn.o_proj": matrix(_HIDDEN, heads * _HEAD_DIM),
            "mlp.gate_proj": matrix(_MLP, _HIDDEN),
            "mlp.up_proj": matrix(_MLP, _HIDDEN),
            "mlp.down_proj": matrix(_HIDDEN, _MLP, gain=0.3),
            "input_layernorm": ones,
            "post_attention_layernorm": ones,
        }
        if sliding_window:
            parts |= {"pre_feedforward_layernorm": ones, "post_feedforward_layernorm": ones}
        weights |= {f"model.layers.{layer}.{name}.weight": w for name, w in parts.items()}
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})

    words = ["<unk>", "<s>", "</s>", *token_of]
    words += string.ascii_letters * reads_any_text
    words += [f"t{i}" for i in range(len(words), VOCAB)]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if reads_any_text:
        # Any other word becomes its first letter, so that a change to the text changes the tokens.
        cues = "|".join(map(re.escape, script))
        rest_of_word = rf"(?<!\S)(?!(?:{cues}|t\d+)(?!\S))[^\sA-Za-z]*[A-Za-z]\K\S+"
        tokenizer.normalizer = normalizers.Replace(Regex(rest_of_word), "")
    tokenizer.save(str(directory / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "unk_token": "<unk>",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": (
                # Given tools, it calls one and then answers.
                template + "{% if tools %}" + cue_with_tools + "{% endif %}"
            ),
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": _HIDDEN,
            "intermediate_size": _MLP,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": _HEAD_DIM,
            "vocab_size": VOCAB,
            "max_position_embeddings": context_length,
            "rms_norm_eps": 1e-5,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "tie_word_embeddings": False,
            "dtype": "float32",
        },
    }
    if sliding_window:
        files["config.json"] |= {
            "architectures": ["Gemma2ForCausalLM"],
            "model_type": "gemma2",
            "hidden_act": "gelu_pytorch_tanh",
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": _HEAD_DIM,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "sliding_window": sliding_window,
            "layer_types": ["sliding_attention", "full_attention"],
        }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return directory
