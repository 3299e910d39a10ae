"""`coda simulate`: runs a sweep of simulations, prints a table and writes a result file."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from coda_sglang.errors import CommandError
from coda_sglang.lab.commands import options
from coda_sglang.lab.commands.options import DEFAULT_SLO, DEFAULT_WORKLOAD, option
from coda_sglang.lab.load.scenario import TIMEOUT_S, Load, Slo, WorkloadOptions

SweepPath = Annotated[
    Path | None,
    option("Sweep", "Saved after each run. Runs already in it are not repeated.", "--json"),
]
Jobs = Annotated[
    int | None, option("Sweep", "Runs at a time.", min=1, show_default="one for each core")
]
Mode = Annotated[
    Literal["fast", "exact"], option("Sweep", "In fast mode one simulated token stands for eight.")
]
ProfilePath = Annotated[
    Path | None,
    option("Worker", "From coda calibrate: its timings and sizes replace a preset's.", "--profile"),
]


Gpu = Annotated[
    str | None, option("Worker", "Such as a100, h100, h200, b200 or l40s.", show_default="a100")
]
Model = Annotated[
    str | None,
    option("Worker", "A Hugging Face name, a folder, or qwen3-8b.", show_default="qwen3-30b-a3b"),
]
TpSize = Annotated[int, option("Worker", "GPUs that share the model.", min=1, max=64)]
KvDtype = Annotated[Literal["auto", "bf16", "fp8"], option("Worker", "The KV cache's type.")]
AcceptLength = Annotated[
    float, option("Worker", "With speculation, the mean tokens that a step accepts.")
]
RestoreRate = Annotated[
    float | None,
    option("Worker", "Transfer rate from host to each GPU.", show_default="22 or 45, by GPU"),
]
StorageRate = Annotated[
    float | None,
    option("Worker", "Transfer rate from storage to host.", show_default="4.7 a GPU, up to 6.9"),
]


def simulate(
    policy: Annotated[
        str,
        option(
            "Sweep",
            "SGLang's policy names, coda, coda-paper or cachewise, with commas between. "
            "NAME:keyword=value adds a server setting.",
        ),
    ] = "fcfs,coda",
    sessions: Annotated[str | None, option("Sweep", "Live sessions, such as 8,16,24.")] = None,
    rate: Annotated[
        str | None, option("Sweep", "Or Poisson arrivals of sessions a second.")
    ] = None,
    workers: Annotated[int, option("Sweep", "Workers behind one router.", min=1, max=64)] = 1,
    routing: Annotated[
        str | None,
        option(
            "Sweep",
            "round_robin, total_tokens, smetric or coda, with commas between.",
            show_default="as on a server: coda under Coda, else round_robin",
        ),
    ] = None,
    seed: Annotated[str, option("Sweep", "Seeds, such as 0,1,2.")] = "0",
    json_path: SweepPath = None,
    jobs: Jobs = None,
    mode: Mode = "fast",
    profile_path: ProfilePath = None,
    gpu: Gpu = None,
    model: Model = None,
    tp_size: TpSize = 1,
    kv_dtype: KvDtype = "auto",
    accept_length: AcceptLength = 1.0,
    device_tokens: Annotated[
        str | None, option("Worker", "The GPUs' KV pool: tokens, or a size such as 34GiB.")
    ] = None,
    host_tokens: Annotated[
        str | None,
        option("Worker", "The host tier: tokens or a size; 0 for none.", show_default="96GiB"),
    ] = None,
    storage_tokens: Annotated[
        str | None, option("Worker", "The storage tier: tokens or a size.")
    ] = None,
    host_gb: Annotated[str | None, option("Worker", "Or the host tier in gigabytes.")] = None,
    storage_gb: Annotated[str | None, option("Worker", "Or the storage tier in gigabytes.")] = None,
    chunk_tokens: Annotated[
        int | None, option("Worker", "SGLang's --chunked-prefill-size.", show_default="SGLang's")
    ] = None,
    restore_gb_per_s: RestoreRate = None,
    storage_gb_per_s: StorageRate = None,
    once: options.Once = False,
    as_recorded: options.AsRecorded = False,
    steady: Annotated[
        bool, option("Load", "Start the first sessions midway, and not at round 0.", "--steady")
    ] = False,
    warmup_s: Annotated[
        float | None, option("Load", "Time before measuring.", show_default="600; 0 with --once")
    ] = None,
    duration_s: Annotated[
        float | None, option("Load", "Time measured.", show_default="3600; no limit with --once")
    ] = None,
    ramp_s: options.RampS = None,
    timeout_s: options.TimeoutS = TIMEOUT_S,
    trace: options.Traces = None,
    time_scale: options.TimeScale = DEFAULT_WORKLOAD.time_scale,
    max_context: options.MaxContext = None,
    min_rounds: options.MinRounds = None,
    max_rounds: options.MaxRounds = DEFAULT_WORKLOAD.max_rounds,
    max_gap_s: options.MaxGapS = None,
    sub_agents: options.SubAgents = False,
    preamble_tokens: options.PreambleTokens = DEFAULT_WORKLOAD.preamble_tokens,
    slo_base_s: options.SloBaseS = DEFAULT_SLO.slo_base_s,
    slo_prefill_tps: options.SloPrefillTps = DEFAULT_SLO.slo_prefill_tps,
    slo_token_ms: options.SloTokenMs = DEFAULT_SLO.slo_token_ms,
) -> None:
    """Run sessions through SGLang's real scheduler, with a simulated GPU and a virtual clock."""
    from coda_sglang.lab.commands.sweep import run_sweep
    from coda_sglang.lab.simulate.hardware.setup import TOKEN_WEIGHTS
    from coda_sglang.lab.simulate.spec import fleets_of
    from coda_sglang.lab.simulate.systems import gigabytes, longest_context, node_of, system_of
    from coda_sglang.profile import read_profile

    profile = read_profile(profile_path) if profile_path else None
    if (host_gb and host_tokens) or (storage_gb and storage_tokens):
        raise CommandError("give a tier's size in tokens or in gigabytes, and not both")
    node = node_of(profile, gpu, model, tp_size, kv_dtype, accept_length)
    if host_gb:
        host_tokens = f"{gigabytes('--host-gb', host_gb):f}GB"
    if storage_gb:
        storage_tokens = f"{gigabytes('--storage-gb', storage_gb):f}GB"
    system = system_of(
        node,
        mode=mode,
        device_tokens=device_tokens,
        host_tokens=host_tokens,
        storage_tokens=storage_tokens,
        chunk_tokens=chunk_tokens,
        restore_gb_per_s=restore_gb_per_s,
        storage_gb_per_s=storage_gb_per_s,
    )
    limits = options.limits(
        as_recorded,
        longest_context(node, system),
        max_gap_s=max_gap_s,
        max_context=max_context,
        min_rounds=min_rounds,
    )
    workloads = [
        WorkloadOptions(
            seed=one_seed,
            preamble_tokens=preamble_tokens,
            max_rounds=max_rounds,
            length_scale=1 / TOKEN_WEIGHTS[mode],
            time_scale=time_scale,
            sub_agents=sub_agents,
            **limits,
        )
        for one_seed in split_values("--seed", seed, int)
    ]
    if as_recorded:
        sessions, once = str(options.recorded_count(trace, workloads[0], sessions)), True
    times = options.window_times(once, warmup_s, duration_s, ramp_s, defaults=(600.0, 3600.0))
    loads = [
        Load(
            sessions=count,
            rate=per_s,
            once=once,
            steady=steady,
            as_recorded=as_recorded,
            timeout_s=timeout_s,
            **times,
        )
        for count in ([None] if sessions is None else split_values("--sessions", sessions, int))
        for per_s in ([None] if rate is None else split_values("--rate", rate, float))
    ]
    slo = Slo(slo_base_s=slo_base_s, slo_prefill_tps=slo_prefill_tps, slo_token_ms=slo_token_ms)
    routings = None if routing is None else split_values("--routing", routing, str)
    fleets = fleets_of(split_values("--policy", policy, str), routings, workers)
    run_sweep(fleets, loads, workloads, system, slo, trace, json_path, jobs, node)


T = TypeVar("T")
# No value starts with a zero, so a comma before one must be a thousands separator.
_GROUPED_NUMBER = re.compile(r"[1-9]\d*,0\d\d(,\d{3}\b)*")


def split_values(name: str, text: str, convert: Callable[[str], T]) -> list[T]:
    parts = [part.strip() for part in text.split(",")]
    if grouped := _GROUPED_NUMBER.search(text):
        raise grouped_number_error(name, grouped[0])
    with contextlib.suppress(ValueError):
        if all(parts):
            return list(dict.fromkeys(map(convert, parts)))
    raise CommandError(f"{name} takes one value, or several with commas between, not {text!r}")


def grouped_number_error(name: str, number: str) -> CommandError:
    plain = number.replace(",", "")
    return CommandError(f"{name}: a comma separates values, so write {plain} for {number}")
