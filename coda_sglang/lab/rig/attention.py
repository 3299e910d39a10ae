"""Runs one decode batch's attention down each path, on the server's own back end and KV pool."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest.mock import patch

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from coda_sglang.attention.cohorts import BALANCED, COHORT, SINGLE, Plan, Planner
from coda_sglang.attention.cost import ANY_SHAPE, AttentionCosts
from coda_sglang.engine import patches
from coda_sglang.engine.attention.limits import attention_layers, heads_of
from coda_sglang.lab.rig.stopwatch import Stopwatch

if TYPE_CHECKING:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from torch import Tensor

# The attention metadata of a batch size exists only while its graph is captured.
_GRAPHS = "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner"
_CAPTURED = patches.Patch(f"{_GRAPHS}._init_capture_attn_metadata", patches.AFTER)


# Layers cost the same, so a run covers only as many as take this long.
_RUN_MS = 8.0
_PLANNING_RUNS = 3
# One sample of rounding noise can be this many times smaller than the next.
_NOISE_MARGIN = 2

_captured: dict[int, Any] = {}


class ScriptedPlanner(Planner):
    """Offers every path that the back end has, so that each gets its graphs, and does as told."""

    def __init__(self, mode: str, costs: AttentionCosts | None, supported: Collection[str]) -> None:
        super().__init__("off")
        self._supported = list(supported)
        self.script = Plan()

    def paths(self, fewest: int = 1, most: int = ANY_SHAPE.requests[1]) -> list[str]:
        return self._supported

    def plan(self, lengths: Sequence[int]) -> Plan:
        return self.script


def keep_captured_metadata() -> None:
    """A replay refreshes SGLang's metadata for a batch size, but does not make it current."""
    from sglang.srt.model_executor.runner_utils.capture_mode import get_capture_attention_variant

    def keep(
        _result: None, _graphs: object, backend: AttentionBackend, batch: ForwardBatch
    ) -> None:
        if get_capture_attention_variant() in (None, SINGLE):
            _captured[batch.batch_size] = getattr(backend, "forward_metadata", None)

    patches.install({_CAPTURED: keep})


def work_slots(runner: ModelRunner) -> int:
    if runner.device != "cuda":
        return 1
    processors = torch.cuda.get_device_properties(runner.gpu_id).multi_processor_count
    return max(1, 2 * int(processors) // heads_of(runner).kv)


class _Step(NamedTuple):
    """One path's decode step as the server runs it."""

    # What the server does on the host before each step.
    prepare: Callable[[], None]
    # As attention sees it. A graph's is padded.
    batch: ForwardBatch
    is_replayed: bool


class AttentionProbe:
    def __init__(self, runner: ModelRunner, batch: ForwardBatch, timed: Stopwatch) -> None:
        self._batch, self._timed = batch, timed
        self._runner, self._planner = runner, runner.coda_attention.planner
        self._layers = attention_layers(runner)
        # In turn, so that a layer's KV has left the processor's caches when it is read again.
        self._next_layers = itertools.cycle(self._layers)
        lengths, heads = batch.seq_lens_cpu.tolist(), heads_of(runner)
        self._order = sorted(range(len(lengths)), key=lengths.__getitem__)
        graphs = runner.decode_cuda_graph_runner
        self._graphs = graphs if hasattr(graphs, "capture_bs") else None
        rows = max([len(lengths), *getattr(graphs, "capture_bs", ())])
        like = {"dtype": heads.dtype, "device": runner.device}
        self._query = torch.randn(rows, heads.query * heads.size, **like)
        self._new_kv = torch.zeros(rows, heads.kv, heads.size, **like)

    def time_paths(
        self, cuts: Sequence[int], paths: Sequence[str], runs: int
    ) -> list[dict[str, list[float]]]:
        """For each pass, the times of `single`, `balanced` and each cut, in every layer."""
        plans = {SINGLE: Plan()}
        if COHORT in paths:
            plans |= {str(cut): self._plan(COHORT, cut) for cut in cuts}
        if BALANCED in paths:
            plans[BALANCED] = Plan(BALANCED)
        stock = self._step(Plan())
        stock_planning_ms = self._planning_ms(stock)
        layer_ms = min(self._timed(lambda: self._attend(stock, 1))[0] for _ in range(2))
        layers = min(math.ceil(_RUN_MS / layer_ms), len(self._layers))
        passes = []
        for names in (list(plans), list(reversed(plans))):
            times = {}
            for name in names:
                step = self._step(plans[name])
                # A server may hide planning behind the step before, so a saving there is no gain.
                planning_ms = max(stock_planning_ms, self._planning_ms(step) * (name != SINGLE))
                run, scale = self._as_served(step, layers), len(self._layers) / layers
                times[name] = [planning_ms + scale * self._timed(run)[0] for _ in range(runs)]
            passes.append(times)
        self._planner.script = Plan()
        return passes

    def disagreement(self, cut: int) -> dict[str, float]:
        """For each path, how far its output is from SGLang's own, as a share of that output.

        Attention's outputs are compared, and the logits too, since only those come from the
        server's own graphs. In 16 bits, the mere order of a sum can move logits by a fifth, so
        they count only beyond what such rounding does to SGLang's own.
        """
        runner, ends = self._runner, [self._layers[0], self._layers[-1]]
        # On a GPU, one launch is SGLang's code. On the CPU platform it is Coda's too.
        stock = runner.attn_backend
        if isinstance(stock, TorchNativeAttnBackend):
            stock = TorchNativeAttnBackend(runner)

        def outputs(backend: AttentionBackend, plan: Plan) -> tuple[Tensor, Tensor]:
            self._planner.script = plan
            logits = runner.forward(self._batch).logits_output.next_token_logits.clone()
            backend.init_forward_metadata(self._batch)
            rows = [self._layer(backend, layer, self._batch).clone() for layer in ends]
            return torch.cat(rows), logits

        before = outputs(stock, Plan())[1]
        self._nudge_values()
        expected_rows, expected_logits = outputs(stock, Plan())
        # Medians, because rounding can send a few tokens to other experts.
        noise = _distances(before, expected_logits).median()
        distances = {}
        for path in self._planner.paths():
            rows, logits = outputs(runner.attn_backend, self._plan(path, cut))
            both = (
                _distances(rows, expected_rows).max(),
                _distances(logits, expected_logits).median() - _NOISE_MARGIN * noise,
            )
            distances[path] = float(torch.stack(both).max())
        self._planner.script = Plan()
        return distances

    def _nudge_values(self) -> None:
        """By their last bit, which is how far two correct kernels round apart."""
        runner = self._runner
        for values in runner.token_to_kv_pool.v_buffer:
            values[: runner.max_total_num_tokens] *= 1 + torch.finfo(values.dtype).eps

    def _plan(self, path: str, cut: int) -> Plan:
        return Plan(path, self._order[:cut], self._order[cut:]) if path == COHORT else Plan(path)

    def _step(self, plan: Plan) -> _Step:
        """Under a graph, the batch is padded, and so is each cohort, and planning differs."""
        self._planner.script = plan
        backend, graphs, batch = self._runner.attn_backend, self._graphs, self._batch
        if graphs is None or not graphs.can_run_graph(batch):
            return _Step(partial(backend.init_forward_metadata, batch), batch, is_replayed=False)
        prepare = backend.init_forward_metadata_out_graph
        with patch.object(backend, prepare.__name__, wraps=prepare) as watched:
            graphs.execute(batch)
        padded = watched.call_args.args[0]
        backend.forward_metadata = _captured[padded.batch_size]

        def prepare_replay() -> None:
            graphs.attention_graph_variants.select(batch)
            prepare(padded)

        return _Step(prepare_replay, padded, is_replayed=True)

    def _planning_ms(self, step: _Step) -> float:
        """Leaves the back end set up for `step`."""
        return statistics.median(self._timed(step.prepare)[0] for _ in range(_PLANNING_RUNS))

    def _attend(self, step: _Step, layers: int) -> None:
        for layer in itertools.islice(self._next_layers, layers):
            self._layer(self._runner.attn_backend, layer, step.batch)

    def _layer(
        self, backend: AttentionBackend, layer: RadixAttention, batch: ForwardBatch
    ) -> Tensor:
        query, kv = self._query[: batch.batch_size], self._new_kv[: batch.batch_size]
        with forward_context(ForwardContext(attn_backend=backend)):
            return backend.forward_decode(query, kv, kv, layer, batch, False)

    def _as_served(self, step: _Step, layers: int) -> Callable[[], None]:
        """Where the server replays a graph, Python's time for each launch is no part of a step."""
        launches = partial(self._attend, step, layers)
        if not step.is_replayed or self._runner.device != "cuda":
            return launches
        # Kernels compile on first use, which a capture does not allow.
        launches()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            launches()
        replay: Callable[[], None] = graph.replay
        return replay


def _distances(actual: Tensor, expected: Tensor) -> Tensor:
    """By row. A NaN counts as the largest."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    shares = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return shares.nan_to_num(nan=1.0).clamp(max=1.0)
