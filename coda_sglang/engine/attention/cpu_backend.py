"""The CPU platform's attention back end: SGLang's `torch_native` with its two loops replaced."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

from coda_sglang.attention.cohorts import BALANCED, COHORT
from coda_sglang.attention.cpu import CohortDecode, prefill
from coda_sglang.engine.attention.limits import limitation
from coda_sglang.engine.attention.selector import Selector, attach_selector

if TYPE_CHECKING:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from torch import Tensor


def register(speculating: type[AttentionBackend] | None) -> None:
    """`speculating` is the back end to use instead under speculative decoding."""
    register_attention_backend("torch_native")(partial(_create, speculating))


def _create(speculating: type[AttentionBackend] | None, runner: ModelRunner) -> AttentionBackend:
    reason = limitation(runner)
    if runner.server_args._raw_input["attention_backend"] is not None:
        reason = "--attention-backend torch_native selects SGLang's own loop (leave it out)"
    obstacles = {COHORT: reason, BALANCED: reason or "the balanced kernel needs a GPU"}
    selector = attach_selector(runner, obstacles)
    if speculating is not None:
        return speculating(runner)
    return StockLoops(runner) if reason else CodaCpuBackend(runner, selector)


class _Padded(TorchNativeAttnBackend):
    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """Attention data parallelism pads a batch with requests of this length, graphs or not."""
        return 1


class StockLoops(_Padded):
    """SGLang's own loops, fixed to translate slots for a sliding-window layer's separate pool."""

    # Stored profiles name the back end by this string.
    name_in_profiles = "_StockLoops"

    def _run_sdpa_forward_decode(self, *args: object, **options: object) -> Tensor:
        return super()._run_sdpa_forward_decode(*self._own_slots(args, options), **options)

    def _run_sdpa_forward_extend(self, *args: object, **options: object) -> Tensor:
        return super()._run_sdpa_forward_extend(*self._own_slots(args, options), **options)

    def _own_slots(self, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
        if not self.use_sliding_window_kv_pool or options["sliding_window_size"] is None:
            return args
        query, output, keys, values, slot_table, *rest = args
        slot_table = self.token_to_kv_pool.translate_loc_from_full_to_swa(slot_table)
        return query, output, keys, values, slot_table, *rest


class CodaCpuBackend(_Padded):
    """Writing and finding the KV, which differ between SGLang's releases, stay with SGLang."""

    def __init__(self, runner: ModelRunner, selector: Selector) -> None:
        super().__init__(runner)
        self._selector = selector

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata(forward_batch)
        if forward_batch.forward_mode.is_decode():
            lengths = forward_batch.seq_lens.tolist()
            plan = self._selector.plan(lengths)
            self._selector.count(plan)
            self._decode = CohortDecode(
                self.req_to_token_pool.req_to_token,
                forward_batch.req_pool_indices,
                lengths,
                (plan.short, plan.long) if plan.path == COHORT else (),
            )

    def _run_sdpa_forward_decode(
        self,
        query: Tensor,
        output: Tensor,
        keys: Tensor,
        values: Tensor,
        *_: object,
        scaling: float,
        **__: object,
    ) -> None:
        self._decode.run(query, keys, values, scaling, output)

    def _run_sdpa_forward_extend(
        self,
        query: Tensor,
        output: Tensor,
        keys: Tensor,
        values: Tensor,
        slot_table: Tensor,
        requests: Tensor,
        lengths: Tensor,
        _prefix_lengths: Tensor,
        new_lengths: Tensor,
        *_: object,
        scaling: float,
        **__: object,
    ) -> None:
        start = 0
        for request, length, new in zip(
            requests.tolist(), lengths.tolist(), new_lengths.tolist(), strict=True
        ):
            rows = slice(start, start + new)
            prefill(query[rows], keys, values, slot_table[request, :length], scaling, output[rows])
            start += new
