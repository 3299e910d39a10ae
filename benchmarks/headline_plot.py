"""Draws the README's plot, for benchmarks/tables.py."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.nodes import Contest, average

# In the order of a `Contest`'s fields.
STYLES = {
    "shortest-prefill-first, with no cap": {"color": "#999999", "linestyle": "--"},
    "The best stock policy, with its best flags": {"color": "#d55e00", "marker": "s"},
    "Coda": {"color": "#0072b2", "marker": "o", "linewidth": 2.6},
}
# Each row of panels, with its metric and that metric's scale.
PANELS = {"Tasks on time, %": ("task_slo_share", 100), "Output tokens/s": ("output_tps", 1)}


def draw(contests: dict[str, list[Contest]]) -> None:
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    grid = figure.subplots(len(PANELS), len(contests), sharex="col", sharey="row")
    for (node, by_load), panels in zip(contests.items(), grid.T, strict=True):
        loads = [each.coda[0].load.sessions for each in by_load]
        for axes, (label, (metric, scale)) in zip(panels, PANELS.items(), strict=True):
            for side, (policy, style) in enumerate(STYLES.items()):
                values = [scale * average(each[side], metric) for each in by_load]
                axes.plot(loads, values, label=policy, **style)
            axes.set(xlabel="Agents", ylabel=label, xscale="log")
            axes.set_xticks(loads, map(str, loads), fontsize=8, rotation="vertical")
            axes.minorticks_off()
            axes.spines[["top", "right"]].set_visible(False)
            axes.label_outer()
        panels[0].set_title(node.replace("`", ""))
    for axes in grid[:, 0]:
        axes.set_ylim(bottom=0)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle("Simulated: Claude Code sessions, means of three seeds", fontsize=10)
    figure.savefig(Path(__file__).parents[1] / "docs/headline.png", dpi=90)
