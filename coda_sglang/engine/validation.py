"""Stops start-up in the modes where Coda's decisions would be wrong or have never been tested."""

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
        "attention data parallelism",
        "--attn-dp-size and --enable-dp-attention",
        lambda args: (args.attn_dp_size or 1) > 1 or getattr(args, "enable_dp_attention", False),
    ),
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
    _Mode(
        "speculative decoding", "--speculative-algorithm", lambda args: args.speculative_algorithm
    ),
    _Mode("LoRA", "--enable-lora and --lora-paths", lambda a: a.enable_lora or a.lora_paths),
    _Mode("multimodal input", "--enable-multimodal", lambda args: args.enable_multimodal),
    # These caches answer a match with a remote lookup, and the tiers they report are not HiCache's.
    _Mode(
        "an external KV cache",
        "--enable-lmcache, --enable-flexkv and --enable-unified-cache-external-linker",
        lambda args: (
            args.enable_lmcache or args.enable_flexkv or args.enable_unified_cache_external_linker
        ),
    ),
)


def is_selected(server_args: Any) -> bool:
    return getattr(server_args, "schedule_policy", None) == POLICY_NAME


def fleet_directory() -> str | None:
    return os.environ.get(FLEET_DIRECTORY_VARIABLE)


def why_not_routing(server_args: Any) -> str | None:
    if fleet_directory():
        return None
    # What the user gave, since SGLang resolves `auto` to round robin.
    method = server_args._raw_input["load_balance_method"]
    if server_args.dp_size == 1:
        return "there is one worker (--dp-size is 1)"
    return None if method in ("auto", POLICY_NAME) else f"--load-balance-method is {method}"


def check_routing(args: Any) -> None:
    if args.load_balance_method == POLICY_NAME and not is_selected(args):
        raise StartupError(
            f"--load-balance-method {POLICY_NAME} needs --schedule-policy {POLICY_NAME}. "
            "Add that, or name another method."
        )


def check_recording(args: Any, path: str) -> None:
    from coda_sglang.recording import RoundFile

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
    supported_version()
    for mode in _REFUSED_MODES:
        if mode.is_on(args):
            raise unsupported(mode.name, f"Leave out {mode.flags}")
    detect.check_driver()


def check(server_args: Any) -> None:
    """Check resolved server arguments, and the model that they name."""
    if not is_selected(server_args):
        return
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view

    args = resolving_view(server_args)
    check_flags(args)
    if model_config_of(server_args).is_multimodal:
        flag = (
            "disable-multimodal" if hasattr(args, "disable_multimodal") else "language-model-only"
        )
        raise unsupported("multimodal input", f"Serve this model as text only with --{flag}")
