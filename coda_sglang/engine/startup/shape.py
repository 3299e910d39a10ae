"""A model's work for each token, from its config."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.configs.hybrid_arch import mambaish_config

from coda_sglang.policy.estimate import ModelShape

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig


_EXPERT_COUNT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts")
# Of DeepSeek-V4's layers, those that keep one entry for this many tokens have an index.
_INDEXED_RATIO = 4


def model_shape(
    model_config: ModelConfig,
    kv_bytes_per_token: float,
    tp_size: int,
    attention_ranks: int,
    is_dense: bool = False,
) -> ModelShape:
    """`attention_ranks` is less than `tp_size` under attention data parallelism."""
    text = model_config.hf_text_config
    hidden, layers = model_config.hidden_size, model_config.num_hidden_layers
    query_width = model_config.num_attention_heads * model_config.head_dim
    kv_width = model_config.get_total_num_kv_heads() * model_config.head_dim
    dense_width = _largest(text, "intermediate_size") or 4 * hidden
    expert_width = _largest(text, "moe_intermediate_size") or dense_width
    experts_used = 0 if is_dense else _largest(text, "num_experts_per_tok")
    experts = max(_largest(text, field) for field in _EXPERT_COUNT_FIELDS)
    mlp_width = experts_used * expert_width or dense_width
    # Query, key, value and output projections, and a gated MLP's three.
    widths = 2 * (query_width + kv_width) / attention_ranks + 3 * mlp_width / tp_size
    attention_width = full_attention_layers(model_config) * query_width / attention_ranks
    scanned_share = 1.0
    if _largest(text, "index_topk"):
        # Sparse attention scans only an index of keys, and every rank scans all of it.
        ratios = getattr(text, "compress_ratios", None)
        indexes = ratios.count(_INDEXED_RATIO) / _INDEXED_RATIO if ratios else layers
        attention_width = indexes * text.index_n_heads * text.index_head_dim / 2
        scanned_share = min(1.0, indexes * text.index_head_dim / kv_bytes_per_token)
    return ModelShape(
        active_parameters=layers * hidden * widths,
        attention_width=attention_width,
        scanned_share=scanned_share,
        kv_bytes_per_token=float(kv_bytes_per_token),
        active_expert_parameters=layers * hidden * 3 * experts_used * expert_width / tp_size,
        expert_share=experts_used / experts if 0 < experts_used <= experts else 1.0,
    )


def full_attention_layers(model_config: ModelConfig) -> int:
    """Leaves out recurrent and sliding-window layers, whose work does not grow with context."""
    if recurrent := mambaish_config(model_config):
        return len(recurrent.full_attention_layer_ids)
    if model_config.is_hybrid_swa:
        return len(model_config.full_attention_layer_ids or ())
    return int(model_config.num_hidden_layers)


def _largest(config: object, field: str) -> int:
    """Some models give a size for each layer."""
    value = getattr(config, field, None) or 0
    return int(max(value) if isinstance(value, list | tuple) else value)
