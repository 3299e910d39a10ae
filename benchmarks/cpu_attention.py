"""Times the CPU platform's attention against SGLang's `torch_native`, on one model runner.

    python -m benchmarks.cpu_attention

A step is the back end's planning and then four layers with SmolLM2-135M's heads, KV writes
included. Each figure is the least CPU time of interleaved rounds on one thread, so a busy machine
matters little. The outputs are compared as well.
"""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ |= {"SGLANG_PLATFORM": "coda_cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

from benchmarks.attention_shapes import paper_mix
from coda_sglang.engine.attention.cpu_backend import CodaCpuBackend
from coda_sglang.engine.attention.selector import Selector
from tests.support.runner import build_scheduler, make_batch

HEADS, KV_HEADS, HEAD_SIZE, LAYERS = 9, 3, 64, 4
ROUNDS = 9
# Context lengths, and for a prefill how many tokens of each are new.
SHAPES: dict[str, tuple[list[int], list[int] | None]] = {
    "decode 1 x 64": ([64], None),
    "decode 1 x 4K": ([4096], None),
    "decode 8 x 256": ([256] * 8, None),
    "decode 8 x 4K": ([4096] * 8, None),
    "decode 32 mixed, mean 256": (paper_mix(32, 256), None),
    "decode 16 mixed, mean 2K": (paper_mix(16, 2048), None),
    "decode 8 x (32 + 1K)": ([32, 1024] * 8, None),
    "decode 30 x 256 + 4K + 6K": ([256] * 30 + [4096, 6144], None),
    "prefill 8 x 64, cold": ([64] * 8, [64] * 8),
    "prefill 512, cold": ([512], [512]),
    "prefill 2K, cold": ([2048], [2048]),
    "prefill 128 on 4K": ([4096 + 128], [128]),
    "prefill 1K on 1K": ([2048], [1024]),
}


def measure(runner: Any, backends: dict[str, Any], shape: str) -> dict[str, float]:
    batch, _ = make_batch(runner, *SHAPES[shape])
    layers = [layer.self_attn.attn for layer in runner.model.model.layers]
    tokens = len(batch.input_ids)
    q = torch.randn(tokens, HEADS * HEAD_SIZE)
    k, v = torch.randn(2, tokens, KV_HEADS, HEAD_SIZE)
    least, outputs = dict.fromkeys(backends, float("inf")), {}
    for _ in range(ROUNDS):
        for name, backend in backends.items():
            start = time.thread_time()
            backend.init_forward_metadata(batch)
            outputs[name] = [backend.forward(q, k, v, layer, batch) for layer in layers]
            least[name] = min(least[name], time.thread_time() - start)
    for output in outputs.values():
        torch.testing.assert_close(output, outputs["torch_native"], atol=1e-4, rtol=0)
    return least


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        runner = build_scheduler(
            Path(directory),
            heads=HEADS,
            kv_heads=KV_HEADS,
            head_size=HEAD_SIZE,
            layers=LAYERS,
            context=8192,
            max_total_tokens=40_000,
            max_running_requests=64,
        ).tp_worker.model_runner
    for cache in (*runner.token_to_kv_pool.k_buffer, *runner.token_to_kv_pool.v_buffer):
        cache.normal_()
    backends = {"torch_native": TorchNativeAttnBackend(runner)} | {
        mode: CodaCpuBackend(runner, Selector(mode, None, {"cohort": None}))
        for mode in ("off", "cohort")
    }
    print(f"{'':28}{'torch_native ms':>16}{'speed-up, off':>16}{'cohort':>9}")
    for shape in SHAPES:
        stock, off, cohort = measure(runner, backends, shape).values()
        print(f"{shape:28}{stock * 1e3:16.2f}{stock / off:15.2f}x{stock / cohort:8.2f}x")


if __name__ == "__main__":
    main()
