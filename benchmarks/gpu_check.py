"""Rebuilds the tables in docs/benchmarks.md that compare the simulator with real GPUs.

python -m benchmarks.gpu_check TRACES/claude-code/rounds.csv.gz
"""

from __future__ import annotations

import argparse
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks import gpu_points as points
from benchmarks.nodes import Simulate, Trace
from benchmarks.tables import Rows, publish, resumable_simulator
from coda_sglang.lab.commands.options import load_sessions
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.simulate import nvidia
from coda_sglang.lab.simulate.catalog import catalog_node
from coda_sglang.lab.simulate.models import find_model
from coda_sglang.lab.simulate.node import Node
from coda_sglang.lab.simulate.spec import Fleet, RunSpec
from coda_sglang.lab.simulate.sweep import specs_of
from coda_sglang.lab.simulate.systems import system_of
from coda_sglang.lab.traces.trace import Round, Session

VLLM_GRAPH_SIZES = (1, 2, 4, *range(8, 513, 8))
BATCHES_DRAWN, FIRST_SCALE = 2000, 0.6
FAST = 1 / 8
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
def node_for(server: points.Server) -> Node:
    return catalog_node(server.model, server.gpu, server.tp_size, "fp8", server.accept_length)


def time_error(point: points.Steady, sessions: list[Session]) -> float:
    """While a reply runs, the GPU either decodes or prefills, so those shares must add up to 1."""
    node = node_for(point.server)
    timing, backend = node.hardware.timing, node.hardware.backend
    if point.server.engine == "vLLM":
        backend = replace(backend, graph_sizes=VLLM_GRAPH_SIZES)
    batches = _batches(point, sessions, node.context_tokens)
    decode_ms = fmean(backend.step_ms(timing.decode_ms, batch, False) for batch in batches)
    prompt, chunk = round(point.prompt_tokens), node.defaults["chunk_tokens"]
    starts = range(round(prompt * point.reuse), prompt, chunk)
    prefill_ms = sum(timing.prefill_ms([min(chunk, prompt - start)], [start]) for start in starts)
    # Each other reply in the batch is replaced, by a new prompt, once in a reply's length.
    prefills_per_token = (fmean(map(len, batches)) - 1) / point.reply_tokens
    return (decode_ms + prefills_per_token * prefill_ms) / point.token_ms - 1


def _batches(point: points.Steady, sessions: list[Session], longest: int) -> list[list[int]]:
    """Batches that one reply might run in. Their mix of lengths is that of `sessions`."""
    rng = np.random.default_rng(10)
    mean_batch = point.output_tps * point.token_ms / 1e3
    if point.server.has_sub_agents:
        others = rng.poisson(point.batch - 1 if point.batch else mean_batch, BATCHES_DRAWN)
    else:
        others = rng.binomial(point.agents - 1, mean_batch / point.agents, BATCHES_DRAWN)
    rounds = [r for session in sessions for r in session.rounds if r.context_len <= longest]
    prompts, replies = np.array([(r.prompt_len, r.output_len) for r in rounds]).T
    # A request is in as many batches as its reply has tokens.
    drawn = rng.choice(prompts, sum(others + 1), p=replies / replies.sum())
    contexts = drawn * point.prompt_tokens / prompts.mean() + point.reply_tokens / 2
    if point.running_context_tokens:
        contexts *= point.running_context_tokens / contexts.mean()
    contexts = contexts.clip(1, longest).astype(int)
    return [batch.tolist() for batch in np.split(contexts, np.cumsum(others + 1)[:-1])]


def steps(sessions: list[Session]) -> Rows:
    yield "Server", "Engine", "Agents", "ms a token", "Error"
    errors = {point: time_error(point, sessions) for point in points.STEADY}
    for server, group in groupby(points.STEADY, key=lambda point: point.server):
        columns = zip(
            *((str(p.agents), f"{p.token_ms:.1f}", f"{errors[p]:+.0%}") for p in group), strict=True
        )
        yield server.name, server.engine, *map(", ".join, columns)
    yield "All", "", "", "", f"{median(map(abs, errors.values())):.0%} in size, at the median"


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
            build = "A release" if row["backend_version"][:1].isdigit() else "Nightly or unnamed"
            misses_ms[build].append((real_ms - token_ms, real_ms))
    yield "SGLang's build", "Points", "The tables miss, ms", "Error", "Median size of the error"
    for build, misses in sorted(misses_ms.items()):
        errors = [(nvidia.STEP_OVERHEAD_MS - miss_ms) / real_ms for miss_ms, real_ms in misses]
        yield (
            *(build, len(misses), f"{median(miss_ms for miss_ms, _ in misses):.1f}"),
            *(f"{median(errors):+.0%}", f"{median(map(abs, errors)):.0%}"),
        )


@cache
def _tables(model: str, gpu: str, tp_size: int) -> nvidia.Tables | None:
    with suppress(nvidia.NoTables):
        return nvidia.look_up(find_model(model), nvidia.find_gpu(gpu, tp_size), tp_size, "auto", 0)
    return None


def _specs(host: int, load: Load, workload: WorkloadOptions, trace: Trace) -> list[RunSpec]:
    node = node_for(points.CODER)
    system = system_of(node, device_tokens=points.CODER_POOL_TOKENS, host_tokens=host)
    return specs_of(
        [Fleet("fcfs", "round_robin", 1)],
        *([load], [workload], system, Slo(), node.hardware),
        *(*trace, False),
    )


def thrash(simulate: Simulate) -> Rows:
    rounds, context = [], 0
    for appended, reply in points.THRASH_TURNS:
        rounds.append(Round(context, appended, reply, 0.3, "tool"))
        context += appended + reply
    trace = [Session("thrash", tuple(rounds))], "thrash"
    load = Load(sessions=points.THRASH_SESSIONS, once=True, ramp_s=10, warmup_s=0, duration_s=None)
    workload = WorkloadOptions(seed=10, preamble_tokens=0, min_rounds=1, length_scale=FAST)
    runs = simulate(_specs(0, load, workload, trace))
    yield "80 sessions that overflow the cache", "Measured", "Simulated", "Error"
    time_s = runs[0].window.length_s
    error = f"{time_s / points.THRASH_S - 1:+.0%}"
    yield "Time to finish, s", f"{points.THRASH_S:.0f}", f"{time_s:.0f}", error


def _collapse_specs(point: points.Collapse, trace: Trace, prompt_scale: float) -> list[RunSpec]:
    """The measured corpus cannot be had, so these sessions are scaled to its lengths."""
    played = (r for session in trace[0] for r in session.rounds[: points.COLLAPSE_ROUNDS])
    reply_scale = points.COLLAPSE_REPLY_TOKENS / fmean(round_.output_len for round_ in played)

    def scaled(r: Round) -> Round:
        prompt = r.prefix_len * prompt_scale, r.input_len * prompt_scale
        return Round(*map(round, (*prompt, r.output_len * reply_scale)), r.gap_s, r.tool)

    sessions = [Session(session.id, tuple(map(scaled, session.rounds))) for session in trace[0]]
    workload = WorkloadOptions(
        seed=10, preamble_tokens=0, max_context=262_144, max_gap_s=10.0, length_scale=FAST
    )
    third_s = point.length_s / 3
    load = Load(sessions=point.sessions, ramp_s=10, warmup_s=third_s, duration_s=2 * third_s)
    return _specs(point.host_tokens, load, workload, (sessions, f"{trace[1]}, scaled"))


def _session_tokens(run: Run) -> float:
    """A live session's mean context. A busy session does not count for more than a slow one."""
    by_seat = defaultdict(list)
    for record in run.records:
        if record.end_s > run.window.window_start_s:
            by_seat[record.seat].append(record.prompt_tokens)
    return fmean(map(fmean, by_seat.values()))


def collapse(simulate: Simulate, trace: Trace) -> Rows:
    """A first run of 32 sessions finds the scale at which they hold what the real ones did."""
    (first,) = simulate(_collapse_specs(points.COLLAPSES[1], trace, FIRST_SCALE))
    scale = FIRST_SCALE * points.COLLAPSE_SESSION_TOKENS / _session_tokens(first)
    runs = simulate([s for p in points.COLLAPSES for s in _collapse_specs(p, trace, scale)])
    cases = list(zip(points.COLLAPSES, runs, strict=True))
    yield "Sessions", *(f"{p.sessions}{', host tier' * bool(p.host_tokens)}" for p, _ in cases)
    shares = (
        p.sessions * _session_tokens(run) / (p.host_tokens or points.CODER_POOL_TOKENS)
        for p, run in cases
    )
    yield "Working set, of the cache", *(f"{share:.2f}" for share in shares)
    yield "Reuse, measured", *(f"{p.reuse:.0%}" for p, _ in cases)
    yield "Reuse, simulated", *(f"{run.metrics.reuse or 0:.0%}" for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    trace = load_sessions([parser.parse_args().trace], 0)
    # The simulated runs were measured on vLLM, which lets a waiting request's prefix be evicted.
    os.environ["SGLANG_ENABLE_WAITING_PREFIX_REFRESH"] = "0"
    simulate = resumable_simulator("gpu_check")
    publish(
        {
            "gpu_steps": partial(steps, trace[0]),
            "gpu_sample": nvidias_sample,
            "gpu_thrash": partial(thrash, simulate),
            "gpu_collapse": partial(collapse, simulate, trace),
        }
    )


if __name__ == "__main__":
    main()
