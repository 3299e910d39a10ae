"""Prints results for a person to read."""

from collections import Counter
from collections.abc import Sequence

from rich.table import Table

from coda_sglang.commands.console import say, stdout
from coda_sglang.lab.load.records import RequestRecord
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.load.scenario import WorkloadOptions
from coda_sglang.lab.load.tasks import STALL_S
from coda_sglang.lab.load.workload import Selection
from coda_sglang.lab.summary import Summary
from coda_sglang.lab.traces.trace import Session

_LATENCIES = {"TTFT": "ttft", "Between tokens": "tbt", "End to end": "e2e", "Session": "session"}
_STATISTICS = ("mean", "p50", "p95", "p99", "max")
_ERRORS_SHOWN = 3


def print_selection(
    trace: str, selection: Selection, sessions: Sequence[Session], workload: WorkloadOptions
) -> None:
    say(
        f"Workload: {trace}; {selection.kept_sessions:,} of {selection.trace_sessions:,} sessions "
        f"kept ({selection.cut_sessions:,} cut short by --max-context), "
        f"{selection.dropped_sessions:,} dropped by --min-rounds"
    )
    print_sub_agents(sessions, workload)


def print_sub_agents(sessions: Sequence[Session], workload: WorkloadOptions) -> None:
    count = sum(session.is_sub_agent for session in sessions)
    if count and not workload.sub_agents:
        say(f"{count:,} sub-agents count as sessions; with --sub-agents, their parents start them.")
    elif workload.sub_agents and not count:
        say("The trace ties no sub-agent to a parent, so --sub-agents changes nothing.")


def print_summary(summary: Summary) -> None:
    for text in ("", *summary.notes):
        say(text)
    for title, headings, rows in summary.tables:
        say("")
        say(f"{title}:")
        table = Table(box=None, pad_edge=False, collapse_padding=True)
        for heading in headings:
            table.add_column(
                heading.replace(", ", ",\n"),
                justify="left" if heading == "Policy" else "right",
                overflow="fold",
                no_wrap=heading == "Policy",
            )
        for row in rows:
            table.add_row(*row)
        stdout.print(table)
    for text in filter(None, (summary.verdict, summary.command)):
        say("")
        say(text)


def print_run(run: Run) -> None:
    labels, metrics = run.labels, run.metrics
    say("")
    say(
        f"{labels.timing.capitalize()} over {run.window.length_s:.1f} s: "
        f"policy {labels.policy}, workload {labels.trace}"
    )
    if labels.interrupted:
        say("Interrupted: these figures cover the time until then.")
    if run.window.window_start_s < run.load.warmup_s:
        say("The run ended during its warm-up, so the warm-up is what was measured.")
    rows = {
        "Requests": f"{metrics.completed:,} completed, {metrics.failed:,} failed, "
        f"{metrics.unfinished:,} unfinished; {_percent(metrics.timed_out)} timed out",
        "Output throughput": f"{metrics.output_tps:,.1f} tokens/s, "
        f"{metrics.request_tps:,.2f} requests/s",
        "SLO throughput": f"{metrics.slo_tps:,.1f} tokens/s, "
        f"{_percent(metrics.slo_share)} of requests within the SLO",
        "Interactivity": f"{metrics.interactivity_p90 or 0:,.1f} tokens/s or more for 90% of "
        "requests, waiting included",
        "Tasks": f"{metrics.tasks:,} ended, {metrics.tasks_given_up:,} of them given up; "
        f"{_percent(metrics.task_slo_share)} within the SLO, "
        f"{_percent(metrics.task_stall_share)} with a wait over {STALL_S:g} s",
        "Slowdown": f"{_times(metrics.task_slowdown_p50)} a task's allowance at the median, "
        f"{_times(metrics.task_slowdown_p90)} at p90; "
        f"long tasks {_times(metrics.long_task_slowdown_p50)}",
        "Useful throughput": f"{metrics.useful_tps:,.1f} tokens/s",
        "Reuse": f"{_percent(metrics.reuse)}: device {_percent(metrics.reuse_device)}, "
        f"host {_percent(metrics.reuse_host)}, storage {_percent(metrics.reuse_storage)}",
        "Recomputed": f"{metrics.recomputed_tokens:,} tokens",
        "Decode concurrency": f"{metrics.decode_concurrency:.1f}",
    }
    for name, value in rows.items():
        say(f"{name:<20}{value}")
    say("")
    stdout.print(_latency_table(run))
    print_errors(run.records)


def print_errors(records: Sequence[RequestRecord]) -> None:
    errors = Counter(record.last_error for record in records if record.last_error)
    for message, count in errors.most_common(_ERRORS_SHOWN):
        say(f"Error in {count:,} of {len(records):,} requests sent: {message}")
    if len(errors) > _ERRORS_SHOWN:
        say(f"{len(errors) - _ERRORS_SHOWN:,} other error messages are in the --json records.")


def _latency_table(run: Run) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("Seconds", min_width=18)
    for statistic in _STATISTICS:
        table.add_column(statistic, justify="right")
    for title, name in _LATENCIES.items():
        values = [getattr(run.metrics, f"{name}_{statistic}_s") for statistic in _STATISTICS]
        table.add_row(title, *("-" if value is None else f"{value:.3f}" for value in values))
    return table


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.1f}x"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
