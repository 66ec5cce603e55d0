"""Predicted against measured."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

from ipusim.accuracy.compare import Comparison
from ipusim.bench.plot import drawing

_BAND = 1.2  # shaded on either side of the diagonal


def plot(comparisons: Sequence[Comparison], path: str | os.PathLike[str]) -> None:
    """A panel for each kind and unit. Scored rows are filled, and context rows hollow."""
    panels: dict[tuple[str, str], list[tuple[float, float, bool]]] = {}
    for each in comparisons:
        if each.predicted and (value := each.row.value) and value > 0:
            panels.setdefault((each.row.kind, each.row.unit), []).append(
                (value, each.predicted, each.row.is_scored)
            )
    columns = max(min(len(panels), 5), 1)
    rows = max(math.ceil(len(panels) / columns), 1)
    with drawing(path, 2.9 * columns, 2.9 * rows) as figure:
        for number, ((kind, unit), points) in enumerate(sorted(panels.items()), 1):
            axes = figure.add_subplot(rows, columns, number, xscale="log", yscale="log")
            low, high = min(min(x[:2]) for x in points) / 2, max(max(x[:2]) for x in points) * 2
            axes.fill_between(
                [low, high], [low / _BAND, high / _BAND], [low * _BAND, high * _BAND], color="0.88"
            )
            measured, predicted, scored = zip(*points, strict=True)
            faces = ["C0" if counts else "none" for counts in scored]
            axes.scatter(measured, predicted, 14, facecolors=faces, edgecolors="C0", linewidths=0.7)
            axes.set(
                title=kind,
                xlabel=f"measured, {unit}",
                ylabel=f"predicted, {unit}",
                xlim=(low, high),
                ylim=(low, high),
            )
            axes.tick_params(which="minor", labelbottom=False, labelleft=False)
