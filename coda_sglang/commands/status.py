"""`coda status`: what a server is doing, for a person to read."""

from collections.abc import Callable
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from rich.table import Table

from coda_sglang.commands.console import printable, say, stdout
from coda_sglang.commands.endpoint import Endpoint, Status
from coda_sglang.commands.losses import CAUSES, largest_loss
from coda_sglang.commands.servers import ApiKey, Urls, ask_each, worker_name
from coda_sglang.config import LIVE_SETTINGS

Worker = dict[str, Any]


def _counts(counts: dict[str, Any]) -> str:
    return ", ".join(f"{name} {count:,.0f}" for name, count in counts.items() if count) or "none"


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" + (f" ({part / whole:.0%})" if whole else "")


def _on_time(worker: Worker, key: str) -> str:
    on_time = worker[key]
    return _share(on_time, on_time + worker[key.replace("on_time", "late")])


_ROWS: dict[str, Callable[[Worker], str]] = {
    "Running, waiting": lambda w: f"{w['running']}, {w['waiting']}",
    "Tasks on time": lambda w: _on_time(w, "tasks_on_time"),
    "On time": lambda w: _on_time(w, "on_time"),
    "On time while off": lambda w: _on_time(w, "on_time_while_off"),
    "Oldest wait": lambda w: f"{w['oldest_wait_ms'] / 1e3:.1f} s",
    "Load": lambda w: f"{w['load']:.2f}" + " (overloaded)" * w["overloaded"],
    "Demand, in workers": lambda w: f"{w['demand']:.2f}",
    "Parked now": lambda w: f"{w['parked']}, the oldest for {w['longest_parked_ms'] / 1e3:.0f} s",
    "A new task's wait": lambda w: f"about {w['expected_wait_ms'] / 1e3:,.0f} s",
    "Aborted while parked": lambda w: _share(w["parked_aborts"], w["parked_total"]),
    "Refused": lambda w: _counts(w["refused"]),
    "Admitted overdue": lambda w: _share(w["admitted_overdue"], w["admitted"]),
    "Continuations": lambda w: _share(w["continuations"], w["arrivals"]),
    "Broken prefixes": lambda w: _share(w["broken_prefixes"], w["arrivals"]),
    "Prompt tokens": lambda w: _counts(
        {tier: w[f"{tier}_tokens"] for tier in ("device", "host", "storage", "prefill")}
    ),
    "Computed again": lambda w: f"{w['recomputed_tokens']:,} tokens",
    "Because they were": lambda w: _counts({CAUSES[c]: n for c, n in w["lost_tokens"].items()}),
    "Sessions away": lambda w: _counts(w["idle_sessions"]),
    "Reclaimed": lambda w: _counts(w["reclaims"]),
    "Attention paths": lambda w: _counts({p: w[f"{p}_iterations"] for p in ("cohort", "balanced")}),
    "One launch, because": lambda w: _counts(w["single_iterations"]),
    "Faults": lambda w: _counts(w["faults"]),
}
_MEANS = {
    "Mean admission wait": "coda_admission_wait_seconds",
    "Mean predicted cost": "coda_predicted_cost_seconds",
    "Mean decision time": "coda_decision_seconds",
}


def print_settings(settings: dict[str, Any]) -> None:
    say(f"Coda is {'enabled' if settings['enabled'] else 'disabled'}.")
    say(" ".join(f"{name}={settings[name]}" for name in LIVE_SETTINGS[1:]))


def status(url: Urls = None, api_key: ApiKey = None) -> None:
    """Show what Coda is doing on live servers."""
    ask_each(url, api_key, _ask, lambda answer: _print_status(*answer))


def _ask(server: Endpoint) -> tuple[Status, list[Any]]:
    """The status, and Coda's metric samples. There are no samples without --enable-metrics."""
    report, (_, body) = server.status(), server.send("/metrics")
    lines = (
        line for line in body.decode(errors="replace").splitlines() if line.startswith("coda_")
    )
    families = text_string_to_metric_families("\n".join(lines))
    return report, [sample for family in families for sample in family.samples]


def _print_status(report: Status, samples: list[Any]) -> None:
    print_settings(report.settings)
    say(f"{'version':<11}{report.version}")
    for name, feature in report.features.items():
        on = f"on, but {feature['limitation']}" if feature.get("limitation") else "on"
        say(f"{name:<11}{on if feature['enabled'] else 'off: ' + feature['reason']}")
    say("")
    names = (worker_name(worker).capitalize() for worker in report.workers)
    table = Table("", *names, box=None, pad_edge=False)
    for title, cell in _ROWS.items():
        table.add_row(title, *(printable(cell(worker)) for worker in report.workers))
    for title, name in _MEANS.items() if samples else ():
        table.add_row(title, *(_mean(samples, name, worker) for worker in report.workers))
    stdout.print(table)
    if not samples:
        say("Waits, costs, decision times and routing need a server with --enable-metrics.")
    elif any("routing_decisions" in s.name for s in samples):
        routed = {s.labels["reason"]: s.value for s in samples if "routing_decisions" in s.name}
        say(f"Routed by: {_counts(routed)}")
    if loss := largest_loss(report):
        say("")
        say(loss)


def _mean(samples: list[Any], name: str, worker: Worker) -> str:
    label = "replica" if "replica" in worker else "dp_rank"
    own = {s.name: s.value for s in samples if s.labels.get(label) == str(worker[label])}
    count = own.get(f"{name}_count")
    return f"{1e3 * own[f'{name}_sum'] / count:,.2f} ms" if count else "-"
