"""`coda calibrate tau`: a sweep of --coda-tau-ms in the simulator, and a recommendation."""

import math
import statistics
from pathlib import Path
from typing import Annotated

from coda_sglang.commands.console import say
from coda_sglang.config import POLICY_NAME
from coda_sglang.errors import CommandError
from coda_sglang.lab.commands import options
from coda_sglang.lab.commands.options import DEFAULT_SLO, DEFAULT_WORKLOAD, option
from coda_sglang.lab.commands.simulate import Jobs, Mode, ProfilePath, SweepPath, split_values
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions

# Tau matters only if requests queue, so the default load fills the KV pool this many times.
_POOLS_OF_CONTEXT = 2.5
_MOST_DEFAULT_SESSIONS = 256


def tau(
    trace: options.Traces = None,
    profile_path: ProfilePath = None,
    values: Annotated[str, option("Sweep", "Values of tau, in ms.")] = "500,2000,5000,20000,80000",
    sessions: Annotated[
        int | None, option("Sweep", "Live sessions.", show_default="enough to queue")
    ] = None,
    seed: Annotated[str, option("Sweep", "Seeds, with commas between.")] = "0,1,2",
    policy: Annotated[
        str, option("Sweep", "Coda's other settings, such as coda:coda_max_wait_ms=60000.")
    ] = POLICY_NAME,
    json_path: SweepPath = None,
    jobs: Jobs = None,
    mode: Mode = "fast",
    warmup_s: Annotated[float, option("Load", "Time before measuring.")] = 600.0,
    duration_s: Annotated[float, option("Load", "Time measured.")] = 3600.0,
    max_context: options.MaxContext = None,
    preamble_tokens: options.PreambleTokens = DEFAULT_WORKLOAD.preamble_tokens,
    slo_base_s: options.SloBaseS = DEFAULT_SLO.slo_base_s,
    slo_prefill_tps: options.SloPrefillTps = DEFAULT_SLO.slo_prefill_tps,
    slo_token_ms: options.SloTokenMs = DEFAULT_SLO.slo_token_ms,
) -> None:
    """Simulate your traffic at several values of --coda-tau-ms, and recommend one."""
    from coda_sglang.lab.commands.sweep import run_sweep
    from coda_sglang.lab.simulate.hardware.setup import TOKEN_WEIGHTS, server_keywords
    from coda_sglang.lab.simulate.spec import fleets_of
    from coda_sglang.lab.simulate.systems import node_of, system_of
    from coda_sglang.lab.simulate.tau import Outcome, recommend
    from coda_sglang.profile import read_profile

    taus = sorted(split_values("--values", values, float))
    if len(taus) < 2 or not all(0 < value < math.inf for value in taus):
        raise CommandError(f"--values takes two or more finite numbers above 0, not {values!r}")
    keywords = server_keywords(policy)
    if keywords["schedule_policy"] != POLICY_NAME or "coda_tau_ms" in keywords:
        raise CommandError("--policy must be coda or coda-paper, and must not set coda_tau_ms")
    node = node_of(read_profile(profile_path) if profile_path else None)
    system = system_of(node, mode=mode)
    workloads = [
        WorkloadOptions(
            seed=one_seed,
            preamble_tokens=preamble_tokens,
            max_context=DEFAULT_WORKLOAD.max_context if max_context is None else max_context,
            length_scale=1 / TOKEN_WEIGHTS[mode],
        )
        for one_seed in split_values("--seed", seed, int)
    ]
    if sessions is None:
        sessions = _enough_to_queue(trace, workloads[0], system.device_tokens)
    times = options.window_times(False, warmup_s, duration_s, None, (warmup_s, duration_s))
    slo = Slo(slo_base_s=slo_base_s, slo_prefill_tps=slo_prefill_tps, slo_token_ms=slo_token_ms)
    policies = {value: f"{policy}:coda_tau_ms={value:.12g}" for value in taus}
    fleets, load = fleets_of(list(policies.values()), None, 1), Load(sessions=sessions, **times)
    runs = run_sweep(fleets, [load], workloads, system, slo, trace, json_path, jobs, node)

    if not any(run.metrics.slo_tps for run in runs):
        raise CommandError("no request met the SLO at any tau; lower --sessions, or loosen the SLO")
    outcomes = []
    for value, name in policies.items():
        metrics = [run.metrics for run in runs if run.labels.policy == name]
        waits = [each.ttft_p99_s or 0.0 for each in metrics]
        outcomes.append(Outcome(value, [each.slo_tps for each in metrics], waits))
    chosen = recommend(outcomes)
    say(
        f"Recommended: --coda-tau-ms {chosen.tau_ms:.12g} "
        f"(simulated: {statistics.mean(chosen.slo_tps):.1f} SLO tokens/s, "
        f"TTFT p99 {statistics.mean(chosen.ttft_p99_s):.1f} s). "
        "No value here is clearly better in SLO throughput or, at the same throughput, in waiting."
    )


def _enough_to_queue(traces: list[Path] | None, workload: WorkloadOptions, pool_tokens: int) -> int:
    from coda_sglang.lab.load.workload import select_sessions

    kept, _ = select_sessions(options.load_sessions(traces, seed=0)[0], workload)
    context = statistics.mean(round_.context_len for session in kept for round_ in session.rounds)
    return min(math.ceil(_POOLS_OF_CONTEXT * pool_tokens / context), _MOST_DEFAULT_SESSIONS)
