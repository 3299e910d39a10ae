"""What a comparison found, in a verdict and two tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from coda_sglang.bench.results import Run
from coda_sglang.bench.summary import Summary, Table
from coda_sglang.compare.record import Record
from coda_sglang.config import POLICY_NAME
from coda_sglang.report.spread import Spread, metric_spread

# A smaller difference may be the machine's own drift between the two servers' runs.
_LEAST_DIFFERENCE = 0.05
_RATES = {"output_tps": "output", "slo_tps": "output on time"}
_MEASURED: dict[str, tuple[str, Callable[[float], str]]] = {
    "output_tps": ("Output tok/s", "{:.1f}".format),
    "slo_tps": ("On time, tok/s", "{:.1f}".format),
    "slo_share": ("On time", "{:.0%}".format),
    "ttft_max_s": ("Longest wait, s", "{:.0f}".format),
}


def summary_of(record: Record, stock: str) -> Summary:
    progress = record.progress
    design, facts = progress.design, progress.facts
    assert design is not None and facts is not None

    def cell(timing: str, policy: str, load: int) -> list[Run]:
        place = timing, policy, load
        return [
            r for r in record.runs if (r.labels.timing, r.labels.policy, r.load.sessions) == place
        ]

    cases = [(load, policy) for load in design.loads for policy in (stock, POLICY_NAME)]
    measured = Table(
        "Measured, with the lowest and the highest seed",
        ("Sessions", "Policy", *(heading for heading, _ in _MEASURED.values())),
        [(str(n), policy, *_measured(cell("measured", policy, n))) for n, policy in cases],
    )
    predicted = Table(
        f"Simulated from {progress.simulated_with}, with its error",
        ("Sessions", "Policy", *(_MEASURED[metric][0] for metric in _RATES)),
        [
            (str(n), policy, *_predicted(twins, cell("measured", policy, n)))
            for n, policy in cases
            if (twins := cell("simulated", policy, n))
        ],
    )
    verdict = [
        _verdict(load, stock, cell("measured", POLICY_NAME, load), cell("measured", stock, load))
        for load in design.loads
    ]
    if progress.faults:
        runs = "; ".join(progress.faults)
        verdict.insert(0, f"Coda counted faults, so these figures are not its own, in: {runs}.")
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


def _predicted(twins: Sequence[Run], runs: Sequence[Run]) -> list[str]:
    pairs = ((_rate(twins, metric).mean, _rate(runs, metric).mean) for metric in _RATES)
    return [f"{ours:.1f}" + (f" ({ours / real - 1:+.0%})" if real else "") for ours, real in pairs]


def _rate(runs: Sequence[Run], metric: str) -> Spread:
    return metric_spread(runs, metric) or Spread(0.0, 0.0, 0.0)


def _verdict(load: int, stock: str, codas: Sequence[Run], stocks: Sequence[Run]) -> str:
    """A seed fixes the sessions, so the two policies are compared seed by seed."""
    theirs, findings = {run.workload.seed: run for run in stocks}, []
    for metric, name in _RATES.items():
        rates = [
            (getattr(run.metrics, metric), getattr(theirs[run.workload.seed].metrics, metric))
            for run in codas
        ]
        is_ahead = all(ours > other * (1 + _LEAST_DIFFERENCE) for ours, other in rates)
        is_behind = all(other > ours * (1 + _LEAST_DIFFERENCE) for ours, other in rates)
        coda, base = _rate(codas, metric).mean, _rate(stocks, metric).mean
        figure = f"{coda / base:.2f} times the {name}" if base else f"{coda:.1f} tok/s of {name}"
        standing = "ahead" if is_ahead else "behind"
        is_clear = len(rates) > 1 and (is_ahead or is_behind)
        findings.append(
            f"{figure} ({f'{standing} on every seed' if is_clear else 'too close to call'})"
        )
    return f"At {load} sessions, against {stock}, Coda had {' and '.join(findings)}."
