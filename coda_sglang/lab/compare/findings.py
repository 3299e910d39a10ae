"""What a comparison found, in a verdict and two tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from coda_sglang.config import POLICY_NAME
from coda_sglang.lab.compare.result_file import ResultFile
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.plan.capacity import Goal, capacity_of
from coda_sglang.lab.report.spread import Spread, metric_spread
from coda_sglang.lab.summary import Summary, Table

# A smaller difference may be the machine's own drift between the two servers' runs.
LEAST_DIFFERENCE = 0.05
_RATES = {"output_tps": "Output tok/s", "slo_tps": "On time, tok/s"}
_MEASURED: dict[str, tuple[str, Callable[[float], str]]] = {
    "task_slo_share": ("Tasks on time", "{:.0%}".format),
    "task_slowdown_p90": ("p90 slowdown", "{:.1f}".format),
    "slo_share": ("Requests on time", "{:.0%}".format),
    "output_tps": ("Output tok/s", "{:.1f}".format),
    "ttft_max_s": ("Longest wait, s", "{:.0f}".format),
}


def summary_of(saved: ResultFile, stock: str) -> Summary:
    progress = saved.progress
    design, facts = progress.design, progress.facts
    assert design is not None and facts is not None

    def cell(timing: str, policy: str, load: int) -> list[Run]:
        place = timing, policy, load
        return [
            r for r in saved.runs if (r.labels.timing, r.labels.policy, r.load.sessions) == place
        ]

    cases = [(load, policy) for load in design.loads for policy in (stock, POLICY_NAME)]
    measured = Table(
        "Measured, with the lowest and the highest seed",
        ("Sessions", "Policy", *(heading for heading, _ in _MEASURED.values())),
        [(str(n), policy, *_measured(cell("measured", policy, n))) for n, policy in cases],
    )
    predicted = Table(
        f"Simulated from {progress.simulated_with}, with its error",
        ("Sessions", "Policy", *_RATES.values()),
        [
            (str(n), policy, *_predicted(simulated, cell("measured", policy, n)))
            for n, policy in cases
            if (simulated := cell("simulated", policy, n))
        ],
    )
    coda_carries, stock_carries = (
        _describe_capacity([run for load in design.loads for run in cell("measured", policy, load)])
        for policy in (POLICY_NAME, stock)
    )
    verdict = [
        f"Of the loads that were run, with {Goal()}, Coda carries {coda_carries}, "
        f"and {stock} carries {stock_carries}.",
        *(
            _difference_at(load, cell("measured", POLICY_NAME, load), cell("measured", stock, load))
            for load in design.loads
        ),
    ]
    if progress.faults:
        runs = "; ".join(progress.faults)
        verdict.insert(0, f"Coda counted faults, so its figures are unreliable, in: {runs}.")
    scaled = f" Lengths were scaled by {design.length_scale:.3g}." * (design.length_scale != 1)
    return Summary(
        headline=f"{facts.model} on {facts.tp_size} x {facts.device}",
        verdict=" ".join(verdict),
        tables=[table for table in (measured, predicted) if table.rows],
        notes=[
            progress.token_check or "",
            f"A worker's cache holds {facts.cache_tokens:,} tokens. A run took {design.run_s:.0f} "
            f"s, so no wait can be longer, and gaps were capped at {design.max_gap_s:g} s.{scaled}",
        ],
    )


def _measured(runs: Sequence[Run]) -> list[str]:
    cells = []
    for metric, (_, show) in _MEASURED.items():
        value = metric_spread(runs, metric)
        low, high = (show(value.low), show(value.high)) if value else ("", "")
        cells.append(show(value.mean) + f" ({low}-{high})" * (low != high) if value else "-")
    return cells


def _predicted(simulated: Sequence[Run], runs: Sequence[Run]) -> list[str]:
    pairs = ((_rate(simulated, metric).mean, _rate(runs, metric).mean) for metric in _RATES)
    return [f"{ours:.1f}" + (f" ({ours / real - 1:+.0%})" if real else "") for ours, real in pairs]


def _rate(runs: Sequence[Run], metric: str) -> Spread:
    return metric_spread(runs, metric) or Spread(0.0, 0.0, 0.0)


def _describe_capacity(runs: Sequence[Run]) -> str:
    found = capacity_of(runs[0].labels.policy, runs, Goal())
    sessions = f"{found.sessions} agent{'s' * (found.sessions != 1)}"
    return f"{sessions} (longest wait {found.ttft_max_s:.0f} s)" if found.sessions else "none"


def _difference_at(load: int, codas: Sequence[Run], stocks: Sequence[Run]) -> str:
    tasks, output = (
        [_rate(runs, metric).mean for runs in (codas, stocks)]
        for metric in ("task_slo_share", "output_tps")
    )
    times = f"{output[0] / output[1]:.2f} times the" if output[1] else f"{output[0]:.1f} tok/s of"
    return (
        f"At {load} sessions Coda had {tasks[0]:.0%} of tasks on time against {tasks[1]:.0%} "
        f"({_who_leads(codas, stocks, 'task_slo_share')}), "
        f"and {times} output ({_who_leads(codas, stocks, 'output_tps')})."
    )


def _who_leads(codas: Sequence[Run], stocks: Sequence[Run], metric: str) -> str:
    """Says whether Coda is ahead or behind. Each seed has its own sessions, so seeds are paired."""
    theirs = {run.workload.seed: getattr(run.metrics, metric) or 0 for run in stocks}
    pairs = [(getattr(run.metrics, metric) or 0, theirs[run.workload.seed]) for run in codas]
    if len(pairs) > 1 and all(ours > other * (1 + LEAST_DIFFERENCE) for ours, other in pairs):
        return "ahead on every seed"
    if len(pairs) > 1 and all(other > ours * (1 + LEAST_DIFFERENCE) for ours, other in pairs):
        return "behind on every seed"
    return "too close to call"
