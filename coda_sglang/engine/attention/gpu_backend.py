"""What Coda adds to either of SGLang's GPU back ends: a choice of path for each decode step.

Under CUDA graphs each path is one of SGLang's graph variants. A step that takes no path of
Coda's replays the stock graph, so the other graphs cost it no time.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.runner_utils.capture_mode import get_capture_attention_variant

from coda_sglang.attention.cohorts import SINGLE, Plan
from coda_sglang.attention.common import Heads
from coda_sglang.engine import patches
from coda_sglang.engine.attention.selector import Selector

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.srt.model_executor.model_runner import ModelRunner
    from torch import Tensor


class GraphVariants:
    """SGLang calls `select` just before it prepares the metadata for a replay."""

    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._selected = Plan()
        planner = selector.planner
        self.capture_labels = (*([] if planner.is_always_balanced else [SINGLE]), *planner.paths())

    def select(self, forward_batch: ForwardBatch) -> str:
        self._selected = self._selector.plan(forward_batch.seq_lens_cpu.tolist())
        return self._selected.path

    def take(self) -> Plan:
        """Returns and clears the selected plan. A batch size with no variants has the default."""
        plan, self._selected = self._selected, Plan()
        return plan

    def vary_at(self, size: int, captured_sizes: Sequence[int]) -> bool:
        smaller = bisect_left(captured_sizes, size)
        fewest = captured_sizes[smaller - 1] + 1 if smaller else 1
        return bool(self._selector.planner.paths(fewest, size))


def _varies_at(varies: bool, graph_runner: Any, size: int) -> bool:
    variants = graph_runner.attention_graph_variants
    if isinstance(variants, GraphVariants):
        return variants.vary_at(size, graph_runner.capture_bs)
    return varies


class PathChoice(AttentionBackend):
    """A mixin, to go before the SGLang back end."""

    needs_cpu_seq_lens = True
    # Planning is host work, which SGLang must not record into its metadata graph.
    requires_eager_metadata = True

    def __init__(
        self, runner: ModelRunner, selector: Selector, heads: Heads, **options: object
    ) -> None:
        super().__init__(runner, **options)
        self._selector, self._heads = selector, heads
        self._variants = GraphVariants(selector)
        patches.install({patches.GRAPH_SIZES: _varies_at})

    def get_decode_graph_variants(self, mode: ForwardMode, _tokens_per_request: int) -> Any:
        return self._variants if mode.is_decode() else None

    def _eager_plan(self, batch: ForwardBatch) -> Plan:
        # SGLang may have selected a graph, and then found that it cannot run one.
        self._variants.take()
        if not batch.forward_mode.is_decode():
            return Plan()
        plan = self._selector.plan(batch.seq_lens_cpu.tolist())
        self._selector.count(plan)
        return plan

    def _graph_plan(self, batch: ForwardBatch, in_capture: bool) -> Plan:
        plan = self._variants.take()
        if not batch.forward_mode.is_decode():
            return Plan()
        if in_capture:
            return Plan(get_capture_attention_variant() or SINGLE)
        self._selector.count(plan)
        return plan

    def _write_and_read_kv(
        self,
        k: Tensor,
        v: Tensor,
        layer: RadixAttention,
        batch: ForwardBatch,
        save: bool,
        *scales: object,
    ) -> Any:
        if save and k is not None:
            slots = KVWriteLoc.for_batch(batch)
            self.kv_layers.layer(layer.layer_id).store(layer, slots, k, v, *scales)
        return self.kv_layers.read(layer.layer_id).kv()

    def _split_heads(self, q: Tensor) -> Tensor:
        return q.reshape(-1, self._heads.query, self._heads.size)
