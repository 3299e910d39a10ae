"""The simulator against what others measured on real GPUs: four tables of benchmarks/tables.py.

A point from a vLLM server is compared twice: with the tables that `coda plan` uses, which are of
SGLang's kernels, and with NVIDIA's tables of vLLM's. The difference is the engine's part.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from statistics import fmean, median

from benchmarks import gpu_points as points
from coda_sglang.bench.results import Run
from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.simulate import nvidia
from coda_sglang.simulate.catalog import catalog_node
from coda_sglang.simulate.models import find_model
from coda_sglang.simulate.node import Node
from coda_sglang.simulate.spec import Fleet, RunSpec
from coda_sglang.simulate.sweep import specs_of
from coda_sglang.simulate.systems import system_of
from coda_sglang.traces.trace import Round, Session

Rows = Iterator[Sequence[object]]
Simulate = Callable[[list[RunSpec]], list[Run]]
ENGINES = "sglang", "vllm"
FAST = 1 / 8
SAMPLE_BANDS = 8, 32, 512
SAMPLE_MODELS = {
    ("Qwen3.5-397B-A17B", "bf16"): "Qwen3.5-397B-A17B",
    ("Qwen3.5-397B-A17B", "fp8"): "Qwen3.5-397B-A17B-FP8",
    ("Qwen3.5-397B-A17B", "fp4"): "Qwen3.5-397B-A17B-NVFP4",
    ("GLM-5", "fp8"): "GLM-5-FP8",
    ("GLM-5", "fp4"): "GLM-5-NVFP4",
    **{(name, "fp8"): name for name in ("DeepSeek-V3", "DeepSeek-R1")},
    **{(name, "fp4"): "DeepSeek-V3.1-NVFP4" for name in ("DeepSeek-V3", "DeepSeek-R1")},
}


@cache
def node_for(server: points.Server, engine: str) -> Node:
    return catalog_node(
        server.model, server.gpu, server.tp_size, "fp8", server.accept_length, engine
    )


def time_error(point: points.Steady, node: Node) -> float:
    """While a reply runs, the GPU either decodes or prefills, so those shares must add up to 1."""
    timing, chunk = node.hardware.timing, node.defaults["chunk_tokens"]
    # A reply sees itself in the batch, and each of the other agents as often as the mean says.
    batch = 1 + point.output_tps * point.token_ms / 1e3 * (1 - 1 / point.agents)
    context = round(point.prompt_tokens + point.reply_tokens / 2)
    fewer, more = (timing.decode_ms([context] * (int(batch) + extra)) for extra in (0, 1))
    decode_ms = fewer + (more - fewer) * (batch % 1)
    prompt = round(point.prompt_tokens)
    starts = range(round(prompt * point.reuse), prompt, chunk)
    prefill_ms = sum(timing.prefill_ms([min(chunk, prompt - start)], [start]) for start in starts)
    others_per_s = point.output_tps / point.reply_tokens * (1 - 1 / point.agents)
    return decode_ms / point.token_ms + others_per_s * prefill_ms / 1e3 - 1


def steps() -> Rows:
    yield "Server", "Engine", "Agents", "ms a token", "Error", "With vLLM's tables"
    for server, group in groupby(points.STEADY, key=lambda point: point.server):
        for point in group:
            errors = [
                f"{time_error(point, node_for(server, engine)):+.0%}"
                for engine in dict.fromkeys(("sglang", server.engine))
            ]
            engine = "SGLang" if server.engine == "sglang" else "vLLM"
            yield server.name, engine, point.agents, f"{point.token_ms:.1f}", *[*errors, ""][:2]


def nvidias_sample() -> Rows:
    """Its servers have one model on up to 8 GPUs, and as many clients as the batch, all alike."""
    misses_ms = defaultdict(list)
    for row in nvidia.measured_servers():
        layout = row["backend"], row["mode"], row["attention_dp_size"], row["moe_ep_size"]
        model = SAMPLE_MODELS.get((row["model_path"].rpartition("/")[2], row["precision"]))
        if layout != ("sglang", "agg", "1", "1") or model is None:
            continue
        if tables := _tables(model, row["system"], int(row["tp_size"])):
            batch, prompt, reply = (int(row[key]) for key in ("batch_size", "isl", "osl"))
            token_ms = tables.decode(batch, prompt + reply / 2)
            token_ms += (batch - 1) * tables.prefill(prompt, 0) / reply
            real_ms = float(row["silicon_tpot_ms"])
            band = next(most for most in SAMPLE_BANDS if batch <= most)
            for key in (band, math.inf):
                misses_ms[key].append((real_ms - token_ms, real_ms))
    yield "Batch, up to", "Points", "The tables miss, ms", "Error", "Median size of the error"
    for band, misses in sorted(misses_ms.items()):
        errors = [(nvidia.STEP_OVERHEAD_MS - miss_ms) / real_ms for miss_ms, real_ms in misses]
        yield (
            *("All" if band == math.inf else band, len(misses)),
            f"{median(miss_ms for miss_ms, _ in misses):.1f}",
            *(f"{median(errors):+.0%}", f"{median(map(abs, errors)):.0%}"),
        )


@cache
def _tables(model: str, gpu: str, tp_size: int) -> nvidia.Tables | None:
    with suppress(nvidia.NoTables):
        return nvidia.look_up(find_model(model), nvidia.find_gpu(gpu, tp_size), tp_size, "auto", 0)
    return None


def _specs(
    engine: str, host: int, load: Load, workload: WorkloadOptions, trace: tuple[list[Session], str]
) -> list[RunSpec]:
    node = node_for(points.CODER, engine)
    system = system_of(node, device_tokens=points.CODER_POOL_TOKENS, host_tokens=host)
    sessions, label = trace
    return specs_of(
        [Fleet("fcfs", "round_robin", 1)],
        *([load], [workload], system, Slo(), node.hardware),
        *(sessions, f"{label}, {engine}'s tables", False),
    )


def thrash(simulate: Simulate) -> Rows:
    rounds, context = [], 0
    for appended, reply in points.THRASH_TURNS:
        rounds.append(Round(context, appended, reply, 0.3, "tool"))
        context += appended + reply
    trace = [Session("thrash", tuple(rounds))], "thrash"
    load = Load(sessions=points.THRASH_SESSIONS, once=True, ramp_s=10, warmup_s=0, duration_s=None)
    workload = WorkloadOptions(seed=10, preamble_tokens=0, min_rounds=1, length_scale=FAST)
    runs = simulate([spec for e in ENGINES for spec in _specs(e, 0, load, workload, trace)])
    prompts = points.THRASH_SESSIONS * sum(round_.prompt_len for round_ in rounds)
    times_s = points.THRASH_S, *(run.window.length_s for run in runs)
    yield "", "Measured", "Simulated", "With vLLM's tables"
    yield "Time to finish, s", *(f"{time_s:.0f}" for time_s in times_s)
    yield "Prompt tokens/s", *(f"{prompts / time_s:,.0f}" for time_s in times_s)
    yield "Error in time", "", *(f"{time_s / points.THRASH_S - 1:+.0%}" for time_s in times_s[1:])


def _like_the_measured(sessions: list[Session]) -> list[Session]:
    """Their corpus cannot be had, so these sessions are scaled to its mean lengths."""
    played = [round_ for s in sessions for round_ in s.rounds[: points.COLLAPSE_ROUNDS]]
    prompts = points.COLLAPSE_PROMPT_TOKENS / fmean(round_.prompt_len for round_ in played)
    replies = points.COLLAPSE_REPLY_TOKENS / fmean(round_.output_len for round_ in played)

    def scaled(r: Round) -> Round:
        lengths = r.prefix_len * prompts, r.input_len * prompts, r.output_len * replies
        return Round(*map(round, lengths), r.gap_s, r.tool)

    return [Session(session.id, tuple(map(scaled, session.rounds))) for session in sessions]


def collapse(simulate: Simulate, trace: tuple[list[Session], str]) -> Rows:
    yield (
        *("Sessions", "Host tier, tokens", "Reuse, measured", "Simulated"),
        *("Working set, of the cache", "Prefill tok/s, measured", "Simulated"),
    )
    workload = WorkloadOptions(
        seed=10, preamble_tokens=0, max_context=262_144, max_gap_s=10.0, length_scale=FAST
    )
    trace, specs = (_like_the_measured(trace[0]), f"{trace[1]}, scaled"), []
    for point in points.COLLAPSES:
        third_s = point.length_s / 3
        load = Load(sessions=point.sessions, ramp_s=10, warmup_s=third_s, duration_s=2 * third_s)
        specs += _specs("sglang", point.host_tokens, load, workload, trace)
    for point, run in zip(points.COLLAPSES, simulate(specs), strict=True):
        window, reuse = run.window, run.metrics.reuse or 0.0
        prompts = [r.prompt_tokens for r in run.records if r.end_s > window.window_start_s]
        working_set = (
            point.sessions * fmean(prompts) / (point.host_tokens or points.CODER_POOL_TOKENS)
        )
        done = [r for r in run.records if (r.first_token_s or 0) > window.window_start_s]
        prefill_tps = sum(r.prompt_tokens for r in done) * (1 - reuse) / window.length_s
        rates = (
            f"{tps:,.0f}" if point.prefill_tps else "" for tps in (point.prefill_tps, prefill_tps)
        )
        yield (
            *(point.sessions, f"{point.host_tokens:,}", f"{point.reuse:.0%}", f"{reuse:.0%}"),
            *(f"{working_set:.2f}", *rates),
        )
