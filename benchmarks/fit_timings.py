"""Derives the simulator's timings from NVIDIA's measurements of SGLang's operators.

    pip install --no-deps aiconfigurator-core==0.12.0 pyarrow
    python benchmarks/fit_timings.py

It rewrites coda_sglang/lab/simulate/timings.json, and prints how well each fit holds.
"""

from __future__ import annotations

import json
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

from coda_sglang.lab.simulate import presets

TABLES = distribution("aiconfigurator-core")
# The table's folder, its SGLang version, and the experts' weights. The A100 has no FP8.
GPUS = {"a100": ("a100_sxm", "0.5.10", "bfloat16"), "h100": ("h100_sxm", "0.5.14", "fp8_block")}
# Each layer's matrix products as (n, k); a gated MLP's first is counted as two halves.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {
        "hidden": 2048,
        "kv_heads": 4,
        "products": [(5120, 2048), (2048, 4096), (128, 2048)],
        "experts": {"hidden_size": 2048, "inter_size": 768, "num_experts": 128, "topk": 8},
    },
    "qwen3-8b": {
        "hidden": 4096,
        "kv_heads": 8,
        "products": [(6144, 4096), (4096, 4096), (12288, 4096), (12288, 4096), (4096, 12288)],
    },
}
BATCH_TOKENS = [1, 2, 4, 8, 16, 32, 64, 128, 512, 2048, 8192]
VOCAB, WIDEST_PRODUCT = 151_936, 51_200
# Norms, rotary embedding and the KV write are not in the tables. Assumed: six 3 us kernels.
SMALL_KERNELS_MS = 6 * 0.003


def rows(gpu: str, folder: str, table: str, **wanted: Any) -> list[dict[str, Any]]:
    system, version, _ = GPUS[gpu]
    path = f"aiconfigurator_core/systems/data/{system}/{folder}/sglang/{version}/{table}"
    filters = [(column, "=", value) for column, value in wanted.items()]
    file = TABLES.locate_file(f"{path}_perf.parquet")
    return pyarrow.parquet.read_table(file, filters=filters).to_pylist()


def interpolate(measured: list[dict[str, Any]], column: str) -> np.ndarray:
    sizes, times = zip(*sorted((row[column], row["latency"]) for row in measured), strict=True)
    return np.interp(BATCH_TOKENS, sizes, times)


def fit_line(name: str, sizes: list[float], times: list[float]) -> tuple[float, float]:
    """Least squares on the relative error. Returns the slope and the intercept."""
    slope, intercept = np.polyfit(sizes, times, 1, w=1 / np.array(times))
    errors = np.abs(np.polyval([slope, intercept], sizes) / times - 1)
    print(f"  {name}: {len(sizes)} points, median error {np.median(errors):.1%}")
    return float(slope), float(intercept)


def fit(gpu: str, name: str) -> dict[str, Any]:
    print(gpu, name)
    model, layers = MODELS[name], presets.MODELS[name].layers

    def product_ms(n: int, k: int) -> np.ndarray:
        return interpolate(rows(gpu, "gemm", "gemm", n=n, k=k, gemm_dtype="bfloat16"), "m")

    layer_ms = sum(product_ms(n, k) for n, k in model["products"]) + SMALL_KERNELS_MS
    if "experts" in model:
        one_gpu = {"moe_tp_size": 1, "moe_ep_size": 1, "moe_dtype": GPUS[gpu][2]}
        wanted = model["experts"] | one_gpu | {"distribution": "power_law_1.2"}
        layer_ms += interpolate(rows(gpu, "moe", "moe", **wanted), "num_tokens")
    # Only each request's last token reaches the output head, so it is bound by its weights.
    head_ms = product_ms(WIDEST_PRODUCT, model["hidden"])[0] * VOCAB / WIDEST_PRODUCT

    heads = {"num_heads": 32, "num_key_value_heads": model["kv_heads"], "head_dim": 128}
    heads["kv_cache_dtype"] = "bfloat16"
    decode = rows(gpu, "attention", "generation_attention", **heads)
    decode = [row for row in decode if row["step"] >= 4095 and row["batch_size"] <= 64]
    per_token, decode_floor = fit_line(
        "decode attention",
        [row["batch_size"] * (row["step"] + 1) for row in decode],
        [row["latency"] for row in decode],
    )
    prefill = rows(gpu, "attention", "context_attention", **heads)
    prefill = [row for row in prefill if row["isl"] >= 4096]
    per_pair, _ = fit_line(
        "prefill attention",
        [row["batch_size"] * row["isl"] ** 2 / 2 for row in prefill],
        [row["latency"] for row in prefill],
    )
    batch_ms = np.maximum.accumulate(layers * (layer_ms + decode_floor) + head_ms)
    return {
        "batch_tokens": BATCH_TOKENS,
        "batch_ms": [round(float(ms), 2) for ms in batch_ms],
        "decode_ms_per_context_token": float(f"{layers * per_token:.4g}"),
        "prefill_ms_per_token_pair": float(f"{layers * per_pair:.4g}"),
    }


if __name__ == "__main__":
    document = {
        "source": f"Fitted to aiconfigurator-core {TABLES.version} (NVIDIA, Apache-2.0)",
        "timings": {gpu: {name: fit(gpu, name) for name in MODELS} for gpu in GPUS},
    }
    output = Path(presets.__file__).with_name(presets.TIMINGS_FILE)
    output.write_text(json.dumps(document, indent=1) + "\n")
