"""What all figures share: the style, axes, legend, provenance stamp and export to SVG."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from matplotlib import style, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

WIDTH_INCHES = 11.5
_LEGEND_ROW_CHARS = 150
_MAX_LABEL_CHARS = 120
_LOG_MARGIN = 1.4
# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#222222", "#56b4e9")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # A dollar sign in a policy's name is only a dollar sign.
    "svg.fonttype": "none",
    "svg.hashsalt": "coda",  # The same runs give the same bytes.
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: str


class Palette:
    """Gives a policy the same colour and marker all over the page."""

    def __init__(self, policies: Sequence[str]) -> None:
        self._places = {name: at for at, name in enumerate(dict.fromkeys(policies))}

    def color(self, policy: str) -> str:
        return _COLORS[self._places[policy] % len(_COLORS)]

    def marker(self, policy: str) -> str:
        return _MARKERS[self._places[policy] % len(_MARKERS)]

    def legend(self, policies: Sequence[str]) -> dict[str, Artist]:
        return {
            name: Line2D([], [], color=self.color(name), marker=self.marker(name))
            for name in policies
        }


@contextmanager
def report_style() -> Iterator[None]:
    """Applies the report's style to the figures made inside, whatever the user's matplotlibrc."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def new_figure(
    rows: int, columns: int, panels_inches: float, **sharing: Any
) -> tuple[Figure, list[list[Axes]]]:
    figure = Figure(figsize=(WIDTH_INCHES, panels_inches), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing).tolist()


def printable(text: str) -> str:
    """Spells out control characters, which neither SVG nor HTML may hold."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def label(text: str, width: int = _MAX_LABEL_CHARS) -> str:
    """A name from a result file, cut and wrapped to fit a figure."""
    text = printable(text)
    if len(text) > _MAX_LABEL_CHARS:
        text = text[: _MAX_LABEL_CHARS - 1] + "…"
    return textwrap.fill(text.replace(":", ": ", 1) if len(text) > width else text, width)


def make_logarithmic(panels: Sequence[Axes], name: Literal["x", "y"]) -> None:
    """Call this after drawing, on panels that share the axis."""
    spans = [getattr(axes.dataLim, f"interval{name}") for axes in panels]
    ends = [end for span in spans for end in span if 0 < end < math.inf] or [1.0]
    # The margin keeps an axis with one value readable, which autoscaling does not.
    low, high = min(ends) / _LOG_MARGIN, max(ends) * _LOG_MARGIN
    panels[0].set(**{f"{name}lim": (low, high), f"{name}scale": "log"})
    axis = panels[0].xaxis if name == "x" else panels[0].yaxis
    steps = (1,) if high > 100 * low else (1, 2, 5) if high > 10 * low else None
    axis.set_major_locator(ticker.LogLocator(subs=steps) if steps else ticker.MaxNLocator(5))
    # Matplotlib's own labels for a log axis are mathtext, which is off.
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_locator(ticker.NullLocator())


def to_svg(figure: Figure, provenance: str, legend: dict[str, Artist]) -> str:
    """Returns the figure as SVG. The provenance is drawn in, so that a copied figure keeps it."""
    figure.suptitle(provenance, x=0.004, ha="left", fontsize=9, weight="bold", color="#555555")
    names = [label(name) for name in legend]
    rows = 0
    if names:
        fit_on_one_row = sum(len(name) + 8 for name in names) <= _LEGEND_ROW_CHARS
        widest = max(map(len, names)) + 8
        columns = len(names) if fit_on_one_row else max(1, _LEGEND_ROW_CHARS // widest)
        rows = -(-len(names) // columns)
        figure.legend(legend.values(), names, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.4 + 0.2 * rows)
    buffer = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", dpi=150, metadata=metadata)
    svg = buffer.getvalue()
    # Each figure numbers its groups from 1, and ids must not repeat within a page.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
