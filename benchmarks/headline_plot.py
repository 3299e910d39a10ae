"""Draws the README's plot from a table in docs/benchmarks.md, so that the two cannot differ.

python benchmarks/headline_plot.py
"""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
STYLES = {
    "Coda": {"color": "#0072b2", "marker": "o", "linewidth": 2.6},
    "The best stock policy, with its best flags": {"color": "#d55e00", "marker": "s"},
}
# Each row of panels, and its column in the table.
PANELS = {
    "Output tokens/s": 3,
    "Tasks on time, %": 4,
    "Tasks stalled, %": 5,
    "Longest wait, s": 9,
}


def read_rows() -> list[list[str]]:
    table = (DOCS / "benchmarks.md").read_text().split("<!-- table: nodes -->\n")[1]
    lines = [line.strip("|").split("|") for line in table.split("\n\n")[0].splitlines()]
    return [[cell.strip(" *`%").replace(",", "") for cell in line] for line in lines[2:]]


def main() -> None:
    figure, rows = Figure(figsize=(10, 8), layout="constrained"), read_rows()
    nodes = list(dict.fromkeys(row[0] for row in rows))
    grid = figure.subplots(len(PANELS), len(nodes), sharex="col", sharey="row")
    for node, panels in zip(nodes, grid.T, strict=True):
        for axes, (label, column) in zip(panels, PANELS.items(), strict=True):
            for policy, style in STYLES.items():
                own = (r for r in rows if r[0] == node and ("coda" in r[2]) == (policy == "Coda"))
                points = [(int(row[1]), float(row[column])) for row in own]
                axes.plot(*zip(*points, strict=True), label=policy, **style)
            axes.set(xlabel="Live sessions", ylabel=label, xscale="log")
            axes.set_xticks(loads := [x for x, _ in points], map(str, loads))
            axes.minorticks_off()
            axes.spines[["top", "right"]].set_visible(False)
            axes.label_outer()
        panels[0].set_title(node)
    for axes in grid[:, 0]:
        axes.set_ylim(bottom=0)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.suptitle("Simulated: Claude Code sessions, no storage, one seed", fontsize=10)
    figure.savefig(DOCS / "headline.png", dpi=90)


if __name__ == "__main__":
    main()
