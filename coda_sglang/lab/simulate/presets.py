"""The built-in GPUs and models, which can be simulated without the `tables` extra."""

from __future__ import annotations

import json
from dataclasses import dataclass
from importlib import resources

from coda_sglang.lab.simulate.hardware.timing import Timing
from coda_sglang.policy.cost import Curve
from coda_sglang.policy.estimate import ModelShape

TIMINGS_FILE = "timings.json"


@dataclass(frozen=True)
class Gpu:
    device_name: str
    restore_gb_per_s: float
    # SGLang's default attention back end.
    backend: str


@dataclass(frozen=True)
class Model:
    layers: int
    shape: ModelShape
    # The tokens that fit in 80 GB less the weights, and in 96 GiB of host memory.
    device_tokens: int
    host_tokens: int
    path: str
    context_tokens: int


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 22.0, "flashinfer"),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 45.0, "fa3"),
}
# The batch sizes for which SGLang captures a CUDA graph on those GPUs.
GRAPH_SIZES = (1, 2, 4, 8, 12, *range(16, 257, 8))
MODELS = {
    "qwen3-30b-a3b": Model(
        48,
        ModelShape(2.72e9, 48 * 32 * 128, 96 * 1024, 1.81e9, 8 / 128),
        370_000,
        1_050_000,
        "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8",
        262_144,
    ),
    "qwen3-8b": Model(
        36, ModelShape(6.95e9, 36 * 32 * 128, 144 * 1024), 370_000, 700_000, "Qwen/Qwen3-8B", 40_960
    ),
}


def load_timing(gpu: str, model: str) -> Timing:
    """Returns the coefficients that benchmarks/fit_timings.py derived."""
    text = resources.files(__package__).joinpath(TIMINGS_FILE).read_text()
    fit = json.loads(text)["timings"][gpu][model]
    return Timing(
        batch_ms=Curve(tuple(fit["batch_tokens"]), tuple(fit["batch_ms"])),
        decode_ms_per_context_token=fit["decode_ms_per_context_token"],
        prefill_ms_per_token_pair=fit["prefill_ms_per_token_pair"],
    )
