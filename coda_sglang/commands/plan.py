"""`coda plan`: options in, a table, a verdict and a launch command out."""

import shlex
import time
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from rich.table import Table

from coda_sglang.bench.scenario import Slo, WorkloadOptions
from coda_sglang.commands import options, simulate
from coda_sglang.commands.console import save, say, stderr, stdout
from coda_sglang.commands.options import DEFAULT_SLO, DEFAULT_WORKLOAD, option
from coda_sglang.traces.trace import MAX_GAP_S, Session

if TYPE_CHECKING:
    from coda_sglang.simulate.plan import Choice
    from coda_sglang.simulate.spec import RunSpec


def plan(
    trace: options.Traces = None,
    model: simulate.Model = None,
    gpu: simulate.Gpu = None,
    tp_size: simulate.TpSize = 1,
    kv_dtype: simulate.KvDtype = "auto",
    accept_length: simulate.AcceptLength = 1.0,
    profile_path: simulate.ProfilePath = None,
    host_gb: Annotated[
        str | None, option("Worker", "The node's host memory for KV, such as 512,1TiB.")
    ] = None,
    storage_gb: Annotated[str, option("Worker", "Its SSD storage for KV, such as 0,4TB.")] = "0",
    restore_gb_per_s: simulate.RestoreRate = None,
    storage_gb_per_s: simulate.StorageRate = None,
    on_time: Annotated[float, option("SLO", "The share of requests that must be on time.")] = 0.9,
    max_wait_s: Annotated[
        float | None,
        option(
            "SLO",
            "The longest wait for a first token. If given, it also sets Coda's bound.",
            show_default="300",
        ),
    ] = None,
    slo_base_s: options.SloBaseS = DEFAULT_SLO.slo_base_s,
    slo_prefill_tps: options.SloPrefillTps = DEFAULT_SLO.slo_prefill_tps,
    slo_token_ms: options.SloTokenMs = DEFAULT_SLO.slo_token_ms,
    max_context: Annotated[
        int | None, option("Workload", "A session ends at this length.", show_default="the model's")
    ] = None,
    max_gap_s: Annotated[float | None, option("Workload", "Cap on the gap between rounds.")] = None,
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
) -> None:
    """Find how many agents a node carries, under SGLang's policies and under Coda."""
    from coda_sglang.bench.capacity import Goal
    from coda_sglang.bench.results import runs_beside
    from coda_sglang.bench.workload import select_sessions
    from coda_sglang.commands.sweep import simulate_with_progress
    from coda_sglang.engine.offline.sim.setup import TOKEN_WEIGHTS
    from coda_sglang.profile import read_profile
    from coda_sglang.simulate.plan import choice_of, plan_document, search_all
    from coda_sglang.simulate.search import DURATION_S, first_guess, load_for
    from coda_sglang.simulate.spec import Fleet
    from coda_sglang.simulate.sweep import Sweep, specs_of
    from coda_sglang.simulate.systems import gigabytes, longest_context, node_of

    goal = Goal(on_time=on_time, max_wait_s=Goal().max_wait_s if max_wait_s is None else max_wait_s)
    slo = Slo(slo_base_s=slo_base_s, slo_prefill_tps=slo_prefill_tps, slo_token_ms=slo_token_ms)
    seeds, runs_path = (
        simulate.split_values("--seed", seed, int),
        json_path and runs_beside(json_path),
    )
    for path in (json_path, runs_path):
        options.check_json_path(path, trace)
    sessions, label = options.load_sessions(trace, seed=0)
    profile = read_profile(profile_path) if profile_path else None
    node = node_of(profile, gpu, model, tp_size, kv_dtype, accept_length)
    host_gb = host_gb or f"{node.defaults['host_tokens'] * node.token_bytes('host') / 1e9:.3g}"
    hosts, stores = (
        sorted({gigabytes(name, size) for size in simulate.split_values(name, text, str)})
        for name, text in (("--host-gb", host_gb), ("--storage-gb", storage_gb))
    )
    rates: dict[str, Any] = {
        "restore_gb_per_s": restore_gb_per_s,
        "storage_gb_per_s": storage_gb_per_s,
    }
    # Host memory is far dearer than storage, and storage needs some.
    sizes = [size for size in product(hosts, stores) if size[0] or not size[1]]
    choices = [
        choice_of(node, *size, max_wait_s, slo, **rates) for size in sizes or [(0, stores[0])]
    ]
    limits = options.limits(
        True, longest_context(node, choices[0].system), max_gap_s=max_gap_s, max_context=max_context
    )
    scale = 1 / TOKEN_WEIGHTS["fast"]
    workloads = [
        WorkloadOptions(seed=one, preamble_tokens=preamble_tokens, length_scale=scale, **limits)
        for one in seeds
    ]
    kept, _ = select_sessions(sessions, workloads[0])
    notes = [_treatment(label, sessions, kept, workloads[0]), *node.notes]
    # The choices differ only in tiers that the guess does not look at.
    guess = first_guess(kept, workloads[0], choices[0].system, node.hardware, slo)

    def specs_for(choice: "Choice", policy: str, count: int) -> list["RunSpec"]:
        return specs_of(
            [Fleet(policy, "round_robin", 1)],
            [load_for(count, guess.cycle_s, duration_s, goal.max_wait_s)],
            workloads,
            choice.system,
            slo,
            node.hardware,
            sessions,
            label,
            not trace,
        )

    say(f"Searching takes up to 15 minutes for each of {len(choices)} hardware choice(s).", stderr)
    if json_path is None:
        say("With --json, an interrupted search would resume.", stderr)
    sweep, began_s = Sweep(runs_path), time.monotonic()
    search_all(
        choices,
        guess.sessions,
        goal,
        specs_for,
        lambda some: simulate_with_progress(sweep, some, jobs, began_s),
    )
    runs = (run for choice in choices for some in choice.runs.values() for run in some)
    shortest_s = min(run.load.duration_s or DURATION_S for run in runs)
    if duration_s is None and shortest_s < DURATION_S:
        notes.append(
            f"Requests come so often that runs were cut, the shortest to {shortest_s:,.0f} s, "
            "which can hide a longer wait. --duration-s sets their length."
        )
    system = choices[0].system
    title = f"{system.model} on {system.tp_size} x {system.gpu}"
    document = plan_document(
        node, choices, goal, node_name=title, slo=slo, seeds=seeds, notes=notes
    )
    if profile_path and "--schedule-policy coda" in document["launch"]:
        document["launch"] += f" --coda-profile {shlex.quote(str(profile_path))}"
    if json_path is not None:
        save(json_path, msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    _print(document)
    if json_path is not None:
        say(f"For plots: coda report {json_path} --out report.html")


def _treatment(
    label: str, sessions: list[Session], kept: list[Session], workload: WorkloadOptions
) -> str:
    gaps_s = [round_.gap_s for session in kept for round_ in session.rounds[:-1]]
    share = sum(len(s.rounds) for s in kept) / sum(len(s.rounds) for s in sessions)
    gaps = f"Gaps are as they were, {sum(gaps_s) / max(1, len(gaps_s)):,.0f} s on average"
    if workload.max_gap_s < MAX_GAP_S:
        idle = sum(min(gap_s, workload.max_gap_s) for gap_s in gaps_s) / (sum(gaps_s) or 1)
        gaps = f"Gaps are capped at {workload.max_gap_s:g} s, which keeps {idle:.0%} of idle time"
    return (
        f"Traffic is {label}. A session is live from its first request to its last, pauses "
        f"included. {gaps}. A session ends at {workload.max_context:,} tokens (--max-context), "
        f"which keeps {share:.0%} of rounds."
    )


def _print(document: dict[str, Any]) -> None:
    say(f"Simulated: the most live sessions on {document['node_name']} with {document['goal']}.")
    say("In brackets are the lowest and the highest seed.")
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for heading in (
        "Host\nGB",
        "Storage\nGB",
        "Policy",
        "Sessions",
        "On time, %",
        "Longest\nwait, s",
    ):
        table.add_column(
            heading, justify="left" if heading == "Policy" else "right", overflow="fold"
        )
    for row in document["options"]:
        sizes = f"{row['host_gb']:,.0f}", f"{row['storage_gb']:,.0f}"
        figures = (
            "{:.0f} ({:.0f}-{:.0f})".format(*(scale * n for n in (row[key], *row[f"{key}_range"])))
            for key, scale in (("sessions", 1), ("slo_share", 100), ("ttft_max_s", 1))
        )
        table.add_row(*sizes, row["policy"], *figures)
    stdout.print(table)
    for text in ("", *document["notes"], "", document["verdict"], "", document["launch"]):
        say(text)
