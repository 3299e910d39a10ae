"""Wraps the factories of SGLang's `flashinfer`, `triton` and `trtllm_mha` back ends.

A new back-end name would lose the handling that SGLang's core keys on these. Unless a path
can be chosen, the factory returns SGLang's own back end.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from sglang.srt.environ import envs
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

from coda_sglang.attention.cohorts import BALANCED, COHORT
from coda_sglang.engine.attention import limits
from coda_sglang.engine.attention.selector import attach_selector, attach_sglangs_split
from coda_sglang.engine.versions import supported_version

if TYPE_CHECKING:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.model_executor.model_runner import ModelRunner

_ON_TRITON = (
    "cohorts need the flashinfer back end. On triton, more --triton-attention-num-kv-splits "
    "may help a long context"
)


class _Factory(NamedTuple):
    name: str
    stock: Callable[[ModelRunner], AttentionBackend]

    def __call__(self, runner: ModelRunner) -> AttentionBackend:
        if runner.decode_attention_backend_str != self.name:
            return self.stock(runner)
        if self.name == "trtllm_mha":
            attach_sglangs_split(runner)
            return self.stock(runner)
        selector = attach_selector(runner, _obstacles(self.name, runner))
        if selector.reason_off is not None:
            return self.stock(runner)
        if self.name == "triton":
            from coda_sglang.engine.attention.triton_backend import CodaTritonBackend

            return CodaTritonBackend(runner, selector)
        from coda_sglang.engine.attention.flashinfer_backend import CodaFlashInferBackend

        return CodaFlashInferBackend(runner, selector)


def register() -> None:
    for name in ("flashinfer", "triton", "trtllm_mha"):
        if not isinstance(ATTENTION_BACKENDS[name], _Factory):
            ATTENTION_BACKENDS[name] = _Factory(name, ATTENTION_BACKENDS[name])


def _obstacles(name: str, runner: ModelRunner) -> dict[str, str | None]:
    if reason := _shared_obstacle(runner):
        return dict.fromkeys((COHORT, BALANCED), reason)
    from coda_kernels.balanced import limitation

    heads = limits.heads_of(runner)
    balanced = limitation(heads.query, heads.kv, heads.size, heads.dtype)
    if limits.is_quantized(runner):
        balanced = "the balanced kernel does not support a quantized KV cache"
    return {COHORT: None if name == "flashinfer" else _ON_TRITON, BALANCED: balanced}


def _shared_obstacle(runner: ModelRunner) -> str | None:
    if supported_version().major < 1:
        return "Coda's GPU attention paths need SGLang 1.0"
    if envs.SGLANG_ENABLE_BEAM_SHARED_CONTEXT_ATTENTION.get():
        return "SGLANG_ENABLE_BEAM_SHARED_CONTEXT_ATTENTION replaces decode attention"
    return limits.limitation(runner) or limits.gpu_limitation(runner)
