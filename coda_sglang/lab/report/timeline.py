"""Each session's waits and replies over one run, for each policy."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from coda_sglang.lab.load.records import RequestRecord
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.report.canvas import Chart, label, new_figure, to_svg
from coda_sglang.lab.report.sections import Section

_IDLE, _WAITING, _DECODING = "in a tool or with a person", "waiting for a first token", "decoding"
_COLORS = {_IDLE: "#dddddd", _WAITING: "#e8853d", _DECODING: "#0072b2"}
_MINUTES_FROM_S = 600
_HALF_HEIGHT = 0.4


def timeline(section: Section) -> Chart:
    load = section.loads[-1]
    by_policy = section.at(load)
    # A seed gives every policy the same sessions, so show the seed that most policies have.
    seeds = Counter(seed for runs in by_policy.values() for seed in {r.workload.seed for r in runs})
    seed = min(seeds, key=lambda each: (-seeds[each], each))
    shown = {
        policy: next((run for run in runs if run.workload.seed == seed), runs[0])
        for policy, runs in by_policy.items()
    }
    end_s = max(run.window.window_end_s for run in shown.values())
    unit, unit_s = ("Minutes", 60) if end_s >= _MINUTES_FROM_S else ("Seconds", 1)
    lanes = {policy: assign_lanes(run.records) for policy, run in shown.items()}
    height = max(max(each.values(), default=0) + 1 for each in lanes.values())
    panel_inches = 0.3 + min(max(0.045 * height, 0.7), 2.2)
    figure, rows = new_figure(len(shown), 1, 0.4 + panel_inches * len(shown), sharex=True)
    for (axes,), (policy, run) in zip(rows, shown.items(), strict=True):
        _draw_run(axes, run, lanes[policy], unit_s)
        axes.set_title(f"{label(policy)}, seed {run.workload.seed}", loc="left")
        axes.set(xlim=(0, end_s / unit_s or 1), ylim=(height, -1), yticks=(), ylabel="Sessions")
        axes.grid(False)
    rows[-1][0].set_xlabel(f"{unit} from the start of the run")
    legend: dict[str, Artist] = {name: Patch(color=color) for name, color in _COLORS.items()}
    legend["session starts"] = Line2D([], [], color="black", marker="|", linestyle="none")
    legend["warm-up ends"] = Line2D([], [], color="black", linestyle="--", linewidth=1)
    return Chart(
        f"Session timeline at {section.name_load(load)}",
        "One run of each policy. A row holds one session at a time, so a long orange bar is a "
        "session that is not being served.",
        to_svg(figure, section.provenance, legend),
    )


def assign_lanes(records: Sequence[RequestRecord]) -> dict[int, int]:
    """Returns each session's row in the plot, reusing the rows of sessions that have ended."""
    lanes: dict[int, int] = {}
    busy_until: list[tuple[float, int]] = []
    for session, (start_s, end_s) in _session_spans(records).items():
        has_free = busy_until and busy_until[0][0] <= start_s
        lanes[session] = heapq.heappop(busy_until)[1] if has_free else len(busy_until)
        heapq.heappush(busy_until, (end_s, lanes[session]))
    return lanes


def _session_spans(records: Sequence[RequestRecord]) -> dict[int, tuple[float, float]]:
    """Returns each session's start and end, sorted by start. An unfinished one ends at infinity."""
    spans: dict[int, tuple[float, float]] = {}
    for record in sorted(records, key=lambda record: record.sent_s):
        start_s = spans[record.session][0] if record.session in spans else record.sent_s
        ended = record.last_round or record.outcome == "failed"
        spans[record.session] = (start_s, record.end_s if ended else np.inf)
    return spans


def _draw_run(axes: Axes, run: Run, lanes: dict[int, int], unit_s: int) -> None:
    bars = defaultdict(list)
    for session, (start_s, end_s) in _session_spans(run.records).items():
        bars[_IDLE].append((lanes[session], start_s, min(end_s, run.window.window_end_s)))
    starts = [(start_s / unit_s, lane) for lane, start_s, _ in bars[_IDLE]]
    for record in run.records:
        lane, first_token_s = lanes[record.session], record.first_token_s
        if first_token_s is None:
            bars[_WAITING].append((lane, record.sent_s, record.end_s))
        else:
            bars[_WAITING].append((lane, record.sent_s, first_token_s))
            bars[_DECODING].append((lane, first_token_s, record.end_s))
    for state, color in _COLORS.items():
        middle, left, right = (np.reshape(bars[state], (-1, 3)) / (1, unit_s, unit_s)).T
        top, bottom = middle - _HALF_HEIGHT, middle + _HALF_HEIGHT
        corners = np.transpose(
            [(left, top), (right, top), (right, bottom), (left, bottom)], (2, 0, 1)
        )
        # The bars are rasterized, so that the page does not grow with the number of requests.
        shapes = PolyCollection(list(corners), facecolors=color, linewidths=0, rasterized=True)
        axes.add_collection(shapes, autolim=False)
    if starts:
        xs, middles = np.transpose(starts)
        axes.vlines(xs, middles - 0.5, middles + 0.5, color="black", linewidth=1, rasterized=True)
    if run.window.window_start_s:
        axes.axvline(run.window.window_start_s / unit_s, color="black", linestyle="--", linewidth=1)
