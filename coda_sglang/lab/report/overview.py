"""What a report opens with: each section's name, the verdict, and all sections in one plot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.lines import Line2D

from coda_sglang.lab.plan.capacity import Capacity, Goal, capacity_of
from coda_sglang.lab.plan.verdict import verdict
from coda_sglang.lab.report import wording
from coda_sglang.lab.report.canvas import Chart, Palette, new_figure, to_svg
from coda_sglang.lab.report.sections import Section
from coda_sglang.lab.report.spread import metric_spread

_TIERS = ("host_tokens", "storage_tokens")
_DASHES: tuple[Any, ...] = ("-", "--", ":", "-.")


def name_of(section: Section, sections: Sequence[Section]) -> str:
    """Names a section by the settings in which it differs from the others."""
    return ", ".join(
        f"{wording.label(name)} {wording.value(value)}"
        for topic, values in section.settings.items()
        for name, value in values.items()
        if topic != "Trace"
        and name != "trace"
        and any(other.settings.get(topic, {}).get(name) != value for other in sections)
    )


def hardware_of(sections: Sequence[Section]) -> str:
    """Names the models and their devices, as far as the runs record them."""
    names = []
    for system in (section.settings["System"] for section in sections):
        device = system.get("gpu") or system.get("device")
        where = f" on {system.get('tp_size', 1)} x {device}" if device else ""
        names += [f"{system['model']}{where}"] if "model" in system else []
    return "; ".join(dict.fromkeys(names))


def _closed_loops(sections: Sequence[Section]) -> list[Section]:
    def tiers(section: Section) -> list[int]:
        sizes = map(section.settings["System"].get, _TIERS)
        return [size if isinstance(size, int) else 0 for size in sizes]

    return sorted((s for s in sections if s.load_name == "live sessions"), key=tiers)


def verdicts(sections: Sequence[Section], goal: Goal) -> list[str]:
    """Returns a verdict for each set of sections that differ only in host and storage sizes."""
    groups: dict[str, dict[str, list[Capacity]]] = {}
    for section in _closed_loops(sections):
        system = {k: v for k, v in section.settings["System"].items() if k not in _TIERS}
        choices = groups.setdefault(repr(section.settings | {"System": system}), {})
        choices[name_of(section, sections)] = [
            capacity_of(policy, section.runs_of(policy), goal) for policy in section.policies
        ]
    return [verdict(choices) for choices in groups.values()]


def on_time_chart(sections: Sequence[Section], goal: Goal, palette: Palette) -> Chart | None:
    if not (shown := _closed_loops(sections)):
        return None
    metric = "task_slo_share" if goal.of == "tasks" else "slo_share"
    title = f"{goal.of.capitalize()} on time"
    figure, ((axes,),) = new_figure(1, 1, 3.8)
    legend = palette.legend(list(dict.fromkeys(p for s in shown for p in s.policies)))
    for number, section in enumerate(shown):
        dashes = _DASHES[number % len(_DASHES)]
        for policy in section.policies:
            shares = {
                load: share.mean
                for load in section.loads
                if (share := metric_spread(section.cells.get((policy, load), ()), metric))
            }
            color, marker = palette.color(policy), palette.marker(policy)
            axes.plot(list(shares), list(shares.values()), marker + dashes, color=color)
        if len(shown) > 1:
            name = name_of(section, sections) or section.runs[0].labels.trace
            legend[name] = Line2D([], [], color="#555555", linestyle=dashes)
    axes.axhline(goal.on_time, color="#888888", linewidth=0.8)
    axes.set(xlabel="Live sessions", ylabel=title)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return Chart(
        f"{title} against sessions",
        "Means over seeds. The horizontal line is the target. A load above it may have long waits.",
        to_svg(figure, " / ".join(dict.fromkeys(s.provenance for s in shown)), legend),
    )
