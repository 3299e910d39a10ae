"""Runs a back end under SGLang's own model, pools, and eager and graph runners."""

import contextlib
import importlib
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.model_executor.graph_shared_output import GraphSharedOutput
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend

from coda_sglang.engine.attention import limits
from coda_sglang.engine.attention.selector import Selector
from coda_sglang.engine.status import worker as status
from tests.attention.cpu_graph import CpuGraph
from tests.attention.no_gpu import CompiledModule, flashinfer_on_cpu
from tests.attention.reference import assert_close, attend
from tests.support.runner import make_batch

HEADS, KV_HEADS, SIZE, LAYERS = 8, 2, 64, 2
GRAPH_SIZES = [2, 4, 8]


def prepared(scheduler):
    # SGLang imports FlashInfer's names only on a platform that has it.
    with patch("sglang.srt.utils.is_flashinfer_available", return_value=True):
        importlib.reload(importlib.import_module("sglang.srt.layers.attention.flashinfer_backend"))
    for weight in scheduler.tp_worker.model_runner.model.parameters():
        weight.data.normal_(std=weight.shape[-1] ** -0.5 if weight.dim() > 1 else 1)
    return scheduler


class Graphs(BaseGraphBackend):
    """The device's side of SGLang's graph runner."""

    supports_shared_read_events = False

    def __init__(self, _runner):
        self.graphs, self.replayed = {}, None

    def capture_session(self, _stream):
        return contextlib.nullcontext()

    def replay_session(self):
        return contextlib.nullcontext()

    def can_run(self, _batch, key):
        return key in self.graphs

    def cleanup(self):
        self.graphs.clear()

    def capture_one(self, key, forward, **_):
        with CpuGraph() as graph:
            self.graphs[key] = graph, forward()

    def replay(self, key, _batch):
        graph, output = self.graphs[key]
        graph.replay()
        self.replayed = key.size, key.attention_variant
        return output


class Rig:
    def __init__(self, scheduler, monkeypatch):
        self.scheduler, self.monkeypatch = scheduler, monkeypatch
        self.runner = scheduler.tp_worker.model_runner
        self.layers = limits.attention_layers(self.runner)
        # Each layer's q, k, v and output, copied by operations that a graph records too.
        self.seen = torch.zeros(LAYERS, 4, 12, HEADS * SIZE, dtype=self.runner.dtype)

    def watch(self, layer, inputs, output=None):
        """Before a layer and after it, since writing an FP8 cache scales k and v in place."""
        places = self.seen[self.layers.index(layer)]
        pairs = zip(places, inputs[:3], strict=False) if output is None else [(places[3], output)]
        for place, tensor in pairs:
            place[: len(tensor), : tensor[0].numel()] = tensor.flatten(1)

    @contextlib.contextmanager
    def running(self):
        torch.manual_seed(0)
        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.register_forward_pre_hook(self.watch))
                stack.enter_context(layer.register_forward_hook(self.watch))
            stack.enter_context(flashinfer_on_cpu())
            yield self

    def start(self, backend, mode, costs=None, prefill=None):
        """Builds the back end as a server does."""
        from sglang.srt.model_executor import model_runner

        self.runner.server_args._coda["attention"] = mode
        vars(self.runner).pop("coda_attention", None)
        names = SimpleNamespace(prefill=prefill or backend, decode=backend)
        self.monkeypatch.setattr(model_runner, "resolve_attention_backend_strs", lambda **_: names)
        if costs is not None:
            self.monkeypatch.setattr(
                "coda_sglang.engine.attention.selector.Selector",
                lambda mode, _costs, obstacles: Selector(mode, costs, obstacles),
            )
        self.runner.init_attention_backends()
        self.graph_runner = None
        return self.runner.attn_backend

    def capture(self):
        from sglang.srt.model_executor.runner import decode_cuda_graph_runner as module

        for name, value in {
            "resolve_decode_backend": Graphs,
            "get_batch_sizes_to_capture": lambda *_, **__: (GRAPH_SIZES, []),
            "get_or_create_global_graph_capture_stream": lambda: None,
            "graph_capture": lambda stream: contextlib.nullcontext(SimpleNamespace(stream=stream)),
        }.items():
            self.monkeypatch.setattr(module, name, value)
        self.runner.graph_shared_output = GraphSharedOutput(device="cpu", max_rows=GRAPH_SIZES[-1])
        self.graph_runner = module.DecodeCudaGraphRunner(self.runner)
        return {(key.size, key.attention_variant) for key in self.graph_runner.backend.graphs}

    def decode(self, lengths, *, replay=False):
        """Checks every layer against float64. Returns the lengths of FlashInfer's launches."""
        batch, slots = make_batch(self.runner, lengths)
        before = [self._random_caches(layer) for layer in self.layers]
        self.seen.fill_(torch.nan)
        CompiledModule.launches.clear()
        if replay:
            assert self.graph_runner.can_run_graph(batch)
            self.graph_runner.execute(batch)
        else:
            self.runner.forward(batch)
        for layer, seen, caches in zip(self.layers, self.seen, before, strict=True):
            q, k, v, out = seen[:, : len(lengths)].unflatten(2, (HEADS, SIZE))
            for cache, new, scale in zip(caches, (k, v), self._scales(layer), strict=True):
                written = (new[:, :KV_HEADS] / scale).to(self.runner.kv_cache_dtype)
                cache[batch.out_cache_loc] = written.float()
                cache *= scale
            assert_close(out, attend(q, *caches, slots, layer.scaling))
        return CompiledModule.launches[: len(CompiledModule.launches) // LAYERS]

    def _random_caches(self, layer):
        caches = self.runner.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        return [cache.copy_(torch.randn(cache.shape)).float() for cache in caches]

    def _scales(self, layer):
        return layer.k_scale_float or 1.0, layer.v_scale_float or 1.0

    @property
    def replayed(self):
        return self.graph_runner.backend.replayed

    def feature(self):
        return status.of_worker(self.scheduler)["features"]["attention"]

    def iterations(self):
        worker = status.of_worker(self.scheduler)["worker"]
        return worker["cohort_iterations"], worker["balanced_iterations"]
