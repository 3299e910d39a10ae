"""Draws the README's plot from the table in docs/benchmarks.md, so that the two cannot differ.

python benchmarks/headline_plot.py
"""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
HEADING = "### claude-code"
STYLES = {
    "coda": {"color": "#0072b2", "marker": "o", "linewidth": 2.6},
    "shortest-prefill-first": {"color": "#d55e00", "marker": "s"},
    "lpm": {"color": "#009e73", "marker": "^"},
    "fcfs": {"color": "#666666", "marker": "D"},
}
# Each panel's title, and its column in the table.
PANELS = {"Tokens/s within the SLO": 2, "Output tokens/s": 3, "Longest wait, s": 5}


def read_rows() -> list[list[str]]:
    section = (DOCS / "benchmarks.md").read_text().split(HEADING)[1].split("\n#")[0]
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip(" *`").replace(",", "") for cell in line] for line in lines[2:]]


def main() -> None:
    rows, figure = read_rows(), Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (title, column) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for policy, style in STYLES.items():
            points = [(int(row[0]), float(row[column])) for row in rows if row[1] == policy]
            axes.plot(*zip(*points, strict=True), label=policy, **style)
        axes.set(title=title, xlabel="Live sessions", xticks=[x for x, _ in points], ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.suptitle("Simulated: Qwen3-30B-A3B on an A100, Claude Code sessions", fontsize=10)
    figure.savefig(DOCS / "headline.png", dpi=110)


if __name__ == "__main__":
    main()
