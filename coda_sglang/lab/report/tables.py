"""The page's text: the table of results, and what a section ran on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coda_sglang.lab.load.results import Run
from coda_sglang.lab.report import wording
from coda_sglang.lab.report.sections import Section
from coda_sglang.lab.report.spread import metric_spread


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def _percent(share: float) -> str:
    # One starved request in thousands must not round to none, nor its complement to all.
    if 0 < share < 0.001:
        return f"{share * 100:.1g}"
    return f"{min(share, 0.999) * 100:.1f}" if share < 1 else "100"


def _count(value: float) -> str:
    return f"{value:,.1f}".removesuffix(".0")


@dataclass(frozen=True)
class Column:
    title: str
    unit: str
    metric: str
    show: Callable[[float], str]


COLUMNS = (
    Column("SLO throughput", "tokens/s", "slo_tps", _amount),
    Column("Output throughput", "tokens/s", "output_tps", _amount),
    Column("Longest wait", "s", "ttft_max_s", _amount),
    Column("Timed out", "% of requests", "timed_out", _percent),
    Column("Within SLO", "% of requests", "slo_share", _percent),
    Column("p90 interactivity", "tokens/s", "interactivity_p90", _amount),
    Column("Tasks within SLO", "% of tasks", "task_slo_share", _percent),
    Column("Tasks given up", "tasks", "tasks_given_up", _count),
    Column("Tasks stalled", "% of tasks", "task_stall_share", _percent),
    Column("Median slowdown", "x allowance", "task_slowdown_p50", _amount),
    Column("p90 slowdown", "x allowance", "task_slowdown_p90", _amount),
    Column("Long tasks' slowdown", "x allowance", "long_task_slowdown_p50", _amount),
    Column("Median wait", "s", "ttft_p50_s", _amount),
    Column("Failed", "requests", "failed", _count),
)


@dataclass(frozen=True)
class Row:
    policy: str
    seeds: list[int]
    cells: list[tuple[str, str]]
    """Each column's mean, and its range over seeds where they differ."""


@dataclass(frozen=True)
class Setting:
    name: str
    value: str
    differs: bool
    """Whether another section has a different value."""


def result_rows(section: Section) -> dict[float, list[Row]]:
    return {
        load: [
            Row(policy, [run.workload.seed for run in runs], [_cell(runs, c) for c in COLUMNS])
            for policy, runs in section.at(load).items()
        ]
        for load in section.loads
    }


def _cell(runs: Sequence[Run], column: Column) -> tuple[str, str]:
    value = metric_spread(runs, column.metric)
    if value is None:
        return "-", ""
    low, high = column.show(value.low), column.show(value.high)
    return column.show(value.mean), "" if low == high else f"{low}\N{EN DASH}{high}"


def describe_settings(section: Section, sections: Sequence[Section]) -> dict[str, list[Setting]]:
    described: dict[str, list[Setting]] = {}
    for topic, values in section.settings.items():
        others = [other.settings.get(topic, {}) for other in sections]
        for name, value in values.items():
            differs = any(other.get(name) != value for other in others)
            if differs or value is not None:
                setting = Setting(wording.label(name), wording.value(value), differs)
                described.setdefault(topic, []).append(setting)
        if not values:
            described[topic] = [Setting("", "not recorded", any(others))]
    return described
