"""Coda beside SGLang's policies on a real prefill server and decode server, past the first's cache.

    make peers && python -m benchmarks.split_servers TRACES/claude-code/rounds.csv.gz

It runs in a network namespace with loopback alone. The model is six layers of SmolLM2-135M's
shape with random weights, so that a short run on two cores has many turns.
"""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import typer
from huggingface_hub import snapshot_download

from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.lab.commands.options import load_sessions
from coda_sglang.lab.commands.progress import show_progress
from coda_sglang.lab.load.replay import labels_of, measure
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.load.sglang_routes import fetch_server_info
from tests.support import peers
from tests.support.server import API_KEY
from tests.support.split import Pair

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The usual SLO at this model's speed on one core.
SLO = Slo(slo_base_s=1, slo_prefill_tps=2_000, slo_token_ms=100)
BOTH = (
    *("--load-format", "dummy", "--json-model-override-args", '{"num_hidden_layers": 6}'),
    *("--disable-overlap-schedule", "--coda-target-base-s", SLO.slo_base_s),
    *("--coda-target-prefill-tps", SLO.slo_prefill_tps, "--coda-target-token-ms", SLO.slo_token_ms),
)
# It holds about six sessions.
PREFILL = "--enable-hierarchical-cache", "--hicache-ratio", 3, "--chunked-prefill-size", 256
DECODE = "--max-total-tokens", 32_768
_MODEL_VARIABLE = "CODA_BENCHMARK_MODEL"


def replay(pair: Pair, trace: Path, seed: int, sessions: int, seconds: float) -> Run:
    info = asyncio.run(fetch_server_info(Endpoint(pair.prefill.url, API_KEY)))
    played, name = load_sessions([trace], seed)
    options = WorkloadOptions(seed=seed, length_scale=0.03, time_scale=0.02)
    load = Load(
        sessions=sessions,
        steady=True,
        warmup_s=seconds / 4,
        duration_s=seconds * 3 / 4,
        ramp_s=seconds / 8,
    )
    labels = labels_of(info, name, False)
    return measure(
        Endpoint(pair.url, API_KEY), info, played, options, load, SLO, labels, show_progress
    )


def main(
    trace: Path,
    policies: str = "coda,shortest-prefill-first,fcfs",
    seeds: str = "10,11",
    sessions: int = 24,
    seconds: float = 80.0,
    model: str = MODEL,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if _MODEL_VARIABLE not in os.environ:
            local = (
                model if Path(model).is_dir() else snapshot_download(model, allow_patterns="*.json")
            )
            command = [*peers.ISOLATED, sys.executable, "-m", __spec__.name, *sys.argv[1:]]
            env = peers.environment(folder) | {_MODEL_VARIABLE: local}
            raise typer.Exit(subprocess.run(command, env=env).returncode)
        print("Policy, seed, SLO tok/s, output tok/s, on time, longest wait in s")
        for policy in policies.split(","):
            (directory := Path(folder, policy)).mkdir()
            # A decode server has no prefix cache, which SGLang's other policies need.
            policies_by_side = {PREFILL: policy, DECODE: policy if policy == "coda" else "fcfs"}
            sides = (
                (*BOTH, *own, "--schedule-policy", name) for own, name in policies_by_side.items()
            )
            with Pair(directory, os.environ[_MODEL_VARIABLE], *sides, is_probed=False) as pair:
                pair.ready()
                for seed in map(int, seeds.split(",")):
                    m = replay(pair, trace, seed, sessions, seconds).metrics
                    figures = f"{m.slo_tps:.1f}, {m.output_tps:.1f}, {m.slo_share:.0%}"
                    print(f"{policy}, {seed}, {figures}, {m.ttft_max_s:.0f}", flush=True)
                    for side in pair.sides:
                        side.flush()


if __name__ == "__main__":
    typer.run(main)
