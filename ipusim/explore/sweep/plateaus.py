"""Find the values of a varied name over which a sweep's figures stay the same."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ipusim.errors import listed
from ipusim.explore.sweep.grid import Axis, Grid, Label, Point, meaning, text
from ipusim.explore.sweep.point import Result
from ipusim.explore.sweep.quantities import is_speed

# A hidden transfer still shows in its first round. So a speed counts as changing nothing if less than this
# share of the time follows it.
_NEGLIGIBLE = 0.01
_MOST_LISTED = 6


@dataclass(frozen=True)
class Plateau:
    grid: Grid
    index: int  # of the axis
    labels: tuple[Label, ...]  # rising, if they are numbers
    settings: Sequence[Point]  # of the other axes, at which the figures are level

    @property
    def axis(self) -> Axis:
        return self.grid.axes[self.index]

    @property
    def numbers(self) -> list[float]:
        """Of the labels. Empty unless all the axis's values are numbers."""
        numbers = _numbers(self.axis)
        return [numbers[label] for label in self.labels] if numbers else []

    @property
    def is_whole(self) -> bool:
        return len(self.labels) == len(self.axis.values)

    def ends(self, setting: Point) -> tuple[Point, Point]:
        return _point(setting, self.index, self.labels[0]), _point(setting, self.index, self.labels[-1])

    def where(self, settings: Sequence[Point]) -> str:
        """Such as "batch is 1 or 2 and precision is half". Empty if these are all the settings."""
        others = [axis for axis in self.grid.axes if axis is not self.axis]
        seen = [list(dict.fromkeys(labels)) for labels in zip(*settings, strict=True)]
        if math.prod(map(len, seen)) > len(settings):  # they are not every combination of some values
            return f"{self.where(settings[:1])}, and at {len(settings) - 1:,} more settings"
        return " and ".join(
            f"{axis.name} is {joined(labels, 'or')}"
            for axis, labels in zip(others, seen, strict=True)
            if len(labels) < len(axis.values)
        )


def shown(label: Label) -> str:
    """Large numbers are short, as in 6.94e9."""
    if isinstance(label, bool | str) or float(f"{label:.6g}") != label:
        return text(label)
    return f"{label:.6g}".replace("e+0", "e").replace("e+", "e")


def joined(labels: Sequence[Label], conjunction: str) -> str:
    *first, last = map(shown, labels)
    if len(labels) > _MOST_LISTED:
        return listed([*first, last], _MOST_LISTED)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def plateaus(grid: Grid, index: int, results: Mapping[Point, Result]) -> list[Plateau]:
    """Along one axis, the widest first. Points that failed are left out."""
    axis = grid.axes[index]
    lines: defaultdict[Point, dict[Label, Result]] = defaultdict(dict)
    for point, result in results.items():
        if not result.error:
            lines[*point[:index], *point[index + 1 :]][point[index]] = result
    settings: defaultdict[tuple[Label, ...], list[Point]] = defaultdict(list)
    for setting, line in lines.items():
        for labels in _level_runs(axis, line) if _numbers(axis) else _equal_groups(line):
            if len(labels) > 1:
                settings[tuple(labels)].append(setting)
    found = (Plateau(grid, index, labels, each) for labels, each in settings.items())
    return sorted(found, key=lambda each: (-len(each.labels), -len(each.settings)))


def difference(first: Result, second: Result) -> float:
    """The largest relative change in any figure. It is infinite if the verdict turned."""
    if first.fits != second.fits:
        return math.inf
    pairs = zip(_figures(first), _figures(second), strict=True)
    return max((abs(a - b) / max(a, b) for a, b in pairs if a != b), default=0.0)


def _figures(x: Result) -> tuple[float, ...]:
    """Without the cycles, which follow the clock even where the time does not."""
    figures = x.seconds, x.throughput, x.first_token_seconds, x.tokens_per_second, x.peak_tile_bytes
    return tuple(each or 0 for each in figures)


def _level_runs(axis: Axis, line: Mapping[Label, Result]) -> Iterator[list[Label]]:
    numbers = _numbers(axis)

    def is_level(low: Label, high: Label) -> bool:
        tolerance = _NEGLIGIBLE * (1 - numbers[low] / numbers[high]) if is_speed(axis) else 0
        return difference(line[low], line[high]) <= tolerance

    run: list[Label] = []
    for label in sorted(line, key=numbers.__getitem__):
        if run and not (is_level(run[0], label) and is_level(run[-1], label)):
            yield run
            run = []
        run.append(label)
    yield run


def _equal_groups(line: Mapping[Label, Result]) -> Iterator[list[Label]]:
    groups: defaultdict[object, list[Label]] = defaultdict(list)
    for label, result in line.items():
        groups[result.fits, _figures(result)].append(label)
    yield from groups.values()


def _numbers(axis: Axis) -> dict[Label, float]:
    """By label. Empty unless every value is a number of its own, or is typed as one."""
    values: dict[Label, Any] = {
        label: meaning(x) if isinstance(x, str) else x for label, x in axis.values.items()
    }
    if not all(isinstance(x, Real) and not isinstance(x, bool) for x in values.values()):
        return {}
    return values if len(set(values.values())) == len(values) else {}


def _point(setting: Point, index: int, label: Label) -> Point:
    return (*setting[:index], label, *setting[index:])
