"""`coda plan`: searches for a node's capacity, and prints a verdict and a launch command."""

import re
from itertools import product
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from coda_sglang.commands.console import say, stderr
from coda_sglang.lab.commands import options, simulate
from coda_sglang.lab.commands.options import DEFAULT_SLO, DEFAULT_WORKLOAD, option, save
from coda_sglang.lab.load.scenario import Slo, WorkloadOptions


def _list_hardware(is_asked: bool) -> None:
    from coda_sglang.lab.simulate.systems import known_hardware

    if is_asked:
        for line in known_hardware():
            say(line)
        raise typer.Exit


def plan(
    trace: options.Traces = None,
    model: simulate.Model = None,
    gpu: simulate.Gpu = None,
    tp_size: simulate.TpSize = 1,
    dp_size: Annotated[int, option("Worker", "Workers on the node.", min=1, max=64)] = 1,
    agents: Annotated[
        int | None, option("Workload", "Sessions live at once; gives a count of nodes.", min=1)
    ] = None,
    kv_dtype: simulate.KvDtype = "auto",
    accept_length: simulate.AcceptLength = 1.0,
    profile_path: simulate.ProfilePath = None,
    host_gb: Annotated[
        str | None, option("Worker", "The node's host memory for KV, such as 512,1TiB.")
    ] = None,
    storage_gb: Annotated[str, option("Worker", "Its SSD storage for KV, such as 0,4TB.")] = "0",
    restore_gb_per_s: simulate.RestoreRate = None,
    storage_gb_per_s: simulate.StorageRate = None,
    on_time: Annotated[float, option("SLO", "The share of tasks that must be on time.")] = 0.9,
    max_wait_s: Annotated[
        float | None,
        option("SLO", "A limit on the wait for a first token. It also sets Coda's bound."),
    ] = None,
    slo_base_s: options.SloBaseS = DEFAULT_SLO.slo_base_s,
    slo_prefill_tps: options.SloPrefillTps = DEFAULT_SLO.slo_prefill_tps,
    slo_token_ms: options.SloTokenMs = DEFAULT_SLO.slo_token_ms,
    max_context: Annotated[
        int | None, option("Workload", "A session ends at this length.", show_default="the model's")
    ] = None,
    max_gap_s: Annotated[float | None, option("Workload", "Cap on the gap between rounds.")] = None,
    sub_agents: options.SubAgents = False,
    preamble_tokens: options.PreambleTokens = DEFAULT_WORKLOAD.preamble_tokens,
    seed: Annotated[str, option("Sweep", "Seeds, with commas between.")] = "0,1",
    duration_s: Annotated[
        float | None, option("Sweep", "Time measured in each run.", show_default="up to 1500")
    ] = None,
    jobs: simulate.Jobs = None,
    json_path: Annotated[
        Path | None,
        typer.Option("--json", help="Write the plan here, and its runs beside it to resume from."),
    ] = None,
    _list: Annotated[
        bool,
        option("Worker", "Show the known models and GPUs.", "--list", callback=_list_hardware),
    ] = False,
) -> None:
    """Find how many agents a node carries, under SGLang's policies and under Coda."""
    from coda_sglang.lab.commands.summary import print_sub_agents, print_summary
    from coda_sglang.lab.commands.sweep import SweepProgress
    from coda_sglang.lab.load.results import runs_beside
    from coda_sglang.lab.plan.capacity import Goal
    from coda_sglang.lab.plan.choices import HardwareChoice, choice_of
    from coda_sglang.lab.plan.planner import Planner
    from coda_sglang.lab.simulate.hardware.setup import TOKEN_WEIGHTS
    from coda_sglang.lab.simulate.sweep import Sweep
    from coda_sglang.lab.simulate.systems import longest_context, node_of
    from coda_sglang.profile import read_profile

    goal = Goal(on_time=on_time, max_wait_s=max_wait_s)
    slo = Slo(slo_base_s=slo_base_s, slo_prefill_tps=slo_prefill_tps, slo_token_ms=slo_token_ms)
    seeds = simulate.split_values("--seed", seed, int)
    runs_path = json_path and runs_beside(json_path)
    for path in (json_path, runs_path):
        options.check_json_path(path, trace)
    hosts, stores = _sizes_gb("--host-gb", host_gb or "0"), _sizes_gb("--storage-gb", storage_gb)
    sessions, label = options.load_sessions(trace, seed=0)
    profile = read_profile(profile_path) if profile_path else None
    node = node_of(profile, gpu, model, tp_size, kv_dtype, accept_length)
    if host_gb is None:
        default_gb = dp_size * node.defaults["host_tokens"] * node.token_bytes("host") / 1e9
        hosts = [float(f"{default_gb:.3g}")]
    # Sorted by cost, in which host memory outweighs storage. Storage needs a host tier.
    sizes = [size for size in product(hosts, stores) if size[0] or not size[1]] or [(0, stores[0])]

    def choice_with(host_gb: float, storage_gb: float) -> HardwareChoice:
        rates = {"restore_gb_per_s": restore_gb_per_s, "storage_gb_per_s": storage_gb_per_s}
        return choice_of(node, host_gb, storage_gb, max_wait_s, slo, dp_size, **rates)

    choices = [choice_with(*size) for size in sizes]
    limits = options.limits(
        True, longest_context(node, choices[0].system), max_gap_s=max_gap_s, max_context=max_context
    )
    limits |= {"length_scale": 1 / TOKEN_WEIGHTS["fast"], "sub_agents": sub_agents}
    planner = Planner(
        node=node,
        choices=choices,
        choice_with=choice_with,
        goal=goal,
        slo=slo,
        workloads=[
            WorkloadOptions(seed=s, preamble_tokens=preamble_tokens, **limits) for s in seeds
        ],
        sessions=sessions,
        trace_label=label,
        is_synthetic=not trace,
        duration_s=duration_s,
        dp_size=dp_size,
        agents=agents,
        profile_path=profile_path,
    )
    print_sub_agents(sessions, planner.workloads[0])
    names = "; ".join(choice.name for choice in choices)
    say(f"Searching takes up to 15 minutes for each of these: {names}.", stderr)
    if json_path is None:
        say("With --json, an interrupted search would resume.", stderr)
    result = planner.run(SweepProgress(Sweep(runs_path), jobs).simulate)
    if json_path is not None:
        save(json_path, msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    print_summary(result.summary())
    if json_path is not None:
        say(f"For plots: coda report {json_path} --out report.html")


def _sizes_gb(name: str, text: str) -> list[float]:
    from coda_sglang.lab.simulate.systems import gigabytes

    # "1,500" is taken for one number, and not for the two sizes 1 GB and 500 GB.
    if grouped := re.search(r"(?<![\d.])[1-9],\d{3}(?!\d)", text):
        raise simulate.grouped_number_error(name, grouped[0])
    return sorted({gigabytes(name, size) for size in simulate.split_values(name, text, str)})
