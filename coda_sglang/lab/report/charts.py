"""The figures that compare policies: throughput, latency, reuse and waits."""

from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from numpy.typing import NDArray

from coda_sglang.lab.load.metrics import ttft_s
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.report.canvas import (
    Chart,
    Palette,
    label,
    make_logarithmic,
    new_figure,
    to_svg,
)
from coda_sglang.lab.report.sections import Section
from coda_sglang.lab.report.spread import Spread, metric_spread, spread

_HEADLINES = {
    "slo_tps": "SLO throughput, tokens/s",
    "output_tps": "Output throughput, tokens/s",
    "ttft_max_s": "Longest wait, s",
}
_LATENCIES = {
    "ttft": "Time to first token, s",
    "tbt": "Time between tokens, s",
    "e2e": "End to end, s",
}
_TIERS = {"device": "#1b5e8c", "host": "#56b4e9", "storage": "#e69f00"}
_NOT_REUSED = "#dddddd"
_WAITS = {"ttft_p50_s": "Median wait, s", "ttft_max_s": "Longest wait, s"}
_LOG_FLOOR_S = 1e-4
_NAME_CHARS = 28
PERCENTILES = np.concatenate([[0.1, 1], np.arange(2, 95, 2), np.arange(95, 100.25, 0.5)])


def throughput(section: Section, palette: Palette) -> Chart:
    if len(section.loads) == 1:
        return _throughput_at_one_load(section, palette)
    figure, (panels,) = new_figure(1, 3, 3.2, width_ratios=(3, 2, 2))
    for axes, (metric, title) in zip(panels, _HEADLINES.items(), strict=True):
        for policy in section.policies:
            points = {
                load: metric_spread(section.cells.get((policy, load), ()), metric)
                for load in section.loads
            }
            _draw_line(axes, points, policy, palette)
        axes.set(title=title, xlabel=section.load_name.capitalize())
        axes.set_ylim(bottom=0)
        if section.loads == section.detailed_loads:
            axes.set_xticks(section.loads, [f"{load:g}" for load in section.loads])
    return Chart(
        "Throughput against load",
        "Lines are means over seeds, and bands run from the lowest seed to the highest. "
        "A policy can raise throughput by leaving sessions waiting, so read the panels together.",
        to_svg(figure, section.provenance, palette.legend(section.policies)),
    )


def _throughput_at_one_load(section: Section, palette: Palette) -> Chart:
    (load,) = section.loads
    figure, (panels,) = new_figure(1, 3, 0.6 + 0.36 * len(section.policies), sharey=True)
    for axes, (metric, title) in zip(panels, _HEADLINES.items(), strict=True):
        for row, (policy, runs) in enumerate(section.at(load).items()):
            if value := metric_spread(runs, metric):
                axes.barh(row, value.mean, 0.65, color=palette.color(policy), alpha=0.8)
                _draw_range(axes, row, value)
        axes.set_title(title)
        axes.set_xlim(left=0)
        _name_rows(axes, section.policies)
    return Chart(
        f"Throughput at {section.name_load(load)}",
        "Bars are means over seeds, and whiskers run from the lowest seed to the highest.",
        to_svg(figure, section.provenance, {}),
    )


def latency_percentiles(run: Run, latency: str) -> NDArray[np.float64] | None:
    """A latency at each of `PERCENTILES`, over the samples that the run's metrics describe."""
    start_s = run.window.window_start_s
    seen = [record for record in run.records if record.end_s >= start_s]
    if latency == "ttft":
        samples = [(wait_s, 1) for r in seen if (wait_s := ttft_s(r, start_s)) is not None]
    elif latency == "tbt":
        samples = [gap for record in seen for gap in record.token_gaps]
    else:
        samples = [(r.end_s - r.sent_s, 1) for r in seen if r.outcome == "completed"]
    if not samples:
        return None
    values = np.fromiter((value for value, _ in samples), np.float64, len(samples))
    counts = np.fromiter((count for _, count in samples), np.float64, len(samples))
    order = np.argsort(values)
    ranks = np.cumsum(counts[order])
    places = np.searchsorted(ranks[:-1] * 100, ranks[-1] * PERCENTILES)
    return np.asarray(values[order[places]])


def latency(section: Section, palette: Palette) -> Chart:
    loads = section.detailed_loads
    figure, rows = new_figure(len(loads), 3, 0.6 + 1.7 * len(loads), sharex="col", sharey=True)
    for load, panels in zip(loads, rows, strict=True):
        panels[0].set_ylabel(section.name_load(load))
        for axes, name in zip(panels, _LATENCIES, strict=True):
            axes.set(ylim=(0, 103), yticks=(0, 50, 100))
            axes.yaxis.set_major_formatter(ticker.PercentFormatter())
            for policy, runs in section.at(load).items():
                curves = [c for run in runs if (c := latency_percentiles(run, name)) is not None]
                if curves:
                    _draw_distribution(axes, np.maximum(curves, _LOG_FLOOR_S), policy, palette)
    for at, title in enumerate(_LATENCIES.values()):
        rows[0][at].set_title(title)
        make_logarithmic([panels[at] for panels in rows], "x")
    return Chart(
        "Latency distributions",
        "The share of requests, or of tokens in the middle column, at or under each latency. "
        "Lines are means over seeds and end at the maximum; bands span the seeds. A request still "
        "waiting at the end counts in the first column at its age, and not in the last.",
        to_svg(figure, section.provenance, palette.legend(section.policies)),
    )


def reuse(section: Section) -> Chart:
    loads, policies = section.detailed_loads, section.policies
    figure, (panels,) = new_figure(1, len(loads), 0.6 + 0.36 * len(policies), sharey=True)
    for axes, load in zip(panels, loads, strict=True):
        for policy, runs in section.at(load).items():
            row, left = policies.index(policy), 0.0
            if not (total := metric_spread(runs, "reuse")):
                continue
            axes.barh(row, 1, 0.65, color=_NOT_REUSED)
            for tier, color in _TIERS.items():
                if share := metric_spread(runs, f"reuse_{tier}"):
                    axes.barh(row, share.mean, 0.65, left=left, color=color)
                    left += share.mean
            _draw_range(axes, row, total)
        axes.set(title=section.name_load(load), xlim=(0, 1.02), xticks=(0, 0.5, 1))
        axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
        _name_rows(axes, policies)
    colors = _TIERS | {"not reused": _NOT_REUSED}
    legend: dict[str, Artist] = {name: Patch(color=color) for name, color in colors.items()}
    return Chart(
        "Reuse by tier",
        "Where the KV of completed requests' prompt tokens was found, as a mean over seeds. "
        "Whiskers span the seeds' total reuse.",
        to_svg(figure, section.provenance, legend),
    )


def waits_by_context(section: Section, palette: Palette) -> Chart:
    loads = section.detailed_loads
    limits = sorted({b.max_prompt_tokens for r in section.runs for b in r.metrics.ttft_by_context})
    figure, rows = new_figure(2, len(loads), 4.4, sharex=True, sharey="row")
    for panels, (statistic, title) in zip(rows, _WAITS.items(), strict=True):
        for axes, load in zip(panels, loads, strict=True):
            for policy, runs in section.at(load).items():
                points = {float(at): _wait(runs, top, statistic) for at, top in enumerate(limits)}
                _draw_line(axes, points, policy, palette)
            axes.set_xticks(range(len(limits)), [f"{limit // 1024}K" for limit in limits])
            if len(limits) * len(loads) > 24:
                axes.tick_params("x", labelrotation=90)
        panels[0].set_ylabel(title)
        make_logarithmic(panels, "y")
    for top, bottom, load in zip(rows[0], rows[1], loads, strict=True):
        top.set_title(section.name_load(load))
        bottom.set_xlabel("Prompt tokens, up to")
    return Chart(
        "Waits by context size",
        "Time to first token by prompt length. A line that climbs to the right is a policy that "
        "makes long contexts wait. Lines are means over seeds; bands span the seeds.",
        to_svg(figure, section.provenance, palette.legend(section.policies)),
    )


def _wait(runs: Sequence[Run], max_prompt_tokens: int, statistic: str) -> Spread | None:
    bands = [band for run in runs for band in run.metrics.ttft_by_context]
    waits_s = [getattr(b, statistic) for b in bands if b.max_prompt_tokens == max_prompt_tokens]
    return spread(max(wait_s, _LOG_FLOOR_S) for wait_s in waits_s if wait_s is not None)


def _draw_line(
    axes: Axes, points: dict[float, Spread | None], policy: str, palette: Palette
) -> None:
    known = {x: value for x, value in points.items() if value}
    if not known:
        return
    xs, color = list(known), palette.color(policy)
    lows, highs = [y.low for y in known.values()], [y.high for y in known.values()]
    axes.fill_between(xs, lows, highs, color=color, alpha=0.13, linewidth=0)
    # A band has no width at a single point, so each point also gets a vertical line.
    axes.vlines(xs, lows, highs, color=color, alpha=0.4, linewidth=1)
    axes.plot(xs, [y.mean for y in known.values()], color=color, marker=palette.marker(policy))


def _draw_distribution(
    axes: Axes, curves: NDArray[np.float64], policy: str, palette: Palette
) -> None:
    color, marker = palette.color(policy), palette.marker(policy)
    if len(curves) > 1:
        lows, highs = curves.min(axis=0), curves.max(axis=0)
        axes.fill_betweenx(PERCENTILES, lows, highs, color=color, alpha=0.13, linewidth=0)
    axes.plot(curves.mean(axis=0), PERCENTILES, color=color, marker=marker, markevery=[-1])


def _draw_range(axes: Axes, row: int, value: Spread) -> None:
    if value.high > value.low:
        axes.plot([value.low, value.high], [row, row], "|-", color="black", linewidth=1)


def _name_rows(axes: Axes, policies: Sequence[str]) -> None:
    axes.set_yticks(range(len(policies)), [label(policy, _NAME_CHARS) for policy in policies])
    axes.set_ylim(len(policies) - 0.5, -0.5)
    axes.yaxis.grid(False)
