"""Plots, written to files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ipusim.bench.result import Result
from ipusim.errors import Error
from ipusim.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")


def check_plot_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in _FORMATS:
        raise Error(f"cannot plot to {path}: the name must end in one of {', '.join(_FORMATS)}")


@contextmanager
def drawing(path: str | os.PathLike[str], width: float, height: float) -> Iterator[Figure]:
    """Sizes are in inches. Labels may come from users' files, so none is read as mathematics."""
    check_plot_path(path)
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    yield figure
    for axes in figure.axes:
        for label in (axes.title, axes.xaxis.label, axes.yaxis.label):
            label.set_parse_math(False)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=90)


def plot(results: Mapping[str, Result], title: str, path: str | os.PathLike[str]) -> None:
    """For each labelled result, a bar of its cycles by phase, and its share of peak."""
    labels: Sequence[str] = list(results)
    with drawing(path, 10, 1.6 + 0.3 * min(len(labels), 100)) as figure:
        cycles, shares = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
        starts = [0] * len(labels)
        for number, phase in enumerate(next(iter(results.values())).cycles._fields):
            if any(widths := [each.cycles[number] for each in results.values()]):
                cycles.barh(labels, widths, left=starts, label=phase, color=f"C{number}")
                starts = [start + width for start, width in zip(starts, widths, strict=True)]
        cycles.set(title=title, xlabel="cycles", xlim=(0, 1.03 * max(*starts, 1)))
        cycles.invert_yaxis()
        cycles.legend()
        shares.barh(labels, [100 * each.share_of_peak for each in results.values()], color="0.5")
        shares.set(xlabel="share of peak, %", xlim=(0, 100))
