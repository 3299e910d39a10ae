"""The modes that stop start-up, and those in which a decision steps aside."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from coda_sglang.config import FLEET_DIRECTORY_VARIABLE, POLICY_NAME, StartupError
from coda_sglang.engine.cpu import detect
from coda_sglang.engine.versions import supported_version


class _Mode(NamedTuple):
    name: str
    flags: str
    is_on: Callable[[Any], object]


_REFUSED_MODES = (
    _Mode("pipeline parallelism", "--pp-size", lambda args: args.pp_size > 1),
    _Mode(
        "prefill-decode disaggregation",
        "--disaggregation-mode",
        lambda args: args.disaggregation_mode != "null",
    ),
    _Mode("diffusion models", "--dllm-algorithm", lambda args: args.dllm_algorithm),
    _Mode(
        "priority scheduling",
        "--enable-priority-scheduling",
        lambda args: args.enable_priority_scheduling,
    ),
    # These caches answer a match with a remote lookup, and the tiers they report are not HiCache's.
    _Mode(
        "an external KV cache",
        "--enable-lmcache, --enable-flexkv and --enable-unified-cache-external-linker",
        lambda args: (
            args.enable_lmcache or args.enable_flexkv or args.enable_unified_cache_external_linker
        ),
    ),
)
_MODES_THAT_NEED_1_0 = (
    _Mode(
        "attention data parallelism",
        "--attn-dp-size and --enable-dp-attention",
        lambda args: (args.attn_dp_size or 1) > 1 or args.enable_dp_attention,
    ),
    _Mode(
        "speculative decoding", "--speculative-algorithm", lambda args: args.speculative_algorithm
    ),
    _Mode("LoRA", "--enable-lora and --lora-paths", lambda a: a.enable_lora or a.lora_paths),
    _Mode("multimodal input", "--enable-multimodal", lambda args: args.enable_multimodal),
)
# Here the pool's tokens are not what requests take, or a match is more than a look at the cache.
_STOCK_ORDER_MODES = (
    _Mode("unified memory", "--enable-unified-memory", lambda args: args.enable_unified_memory),
    _Mode("sparse KV in host memory", "--enable-hisparse", lambda args: args.enable_hisparse),
    _Mode(
        "context parallelism",
        "--attn-cp-size, --dcp-size or --enable-kv-cache-sharding",
        lambda args: args.attn_cp_size > 1 or args.dcp_size > 1 or args.enable_kv_cache_sharding,
    ),
    _Mode("a cache of another kind", "--radix-cache-backend", lambda a: a.radix_cache_backend),
    _Mode("streaming sessions", "--enable-streaming-session", lambda a: a.enable_streaming_session),
    _Mode("split documents", "--uocr-doc-split", lambda a: getattr(a, "uocr_doc_split", False)),
)


def is_selected(server_args: Any) -> bool:
    return getattr(server_args, "schedule_policy", None) == POLICY_NAME


def _resolved(server_args: Any) -> Any:
    from sglang.srt.arg_groups.model_override_base import resolving_view

    return resolving_view(server_args)


def why_not_admitting(server_args: Any) -> str | None:
    args = _resolved(server_args)
    return next(
        (
            f"Coda cannot price {mode.name} ({mode.flags}), so requests start in SGLang's order"
            for mode in _STOCK_ORDER_MODES
            if mode.is_on(args)
        ),
        None,
    )


def fleet_directory() -> str | None:
    return os.environ.get(FLEET_DIRECTORY_VARIABLE)


def why_not_routing(server_args: Any) -> str | None:
    if fleet_directory():
        return None
    # What the user gave, since SGLang resolves `auto` to round robin.
    method = server_args._raw_input["load_balance_method"]
    args = _resolved(server_args)
    if args.dp_size * (args.attn_dp_size or 1) == 1:
        return "there is one worker (--dp-size is 1)"
    if args.nnodes > 1:
        return "workers on other machines cannot report to the router (--nnodes is above 1)"
    return None if method in ("auto", POLICY_NAME) else f"--load-balance-method is {method}"


def check_routing(args: Any) -> None:
    if args.load_balance_method == POLICY_NAME and not is_selected(args):
        raise StartupError(
            f"--load-balance-method {POLICY_NAME} needs --schedule-policy {POLICY_NAME}. "
            "Add that, or name another method."
        )


def check_recording(args: Any, path: str) -> None:
    from coda_sglang.traces.recording import RoundFile

    supported_version()
    if args.tokenizer_worker_num > 1:
        raise StartupError(
            "--coda-record needs one process that sees every request. Leave out "
            "--tokenizer-worker-num while recording."
        )
    RoundFile(path).close()


def unsupported(mode: str, way_out: str) -> StartupError:
    return StartupError(
        f"--schedule-policy {POLICY_NAME} does not support {mode}. "
        f"{way_out}, or use another --schedule-policy."
    )


def check_flags(args: Any) -> None:
    """Needs no model, so it can run before SGLang downloads one."""
    is_old = supported_version().major < 1
    for mode in _REFUSED_MODES:
        if mode.is_on(args):
            raise unsupported(mode.name, f"Leave out {mode.flags}")
    for mode in _MODES_THAT_NEED_1_0 if is_old else ():
        if mode.is_on(args):
            way_out = f"Upgrade to SGLang 1.0, leave out {mode.flags}"
            raise unsupported(f"{mode.name} on SGLang 0.5", way_out)
    detect.check_driver()


def check(server_args: Any) -> None:
    """Check resolved server arguments, and the model that they name."""
    if not is_selected(server_args):
        return
    from sglang.srt.arg_groups.model_override_base import model_config_of

    check_flags(_resolved(server_args))
    if supported_version().major < 1 and model_config_of(server_args).is_multimodal:
        way_out = "Upgrade to SGLang 1.0, serve this model as text only with --language-model-only"
        raise unsupported("multimodal input on SGLang 0.5", way_out)
