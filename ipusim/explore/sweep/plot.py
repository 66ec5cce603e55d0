"""Draw a sweep: time, throughput and memory against the name that has the most values."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipusim.errors import Error
from ipusim.explore.sweep.grid import Axis, Grid, Label, Point, text
from ipusim.explore.sweep.point import Result
from ipusim.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SOFTWARE = "ipusim sweep"
_HEAD_BYTES = 256  # of a PNG file, within which it names its software
_STYLES = [{"marker": marker, "color": f"C{colour}"} for marker in "os^" for colour in range(10)]
_LIMIT: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 1}
_MARGIN: dict[str, Any] = {"color": "0.9", "linewidth": 0, "zorder": 0}
_HOLLOW: dict[str, Any] = {"linestyle": "none", "markerfacecolor": "white"}
_MOST_TICKS = 16
_LOG_RANGE = 8  # the ratio of largest to smallest from which x is logarithmic; for y, its square


def plot_path(table: Path) -> Path:
    path = table.with_name(f"{table.name.removesuffix('.csv')}.png")
    try:
        with path.open("rb") as file:
            if _SOFTWARE.encode() not in file.read(_HEAD_BYTES):
                raise Error(f"the plot would replace {path}, which no sweep drew; write to another file")
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    return path


def save_plot(path: Path, title: str, grid: Grid, results: Mapping[Point, Result]) -> None:
    import matplotlib

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about letters that the font lacks
        with replacing(path) as scratch:
            draw(title, grid, results).savefig(scratch, dpi=130, metadata={"Software": _SOFTWARE})


def draw(title: str, grid: Grid, results: Mapping[Point, Result]) -> Figure:
    from matplotlib.figure import Figure

    across = max(range(len(grid.axes)), key=lambda index: len(grid.axes[index].values))
    axis = grid.axes[across]
    if worked := {point[across] for point, result in results.items() if not result.error}:
        axis = replace(axis, values={label: x for label, x in axis.values.items() if label in worked})
    others = [(i, each.name) for i, each in enumerate(grid.axes) if i != across and len(each.values) > 1]
    series: dict[str, dict[Label, Result]] = {}
    for point in grid.points:
        name = ", ".join(f"{name}={text(point[index])}" for index, name in others)
        series.setdefault(name, {})[point[across]] = results[point]

    waits = "first_token_seconds" if grid.decodes else "seconds"
    longest = max(getattr(result, waits) or 0 for result in results.values())
    time, made = ("to first token", "tokens") if grid.decodes else ("of one run", "samples")
    unit, scale = ("s", 1) if longest >= 1 else ("ms", 1e-3) if longest >= 1e-3 else ("µs", 1e-6)
    quantities: dict[str, Callable[[Result], float]] = {
        f"time {time} ({unit})": lambda result: _scaled(getattr(result, waits), scale),
        f"throughput ({made}/s)": lambda result: _scaled(result.throughput, 1),
        "memory of the fullest tile (KiB)": lambda result: _scaled(result.peak_tile_bytes, 1024),
    }
    figure = Figure(figsize=(13, 4.6 + 0.07 * min(len(series), len(_STYLES))), layout="constrained")
    for index, (label, quantity) in enumerate(quantities.items(), 1):
        panel = figure.add_subplot(1, len(quantities), index)
        places = _lay_out(panel, axis)
        for line, style in zip(series.values(), itertools.cycle(_STYLES)):
            placed = {x: line[value] for value, x in places.items()}
            _draw_line(panel, placed, quantity, style | {"linestyle": "-" if _is_numeric(axis) else "none"})
        panel.set_ylabel(label)
    for size in {result.tile_bytes for result in results.values() if result.tile_bytes}:
        panel.axhline(size / 1024, **_LIMIT)
    for size, error in {(x.tile_bytes or 0, x.memory_error or 0) for x in results.values() if x.marginal}:
        panel.axhspan(size / (1 + error) / 1024, size / (1 - error) / 1024, **_MARGIN)
    for each in figure.axes:
        _scale_upwards(each)

    _draw_legend(figure, list(series), results.values())
    failed = sum(1 for result in results.values() if result.error)
    figure.suptitle(title + (f" ({failed} of {len(results)} points failed)" if failed else ""))
    return figure


def _scaled(value: float | None, unit: float) -> float:
    return math.nan if value is None else value / unit


def _is_numeric(axis: Axis) -> bool:
    return all(type(x) in (int, float) and math.isfinite(float(x)) for x in axis.values)


def _lay_out(panel: Axes, axis: Axis) -> dict[Label, float]:
    """The place of each value, from left to right."""
    places: dict[Label, float]
    if _is_numeric(axis):
        places = {x: float(x) for x in sorted(axis.values, key=float)}
        if min(places.values()) > 0 and max(places.values()) >= _LOG_RANGE * min(places.values()):
            panel.set_xscale("log")
    else:
        places = {x: index for index, x in enumerate(axis.values)}
    spread = [math.log(x) if panel.get_xscale() == "log" else x for x in places.values()]
    ticks, last = [], -math.inf
    for value, position in zip(places, spread, strict=True):
        if position - last >= (spread[-1] - spread[0]) / _MOST_TICKS:
            ticks.append(value)
            last = position
    labels = [f"{x:g}" if isinstance(x, float) else text(x) for x in ticks]
    crowded = sum(map(len, labels)) > 36
    panel.set_xticks(
        [places[x] for x in ticks], labels, rotation=30 * crowded, ha="right" if crowded else "center"
    )
    panel.minorticks_off()
    panel.set_xlabel(axis.name)
    panel.grid(alpha=0.3)
    return places


def _scale_upwards(panel: Axes) -> None:
    least, most = panel.dataLim.intervaly
    if 0 < _LOG_RANGE**2 * least <= most:
        panel.set_yscale("log")
    else:
        panel.set_ylim(0, 1.03 * abs(panel.get_ylim()[1]))
    panel.yaxis.set_major_formatter("{x:,.10g}")


def _draw_line(
    panel: Axes, line: Mapping[float, Result], quantity: Callable[[Result], float], style: dict[str, Any]
) -> None:
    panel.plot(list(line), [quantity(each) for each in line.values()], **style)
    over = {x: quantity(each) for x, each in line.items() if each.fits is False}
    panel.plot(list(over), list(over.values()), **style | _HOLLOW)


def _draw_legend(figure: Figure, names: list[str], results: Collection[Result]) -> None:
    """Lines are not named when there are too many to tell apart."""
    from matplotlib.lines import Line2D

    keys: dict[str, dict[str, Any]] = {}
    if 1 < len(names) <= len(_STYLES):
        keys |= zip(names, _STYLES, strict=False)
    if any(result.fits is False for result in results):
        keys["does not fit"] = {"marker": "o", "color": "grey"} | _HOLLOW
    keys["memory of a tile"] = _LIMIT
    if any(result.marginal for result in results):
        keys["marginal"] = _MARGIN | {"linewidth": 8}
    lines = [Line2D([], [], **style) for style in keys.values()]
    columns = max(1, min(len(keys), 160 // (10 + max(map(len, keys)))))  # about 160 letters span the figure
    figure.legend(lines, list(keys), loc="outside lower center", ncols=columns, frameon=False)
