"""Draws the README's plot from the tables in docs/benchmarks.md, so that the two cannot differ.

python benchmarks/headline_plot.py
"""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = "A100, no storage", "A100, storage", "H100, no storage", "H100, storage"
STYLES = {
    "coda": {"color": "#0072b2", "marker": "o", "linewidth": 2.6},
    "shortest-prefill-first": {"color": "#d55e00", "marker": "s"},
    "lpm": {"color": "#009e73", "marker": "^"},
    "fcfs": {"color": "#666666", "marker": "D"},
}
# Each row of panels, and its column in the tables.
PANELS = {
    "Tokens/s on time": 2,
    "Output tokens/s": 3,
    "Requests on time, %": 4,
    "Longest wait, s": 6,
}


def read_rows(heading: str) -> list[list[str]]:
    section = (DOCS / "benchmarks.md").read_text().split(f"### {heading}\n")[1].split("\n#")[0]
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip(" *`%").replace(",", "") for cell in line] for line in lines[2:]]


def main() -> None:
    figure = Figure(figsize=(10, 8), layout="constrained")
    grid = figure.subplots(len(PANELS), len(SECTIONS), sharex="col", sharey="row")
    for heading, panels in zip(SECTIONS, grid.T, strict=True):
        rows = read_rows(heading)
        for axes, (label, column) in zip(panels, PANELS.items(), strict=True):
            for policy, style in STYLES.items():
                points = [(int(row[0]), float(row[column])) for row in rows if row[1] == policy]
                axes.plot(*zip(*points, strict=True), label=policy, **style)
            axes.set(xlabel="Live sessions", ylabel=label, xticks=[x for x, _ in points])
            axes.spines[["top", "right"]].set_visible(False)
            axes.label_outer()
        panels[0].set_title(heading)
    for axes in grid[:-1, 0]:
        axes.set_ylim(bottom=0)
    grid[-1, 0].set_yscale("log")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.suptitle("Simulated: Qwen3-30B-A3B, Claude Code sessions", fontsize=10)
    figure.savefig(DOCS / "headline.png", dpi=90)


if __name__ == "__main__":
    main()
