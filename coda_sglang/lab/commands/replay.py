"""`coda replay`: sends sessions to a live server, prints a summary and writes a result file."""

from typing import Annotated

import typer
from msgspec.structs import replace

from coda_sglang.commands.console import say
from coda_sglang.commands.servers import ApiKey
from coda_sglang.errors import CommandError
from coda_sglang.lab.commands import options
from coda_sglang.lab.commands.options import DEFAULT_SLO, DEFAULT_WORKLOAD, option, save
from coda_sglang.lab.load.scenario import TIMEOUT_S, Load, Slo, WorkloadOptions

_WARMUP_S = 20.0
_DURATION_S = 60.0


def replay(
    url: Annotated[str, typer.Option(help="The SGLang server, such as http://127.0.0.1:30000.")],
    api_key: ApiKey = None,
    json_path: options.JsonPath = None,
    sessions: Annotated[
        int | None, option("Load", "Live sessions; when one ends, the next starts.")
    ] = None,
    rate: options.Rate = None,
    once: options.Once = False,
    as_recorded: options.AsRecorded = False,
    warmup_s: Annotated[
        float | None,
        option("Load", "Time before measuring.", show_default=f"{_WARMUP_S:g}; 0 with --once"),
    ] = None,
    duration_s: Annotated[
        float | None,
        option("Load", "Time measured.", show_default=f"{_DURATION_S:g}; no limit with --once"),
    ] = None,
    ramp_s: options.RampS = None,
    timeout_s: options.TimeoutS = TIMEOUT_S,
    trace: options.Traces = None,
    seed: options.Seed = DEFAULT_WORKLOAD.seed,
    length_scale: options.LengthScale = None,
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
    """Replay coding-agent sessions against a live SGLang server and measure it."""
    from coda_sglang.commands.endpoint import Endpoint
    from coda_sglang.lab.commands.progress import show_progress
    from coda_sglang.lab.commands.summary import print_run, print_selection
    from coda_sglang.lab.load.replay import labels_of, measure
    from coda_sglang.lab.load.results import encode_results
    from coda_sglang.lab.load.sglang_routes import fetch_server_info
    from coda_sglang.lab.load.workload import longest_request, select_sessions

    workload = WorkloadOptions(
        seed=seed,
        preamble_tokens=preamble_tokens,
        max_rounds=max_rounds,
        length_scale=1.0 if length_scale is None else length_scale,
        time_scale=time_scale,
        sub_agents=sub_agents,
        **options.limits(
            as_recorded, max_gap_s=max_gap_s, max_context=max_context, min_rounds=min_rounds
        ),
    )
    if as_recorded:
        sessions, once = options.recorded_count(trace, workload, sessions), True
    times = options.window_times(once, warmup_s, duration_s, ramp_s, (_WARMUP_S, _DURATION_S))
    load = Load(
        sessions=sessions,
        rate=rate,
        once=once,
        as_recorded=as_recorded,
        timeout_s=timeout_s,
        **times,
    )
    slo = Slo(slo_base_s=slo_base_s, slo_prefill_tps=slo_prefill_tps, slo_token_ms=slo_token_ms)

    endpoint = Endpoint.parse(url, api_key)
    options.check_json_path(json_path, trace)
    found, trace_label = options.load_sessions(trace, workload.seed)
    kept, selection = select_sessions(found, workload)
    server = fetch_server_info(endpoint)
    say(f"Server: {server.model_path} on SGLang {server.version}, policy {server.policy}")
    print_selection(trace_label, selection, found, workload)

    longest = longest_request(kept)
    scale = server.fitting_scale(longest)
    if length_scale is None and scale < 1:
        workload = replace(workload, length_scale=scale)
        say(
            f"Lengths are scaled to 1/{1 / scale:.0f} to suit this server: the longest request "
            f"goes from {longest:,} to {longest * scale:,.0f} tokens. --length-scale sets this."
        )
    elif longest * workload.length_scale > server.max_request_tokens:
        say(
            f"Warning: the server takes about {server.max_request_tokens:,} tokens a request, and "
            "longer ones will fail. Lower --length-scale or --max-context."
        )

    labels = labels_of(server, trace_label, not trace)
    run = measure(endpoint, server, found, workload, load, slo, labels, show_progress)
    try:
        # Write the file before printing: Ctrl-C may also have ended the reader of a piped stdout.
        if json_path is not None:
            save(json_path, encode_results([run]))
    finally:
        print_run(run)
    if run.labels.interrupted:
        raise typer.Exit(130)
    if not run.metrics.completed:
        errors = [record.last_error for record in run.records if record.last_error]
        cause = errors[-1] if errors else "raise --duration-s, or lower the load or --length-scale"
        raise CommandError(f"no request completed in the measured window: {cause}")
