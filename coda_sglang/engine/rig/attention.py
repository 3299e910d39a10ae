"""Runs one decode batch's attention down each path, on the server's own back end and KV pool."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from coda_sglang.engine.attention.limits import attention_layers, heads_of
from coda_sglang.engine.rig.stopwatch import Stopwatch
from coda_sglang.policy.attention_cost import ANY_SHAPE, AttentionCosts
from coda_sglang.policy.cohorts import BALANCED, COHORT, SINGLE, Plan, Planner

# Layers cost the same, so a run covers only as many as take this long.
_RUN_MS = 8.0
_PLANNING_RUNS = 3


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


def work_slots(runner: Any) -> int:
    if runner.device != "cuda":
        return 1
    processors = torch.cuda.get_device_properties(runner.gpu_id).multi_processor_count
    return max(1, 2 * int(processors) // heads_of(runner).kv)


class AttentionProbe:
    def __init__(self, runner: Any, batch: Any, timed: Stopwatch) -> None:
        self._batch, self._timed = batch, timed
        self._runner, self._planner = runner, runner.coda_attention.planner
        self._layers = attention_layers(runner)
        # In turn, so that a layer's KV has left the processor's caches when it is read again.
        self._next_layers = itertools.cycle(self._layers)
        lengths, heads = batch.seq_lens_cpu.tolist(), heads_of(runner)
        self._order = sorted(range(len(lengths)), key=lengths.__getitem__)
        like = {"dtype": heads.dtype, "device": runner.device}
        self._query = torch.randn(len(lengths), heads.query * heads.size, **like)
        self._new_kv = torch.zeros(len(lengths), heads.kv, heads.size, **like)

    def time_paths(
        self, cuts: Sequence[int], paths: Sequence[str], runs: int
    ) -> list[dict[str, list[float]]]:
        """For each pass, the times of `single`, `balanced` and each cut, in every layer."""
        plans = {SINGLE: Plan()}
        if COHORT in paths:
            plans |= {str(cut): self._plan(COHORT, cut) for cut in cuts}
        if BALANCED in paths:
            plans[BALANCED] = Plan(BALANCED)
        stock_planning_ms = self._planning_ms(Plan())
        layer_ms = min(self._timed(lambda: self._attend(1))[0] for _ in range(2))
        layers = min(math.ceil(_RUN_MS / layer_ms), len(self._layers))
        passes = []
        for names in (list(plans), list(reversed(plans))):
            times = {}
            for name in names:
                # A server may hide planning behind the step before, so a saving there is no gain.
                planning_ms = stock_planning_ms
                own_planning_ms = self._planning_ms(plans[name])
                if name != SINGLE:
                    planning_ms = max(planning_ms, own_planning_ms)
                run, scale = (
                    self._as_served(lambda: self._attend(layers)),
                    len(self._layers) / layers,
                )
                times[name] = [planning_ms + scale * self._timed(run)[0] for _ in range(runs)]
            passes.append(times)
        self._planner.script = Plan()
        return passes

    def disagreement(self, cut: int) -> dict[str, float]:
        """For each path, how far its output is from SGLang's own, as a share of that output."""
        runner, ends = self._runner, [self._layers[0], self._layers[-1]]
        # On a GPU, one launch is SGLang's code. On the CPU platform it is Coda's too.
        stock = runner.attn_backend
        if isinstance(stock, TorchNativeAttnBackend):
            stock = TorchNativeAttnBackend(runner)

        def outputs(backend: Any, plan: Plan) -> tuple[Any, Any]:
            self._planner.script = plan
            # The whole model as well, because that is what replays the server's graphs.
            logits = runner.forward(self._batch).logits_output.next_token_logits.clone()
            backend.init_forward_metadata(self._batch)
            return torch.cat([self._layer(backend, layer).clone() for layer in ends]), logits

        expected_rows, expected_logits = outputs(stock, Plan())
        distances = {}
        for path in self._planner.paths():
            rows, logits = outputs(runner.attn_backend, self._plan(path, cut))
            both = (
                _distances(rows, expected_rows).max(),
                # The median, because rounding can send a few tokens to other experts.
                _distances(logits, expected_logits).median(),
            )
            distances[path] = float(torch.stack(both).max())
        self._planner.script = Plan()
        return distances

    def _plan(self, path: str, cut: int) -> Plan:
        return Plan(path, self._order[:cut], self._order[cut:]) if path == COHORT else Plan(path)

    def _planning_ms(self, plan: Plan) -> float:
        """Leaves the back end set up for `plan`."""
        self._planner.script = plan
        prepare = self._runner.attn_backend.init_forward_metadata
        return statistics.median(
            self._timed(lambda: prepare(self._batch))[0] for _ in range(_PLANNING_RUNS)
        )

    def _attend(self, layers: int) -> None:
        for layer in itertools.islice(self._next_layers, layers):
            self._layer(self._runner.attn_backend, layer)

    def _layer(self, backend: Any, layer: Any) -> Any:
        with forward_context(ForwardContext(attn_backend=backend)):
            kv = self._new_kv
            return backend.forward_decode(self._query, kv, kv, layer, self._batch, False)

    def _as_served(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Where the server replays a graph, Python's time for each launch is no part of a step."""
        if self._runner.device != "cuda":
            return launches
        graphs = self._runner.decode_cuda_graph_runner
        if graphs is None or not hasattr(graphs, "capture_bs"):
            return launches
        if self._batch.batch_size > max(graphs.capture_bs):
            return launches
        # Kernels compile on first use, which a capture does not allow.
        launches()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            launches()
        replay: Callable[[], None] = graph.replay
        return replay


def _distances(actual: Any, expected: Any) -> Any:
    """By row. A NaN counts as the largest."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    shares = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return shares.nan_to_num(nan=1.0).clamp(max=1.0)
