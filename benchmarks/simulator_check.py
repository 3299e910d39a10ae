"""Compares policies on a real server past its capacity, and checks the simulator against it.

    python benchmarks/simulator_check.py --trace TRACES/claude-code/rounds.csv.gz

For each policy and case it replays the same sessions twice: with `coda replay` on SGLang's CPU
server, and in the simulator, in exact mode, with the timings of a profile. Without --profile it
makes one. The simulator is told nothing else about the server. Finished runs are kept in --out, so
a second call resumes. Set OMP_NUM_THREADS as it was for the profile.
"""

from __future__ import annotations

import hashlib
import json
import re
import signal
import time
import urllib.request
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import msgspec
import psutil
import typer
from rich.table import Table

from coda_sglang import cli
from coda_sglang.bench.local_server import local_server
from coda_sglang.bench.results import Run, read_results, write_results
from coda_sglang.commands.console import say, stdout
from coda_sglang.commands.options import load_sessions
from coda_sglang.engine.offline.sim.setup import server_keywords
from coda_sglang.profile import Profile, read_profile
from coda_sglang.simulate.pool import simulate_all
from coda_sglang.simulate.spec import RunSpec
from coda_sglang.simulate.systems import node_of, system_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLICIES = "shortest-prefill-first,coda"
# The reference scenario at 3% of its lengths.
DEVICE_TOKENS, HOST_RATIO, CHUNK_TOKENS = 4096, 3, 256
LENGTH_SCALE, TIME_SCALE = 0.03, 0.1
# Each case is SESSIONS:SEED. The cache holds six claude-code sessions of the mean length.
CASES = "6:10,12:10,24:10,24:11,24:12"
# The reference SLO's form, at one CPU core's speed.
TOKEN_MS, BASE_S, PREFILL_TPS = 200, 2, 400
# The simulated benchmarks' time-out, at the scale of the gaps.
TIMEOUT_S = 720
TARGET_ERROR = 0.15


def coda(*arguments: object) -> None:
    if exit_code := cli.main([str(argument) for argument in arguments]):
        raise typer.Exit(exit_code)


def with_target(policy: str) -> str:
    """Policies are written as for `coda simulate`. Coda is told the SLO."""
    target = f"coda_target_base_s={BASE_S}:coda_target_prefill_tps={PREFILL_TPS}"
    is_coda = policy.partition(":")[0] == "coda"
    return f"{policy}:{target}:coda_target_token_ms={TOKEN_MS}" if is_coda else policy


def server_flags(model: str) -> list[str]:
    return (
        f"--model-path {model} --device cpu --enable-hierarchical-cache"
        # On the CPU nothing overlaps, and that loop only delays each result by a step.
        " --disable-overlap-schedule"
    ).split()


def stolen_s() -> float:
    """How long the server's scheduler has waited for a core that another program had."""
    (scheduler,) = (p for p in psutil.Process().children(recursive=True) if "::sched" in p.name())
    return int(Path(f"/proc/{scheduler.pid}/schedstat").read_text().split()[1]) / 1e9


def measure(policy: str, model: str, profile: Path, replay: list[object], result: Path) -> None:
    flags = (
        server_flags(model)
        + (
            f"--max-total-tokens {DEVICE_TOKENS} "
            f"--hicache-ratio {HOST_RATIO} --chunked-prefill-size {CHUNK_TOKENS}"
        ).split()
    )
    keywords = server_keywords(with_target(policy))
    for keyword, value in keywords.items():
        flags += [f"--{keyword.replace('_', '-')}", str(value)]
    if is_coda := keywords["schedule_policy"] == "coda":
        flags += ["--coda-profile", str(profile)]
    draft = result.with_suffix(".draft")
    with local_server(flags, result.with_suffix(".log")) as url:
        began_s, stolen_before_s = time.monotonic(), stolen_s()
        coda("replay", "--url", url, "--json", draft, *replay)
        facts = {"stolen_share": (stolen_s() - stolen_before_s) / (time.monotonic() - began_s)}
        if is_coda:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{url}/coda/status", timeout=60) as reply:
                facts["parked_total"] = json.load(reply)["workers"][0]["parked_total"]
    (run,) = read_results(draft)
    run.labels.system.update(facts)
    run = msgspec.structs.replace(run, labels=msgspec.structs.replace(run.labels, policy=policy))
    write_results(result, [run])
    draft.unlink()


def twin(run: Run, profile: Profile, traces: list[Path] | None) -> RunSpec:
    """The simulation of a measured run."""
    system = system_of(
        node_of(profile),
        mode="exact",
        device_tokens=DEVICE_TOKENS,
        host_tokens=DEVICE_TOKENS * HOST_RATIO,
        chunk_tokens=CHUNK_TOKENS,
    )
    labels = msgspec.structs.replace(
        run.labels,
        policy=f"{with_target(run.labels.policy)}:disable_overlap_schedule=true",
        timing="simulated",
        system=msgspec.structs.asdict(system),
    )
    return RunSpec(
        labels=labels,
        system=system,
        hardware=node_of(profile).hardware,
        sessions=load_sessions(traces, run.workload.seed)[0],
        workload=run.workload,
        load=run.load,
        slo=run.slo,
        declare_lengths=True,
    )


def print_table(title: str, headings: list[str], rows: list[list[Any]]) -> None:
    say("")
    say(title)
    table = Table("Sessions", "Seed", "Policy", box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    stdout.print(table)


def case_of(run: Run) -> list[str]:
    return [
        str(run.load.sessions),
        str(run.workload.seed),
        re.split(":coda_target|:disable_overlap", run.labels.policy)[0],
    ]


def policy_row(run: Run) -> list[str]:
    metrics = run.metrics
    rates = f"{metrics.slo_tps:.2f}", f"{metrics.output_tps:.2f}"
    return [
        *case_of(run),
        *rates,
        f"{metrics.slo_share or 0:.0%}",
        f"{metrics.ttft_max_s or 0:.0f}",
    ]


def error_row(real: Run, simulated: Run) -> list[str]:
    errors = (
        getattr(simulated.metrics, metric) / getattr(real.metrics, metric) - 1
        for metric in ("slo_tps", "output_tps", "ttft_p50_s")
    )
    cells = (f"{error:+.0%}" + "*" * (abs(error) > TARGET_ERROR) for error in errors)
    return [*case_of(real), *cells, f"{real.labels.system['stolen_share']:.0%}"]


def replay_options(
    case: str, warmup_s: float, duration_s: float, traces: list[Path] | None
) -> list[object]:
    sessions, seed = case.split(":")
    return [
        *("--sessions", sessions, "--seed", seed, "--warmup-s", warmup_s, "--ramp-s", warmup_s / 6),
        *("--duration-s", duration_s, "--length-scale", LENGTH_SCALE, "--time-scale", TIME_SCALE),
        *("--slo-base-s", BASE_S, "--slo-prefill-tps", PREFILL_TPS, "--slo-token-ms", TOKEN_MS),
        *("--timeout-s", TIMEOUT_S, *(part for path in traces or () for part in ("--trace", path))),
    ]


def main(
    out: Path = Path("results/simulator-check"),
    profile: Path | None = None,
    model: str = MODEL,
    policy: str = POLICIES,
    trace: Annotated[list[Path] | None, typer.Option(show_default="synthetic")] = None,
    cases: str = CASES,
    warmup_s: float = 120.0,
    duration_s: float = 480.0,
) -> None:
    # So that a kill also stops the server.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    out.mkdir(parents=True, exist_ok=True)
    if profile is None and not (profile := out / "profile.json").exists():
        coda("calibrate", *server_flags(model), "--out", profile)
    timings, measured = read_profile(profile), []
    for case, name in product(cases.split(","), policy.split(",")):
        replay = replay_options(case, warmup_s, duration_s, trace)
        key = hashlib.sha256(repr([replay, model, timings]).encode()).hexdigest()[:8]
        if not (result := out / f"{name}-{key}.json").exists():
            measure(name, model, profile, replay, result)
        measured += read_results(result)
    simulated = list(simulate_all([twin(run, timings, trace) for run in measured], jobs=1))
    write_results(out / "both.json", [*measured, *simulated])

    headings = ["SLO tok/s", "Output tok/s", "On time", "Longest wait s"]
    for kind, runs in (("Measured", measured), ("Simulated", simulated)):
        title = f"{kind}: {model} on {timings.binding.device}"
        print_table(title, headings, [policy_row(run) for run in runs])
    print_table(
        f"The simulator's error (* is over {TARGET_ERROR:.0%})",
        ["SLO tok/s", "Output tok/s", "Median wait", "Stolen"],
        [error_row(*pair) for pair in zip(measured, simulated, strict=True)],
    )
    say("Stolen is the share of the run that the server waited for a core.")


if __name__ == "__main__":
    typer.run(main)
