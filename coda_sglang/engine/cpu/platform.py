"""Serves with plain PyTorch operations, so that it needs none of SGLang's compiled kernels."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform

from coda_sglang.config import StartupError

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs
    from torch import Tensor


# SGLang avoids Triton and CUDA graphs by this name, so Coda's back end is registered under it.
_ATTENTION_BACKEND = "torch_native"
# SGLang's default would fill most of the machine's memory with KV cache.
_DEFAULT_POOL_TOKENS = 32_768


class CodaCpuPlatform(CpuDeviceMixin, SRTPlatform):
    # As PlatformEnum.CPU, SGLang would call its compiled CPU kernels.
    _enum = PlatformEnum.OOT

    def get_device(self, device_id: int | None = 0) -> torch.device:
        # Auto-detection passes None, and expects a name.
        return "cpu" if device_id is None else super().get_device(device_id)

    def get_default_attention_backend(self) -> str:
        return _ATTENTION_BACKEND

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("EAGLE", "NEXTN", "NGRAM")

    def get_speculative_cache_locs_fn(self) -> Callable[..., Tensor]:
        return _draft_slots

    def apply_server_args_defaults(self, server_args: ServerArgs) -> None:
        given = server_args._raw_input
        if given["device"] != "cpu":
            # A container started without its GPU must not become a slow server unnoticed.
            raise StartupError(
                "No accelerator was found. Check the driver, or pass --device cpu "
                '(device="cpu" to Engine) to serve on the CPU.'
            )
        if given["attention_backend"] is None:
            server_args.attention_backend = _ATTENTION_BACKEND
        if server_args.dtype == "auto":
            # Most processors emulate 16-bit arithmetic, several times slower.
            server_args.dtype = "float32"
        if given["max_total_tokens"] is None and given["mem_fraction_static"] is None:
            server_args.max_total_tokens = _DEFAULT_POOL_TOKENS
        if given["lora_backend"] == "csgmv":
            server_args.lora_backend = _ATTENTION_BACKEND
        # `host_tier` provides transfers only for this back end and these layouts.
        is_hybrid = has_linear_attention(server_args)
        server_args.hicache_io_backend = "direct"
        server_args.hicache_mem_layout = "page_first_direct" if is_hybrid else "layer_first"
        if given["speculative_algorithm"]:
            _draft_one_chain(server_args)
        if is_hybrid or given["speculative_algorithm"]:
            # These modes call small Triton kernels and torch.compile. The schedulers inherit this.
            os.environ |= {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}


def has_linear_attention(server_args: ServerArgs) -> bool:
    from sglang.srt.configs.model_config import get_config

    config = get_config(server_args.model_path, server_args.trust_remote_code, server_args.revision)
    return hasattr(config.get_text_config(), "linear_conv_kernel_dim")


def _draft_one_chain(server_args: ServerArgs) -> None:
    given = server_args._raw_input
    if given["speculative_algorithm"].upper() == "NGRAM":
        server_args.speculative_ngram_max_bfs_breadth = 1
    elif given["speculative_eagle_topk"] != 1:
        raise StartupError(
            "On the CPU, a draft is one chain of tokens. Pass --speculative-eagle-topk 1, with "
            "--speculative-num-steps and --speculative-num-draft-tokens."
        )


def _draft_slots(
    *,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    draft_token_num: int,
    **_: object,
) -> Tensor:
    places = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], places].flatten().long()
