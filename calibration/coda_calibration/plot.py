"""Plots predicted against measured values for the validation set."""

from __future__ import annotations

import io
import math

from matplotlib.figure import Figure

from coda_calibration.validate import Calibration

_COLUMNS = 3


def validation_png(calibration: Calibration) -> bytes:
    rows = math.ceil(len(calibration.comparisons) / _COLUMNS)
    figure = Figure(figsize=(3.6 * _COLUMNS, 3.4 * rows + 0.6), layout="constrained")
    binding = calibration.profile.binding
    title = f"Validation set, measured on {binding.device}\n{binding.model}"
    figure.suptitle(title, fontsize=10, parse_math=False)
    for index, comparison in enumerate(calibration.comparisons, start=1):
        axes = figure.add_subplot(rows, _COLUMNS, index)
        unit, factor = ("%", 100) if comparison.is_gain else ("ms", 1)
        measured = [real * factor for real, _ in comparison.pairs]
        predicted = [prediction * factor for _, prediction in comparison.pairs]
        ends = min(*measured, *predicted), max(*measured, *predicted)
        axes.plot(ends, ends, color="0.6", linewidth=1)
        axes.scatter(measured, predicted, s=14)
        if not comparison.is_gain and ends[1] > 30 * ends[0]:
            axes.set(xscale="log", yscale="log")
            axes.minorticks_off()
        axes.set(title=comparison.name, xlabel=f"measured, {unit}", ylabel=f"predicted, {unit}")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
