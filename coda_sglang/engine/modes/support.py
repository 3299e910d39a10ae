"""The modes that stop start-up, and those in which admission steps aside."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


class Mode(NamedTuple):
    name: str
    flags: str
    is_on: Callable[[ServerArgs], object]


REFUSED = (
    Mode("pipeline parallelism", "--pp-size", lambda args: args.pp_size > 1),
    Mode(
        "prefill-decode disaggregation",
        "--disaggregation-mode",
        lambda args: args.disaggregation_mode != "null",
    ),
    Mode("diffusion models", "--dllm-algorithm", lambda args: args.dllm_algorithm),
    # These caches answer a match with a remote lookup, and the tiers they report are not HiCache's.
    Mode(
        "an external KV cache",
        "--enable-lmcache, --enable-flexkv and --enable-unified-cache-external-linker",
        lambda args: (
            args.enable_lmcache or args.enable_flexkv or args.enable_unified_cache_external_linker
        ),
    ),
)
REFUSED_ON_0_5 = (
    Mode(
        "attention data parallelism",
        "--attn-dp-size and --enable-dp-attention",
        lambda args: (args.attn_dp_size or 1) > 1 or args.enable_dp_attention,
    ),
    Mode(
        "speculative decoding", "--speculative-algorithm", lambda args: args.speculative_algorithm
    ),
    Mode("LoRA", "--enable-lora and --lora-paths", lambda a: a.enable_lora or a.lora_paths),
    Mode("multimodal input", "--enable-multimodal", lambda args: args.enable_multimodal),
)
# Here the pool's tokens are not what requests take, or a match is more than a look at the cache.
IN_STOCK_ORDER = (
    Mode("unified memory", "--enable-unified-memory", lambda args: args.enable_unified_memory),
    Mode("sparse KV in host memory", "--enable-hisparse", lambda args: args.enable_hisparse),
    Mode(
        "context parallelism",
        "--attn-cp-size, --dcp-size or --enable-kv-cache-sharding",
        lambda args: args.attn_cp_size > 1 or args.dcp_size > 1 or args.enable_kv_cache_sharding,
    ),
    Mode("a cache of another kind", "--radix-cache-backend", lambda a: a.radix_cache_backend),
    Mode("streaming sessions", "--enable-streaming-session", lambda a: a.enable_streaming_session),
    Mode("split documents", "--uocr-doc-split", lambda a: getattr(a, "uocr_doc_split", False)),
)
