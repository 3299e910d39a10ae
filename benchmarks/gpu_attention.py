"""Checks and times the decode attention paths on a GPU. It needs only torch and Triton.

    python benchmarks/gpu_attention.py --json attention.json

One layer with Qwen3-30B-A3B's heads, on shuffled pages. Each path is compared with float64,
eagerly and under graph replay with changing lengths, and then timed in interleaved rounds. The
FlashInfer paths run where it imports. The exit status is 1 if any output is wrong.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "triton_kernels")]
if "--cpu" in sys.argv:
    # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

import torch  # noqa: E402
import triton  # noqa: E402

from benchmarks.attention_paths import Balanced, Cohorts, Layer, OneWrapper, Slots  # noqa: E402
from benchmarks.attention_shapes import paper_mix  # noqa: E402
from coda_kernels.balanced import Tuning  # noqa: E402
from coda_sglang.attention.common import Heads  # noqa: E402

# The largest error allowed, as a share of the largest output in its request.
TOLERANCE = {torch.float16: 0.004, torch.bfloat16: 0.025}
MEAN_TOKENS = 45_000
TARGET_TOKENS = 300_000
# About 50 ms, which outlasts any planning.
BUSY_CYCLES = 10**8


def shapes(is_tiny: bool) -> dict[str, list[int]]:
    counts, mean = ((4,), 70) if is_tiny else ((8, 16, 32, 48, 64, 128), MEAN_TOKENS)
    found = {}
    for count in counts:
        found[f"{count} uniform"] = [mean] * count
        found[f"{count} mixed"] = paper_mix(count, mean)
    found["skewed"] = [8] * 4 + [200] if is_tiny else [4096] * 62 + [61_440, 102_400]
    return found


def capture(run: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Returns a function that replays `run` and gives its result."""
    if device.type != "cuda":
        return run
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def time_ms(
    runs: dict[str, Callable[[], Any]], device: torch.device, rounds: int
) -> dict[str, float]:
    """Medians. Several launches go in a graph, so that the host's time to start it is lost."""
    is_gpu = device.type == "cuda"
    launches = 10 if is_gpu else 1
    replays = {
        name: capture(lambda run=run: [run() for _ in range(launches)], device)
        for name, run in runs.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _, (name, replay) in itertools.product(range(rounds), replays.items()):
        if is_gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Keeps the device busy while the timed replay is queued.
            replay()
            start.record()
            replay()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / launches)
        else:
            began = time.perf_counter()
            replay()
            samples[name].append((time.perf_counter() - began) * 1e3)
    return {name: statistics.median(times) for name, times in samples.items()}


def error(out: torch.Tensor, expected: torch.Tensor) -> float:
    worst = (out.double() - expected).abs().amax((1, 2)) / expected.abs().amax((1, 2))
    return min(worst.nan_to_num(1e9).max().item(), 1e9)


def run_ahead(path: Any, run: Callable[[], Any], steps: list[Slots]) -> list[torch.Tensor]:
    """Plans each step while the device is still behind, as SGLang's overlap scheduler does."""
    if path.query.is_cuda:
        torch.cuda._sleep(BUSY_CYCLES)
    outputs = []
    for slots in steps:
        path.plan(slots)
        outputs.append(run().clone())
    return outputs


def measure(layer: Layer, lengths: list[int], kinds: dict[str, Any], rounds: int) -> dict[str, Any]:
    device, rows = layer.keys.device, len(lengths)
    query = layer.new_query(rows)
    eager = {name: kind(layer, query, graph=False) for name, kind in kinds.items()}
    graphed = {name: kind(layer, query, graph=True) for name, kind in kinds.items()}
    replays = {name: capture(path.run, device) for name, path in graphed.items()}
    # Other lengths, and so another cut, come first: the graphs end up planned for `lengths`.
    changed = [max(1, length * (row % 3) // 2) for row, length in enumerate(reversed(lengths))]
    steps = [layer.shuffled_slots(step) for step in (changed, lengths)]
    expected = [layer.reference(query, slots) for slots in steps]
    errors = {
        name: max(
            error(out, right)
            for path, run in ((eager[name], eager[name].run), (graphed[name], replays[name]))
            for out, right in zip(run_ahead(path, run, steps), expected, strict=True)
        )
        for name in kinds
    }
    source = layer.keys[: sum(lengths)]
    target = torch.empty_like(source)
    # Reading and writing K moves as many bytes as reading K and V.
    runs = {name: path.run for name, path in graphed.items()} | {
        "copy": lambda: target.copy_(source)
    }
    ms = time_ms(runs, device, rounds)
    return {
        "requests": rows,
        "tokens": sum(lengths),
        "error": errors,
        "ms": ms,
        "copy_gb_per_s": 2 * source.nbytes / ms["copy"] / 1e6,
    }


def targets(results: dict[str, Any]) -> dict[str, Any]:
    """The balanced kernel's worst ratio on each of its targets."""
    times = {name: result["ms"] for name, result in results.items()}
    mixed = [name for name in times if name.endswith("mixed")]
    large = [times[name] for name, result in results.items() if result["tokens"] >= TARGET_TOKENS]
    against_flashinfer = [times[name] for name in mixed if "one_wrapper" in times[name]]
    return {
        "share_of_copy_bandwidth_at_least_0.85": min(
            (ms["copy"] / ms["balanced"] for ms in large), default=None
        ),
        "mixed_over_uniform_at_most_1.05": max(
            times[name]["balanced"] / times[name.replace("mixed", "uniform")]["balanced"]
            for name in mixed
        ),
        "mixed_over_one_wrapper_at_most_1": max(
            (ms["balanced"] / ms["one_wrapper"] for ms in against_flashinfer), default=None
        ),
    }


def tune(layer: Layer, lengths: list[int], is_tiny: bool) -> list[dict[str, Any]]:
    query, slots, found = layer.new_query(len(lengths)), layer.shuffled_slots(lengths), []
    choices = (
        ((2, 3), (64,), (4,), (5,)) if is_tiny else ((1, 2, 3, 4), (32, 64, 128), (4, 8), (3, 5))
    )
    for tuning in itertools.starmap(Tuning, itertools.product(*choices)):
        path = Balanced(layer, query, graph=True, tuning=tuning)
        path.plan(slots)
        try:
            ms = time_ms({"": path.run}, query.device, 1 if is_tiny else 5)[""]
        except triton.OutOfResources:
            continue
        found.append({**tuning._asdict(), "ms": ms})
    return sorted(found, key=lambda entry: entry["ms"])


def flashinfer_version(options: argparse.Namespace) -> str | None:
    if options.cpu or options.no_flashinfer:
        return None
    try:
        import flashinfer
    except ImportError as problem:
        print(f"Leaving out the FlashInfer paths: {problem}")
        return None
    return str(flashinfer.__version__)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--json", type=Path, required=True, help="where to write the results")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--head-size", type=int, choices=(64, 128), default=128)
    parser.add_argument("--no-flashinfer", action="store_true", help="skip its kernels' build")
    parser.add_argument("--tune", action="store_true", help="also rank the kernel's settings")
    parser.add_argument(
        "--cpu", action="store_true", help="tiny float16 shapes in Triton's interpreter"
    )
    options = parser.parse_args(arguments)
    if not (options.cpu or torch.cuda.is_available()):
        parser.error("there is no CUDA device; --cpu tries this script without one")
    if not options.json.parent.is_dir():
        parser.error(f"--json: there is no directory {options.json.parent}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    torch.manual_seed(0)
    device = torch.device("cpu" if options.cpu else "cuda")
    # The interpreter has no bfloat16 arithmetic.
    dtype = torch.float16 if options.cpu else getattr(torch, options.dtype)
    counts = (8, 1) if options.cpu else (32, 4)
    heads = Heads(*counts, options.head_size, dtype, options.head_size**-0.5)
    batches, version = shapes(options.cpu), flashinfer_version(options)
    layer = Layer(heads, max(map(sum, batches.values())), device)
    kinds = {"balanced": Balanced} | (
        {"one_wrapper": OneWrapper, "cohorts": Cohorts} if version else {}
    )

    results = {}
    for name, lengths in batches.items():
        results[name] = result = measure(layer, lengths, kinds, 1 if options.cpu else 9)
        cells = "  ".join(f"{path} {ms:.3f} ms" for path, ms in result["ms"].items())
        print(f"{name:12} {cells}  error {max(result['error'].values()):.1e}", flush=True)
    is_correct = all(max(r["error"].values()) <= TOLERANCE[dtype] for r in results.values())
    report = {
        "device": "Triton's interpreter: the times mean nothing"
        if options.cpu
        else torch.cuda.get_device_name(),
        "versions": {
            "torch": torch.__version__,
            "triton": triton.__version__,
            "flashinfer": version,
        },
        "heads": heads._asdict() | {"dtype": str(dtype)},
        "correct": is_correct,
        "targets": targets(results),
        "shapes": results,
    }
    if options.tune:
        report["tuning"] = tune(layer, list(batches.values())[1], options.cpu)
    options.json.write_text(json.dumps(report, indent=2) + "\n")
    print(json.dumps({key: report[key] for key in ("device", "correct", "targets")}, indent=2))
    return 0 if is_correct else 1


if __name__ == "__main__":
    sys.exit(main())
