"""Serves with plain PyTorch operations, so that it needs none of SGLang's compiled kernels."""

from __future__ import annotations

from typing import Any

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform

from coda_sglang.config import StartupError

# SGLang avoids Triton and CUDA graphs by this name, so Coda's back end is registered under it.
_ATTENTION_BACKEND = "torch_native"
# SGLang's default would fill most of the machine's memory with KV cache.
_DEFAULT_POOL_TOKENS = 32_768


class CodaCpuPlatform(CpuDeviceMixin, SRTPlatform):
    # As PlatformEnum.CPU, SGLang would call its compiled CPU kernels.
    _enum = PlatformEnum.OOT

    def get_device(self, device_id: int | None = 0) -> Any:
        # Auto-detection passes None, and expects a name.
        return "cpu" if device_id is None else super().get_device(device_id)

    def get_default_attention_backend(self) -> str:
        return _ATTENTION_BACKEND

    def is_pin_memory_available(self, device: Any = None) -> bool:
        return False

    def apply_server_args_defaults(self, server_args: Any) -> None:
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
        # The one transfer path that `runtime` provides.
        server_args.hicache_io_backend = "direct"
        server_args.hicache_mem_layout = "layer_first"
