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


def side_of(args: ServerArgs) -> str | None:
    """Returns `prefill` or `decode` on a split server, and None on any other."""
    return None if args.disaggregation_mode == "null" else str(args.disaggregation_mode)


REFUSED = (Mode("diffusion models", "--dllm-algorithm", lambda args: args.dllm_algorithm),)
REFUSED_ON_0_5 = (
    Mode("pipeline parallelism", "--pp-size", lambda args: args.pp_size > 1),
    Mode("prefill-decode disaggregation", "--disaggregation-mode", side_of),
    Mode(
        "attention data parallelism",
        "--attn-dp-size and --enable-dp-attention",
        lambda args: (args.attn_dp_size or 1) > 1 or args.enable_dp_attention,
    ),
    Mode(
        "speculative decoding", "--speculative-algorithm", lambda args: args.speculative_algorithm
    ),
    Mode("LoRA", "--enable-lora and --lora-paths", lambda a: a.enable_lora or a.lora_paths),
    Mode("LMCache", "--enable-lmcache", lambda args: args.enable_lmcache),
    Mode("multimodal input", "--enable-multimodal", lambda args: args.enable_multimodal),
)
# In these modes Coda cannot count a request's memory in tokens, or matching a prompt against the
# cache has side effects.
IN_STOCK_ORDER = (
    Mode("unified memory", "--enable-unified-memory", lambda args: args.enable_unified_memory),
    Mode("sparse KV in host memory", "--enable-hisparse", lambda args: args.enable_hisparse),
    Mode(
        "context parallelism in prefill",
        "--attn-cp-size or --enable-kv-cache-sharding",
        lambda args: args.attn_cp_size > 1 or args.enable_kv_cache_sharding,
    ),
    Mode(
        "an external cache that is asked at each match",
        "--enable-flexkv or --enable-unified-cache-external-linker",
        lambda args: args.enable_flexkv or args.enable_unified_cache_external_linker,
    ),
    Mode("a cache of another kind", "--radix-cache-backend", lambda a: a.radix_cache_backend),
    Mode("streaming sessions", "--enable-streaming-session", lambda a: a.enable_streaming_session),
    Mode("split documents", "--uocr-doc-split", lambda a: getattr(a, "uocr_doc_split", False)),
    # In these modes a split server's requests pass through its queues in another order.
    Mode(
        "a split pipeline",
        "--pp-size with --disaggregation-mode",
        lambda a: side_of(a) and a.pp_size > 1,
    ),
    Mode(
        "a server that changes sides",
        "--enable-pd-role-switch",
        lambda a: side_of(a) and a.enable_pd_role_switch,
    ),
    Mode(
        "a prefill that starts before its memory is reserved",
        "--optimistic-prefill-attempts or --disaggregation-decode-allocation-policy",
        lambda args: (
            side_of(args)
            and (
                args.optimistic_prefill_attempts
                or args.disaggregation_decode_allocation_policy != "early"
            )
        ),
    ),
)
