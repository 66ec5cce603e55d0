"""What a sweep varies, and the options at each of its points."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from ipusim.compiler.options import LENGTHS, SCHEMA, Options
from ipusim.compiler.plan import with_plan
from ipusim.errors import Error, unknown
from ipusim.explore.sweep.point import COLUMNS, DECODER_COLUMNS
from ipusim.target import CONSTANTS, Target

MOST_POINTS = 10_000
DEFAULT = "default"  # the label of an option that is left alone
OPTIONS = (*(name for name in SCHEMA if name != "dims"), "plan")

Kind: TypeAlias = Literal["dim", "option", "target"]
Label: TypeAlias = bool | int | float | str
"""How the table shows a value."""
Point: TypeAlias = tuple[Label, ...]
Keywords: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]
"""Gives the keywords of `compile`, from the values of the varied options."""


@dataclass(frozen=True)
class Axis:
    name: str  # as the user spelt it
    kind: Kind
    key: str
    values: Mapping[Label, Any]


@dataclass(frozen=True)
class Grid:
    axes: Sequence[Axis]
    keywords: Keywords
    decodes: bool = False

    def __post_init__(self) -> None:
        if not self.axes:
            raise Error("a sweep needs something to vary, such as batch=1,2,4")
        for first, second in itertools.combinations(self.axes, 2):
            if (first.kind, first.key) == (second.kind, second.key):
                raise Error(f"{second.name} is varied twice; give all its values at once")
        if (count := math.prod(len(axis.values) for axis in self.axes)) > MOST_POINTS:
            raise Error(f"that makes {count:,} points, and a sweep has at most {MOST_POINTS:,}")

    @property
    def names(self) -> list[str]:
        return [axis.name for axis in self.axes]

    @property
    def columns(self) -> Sequence[str]:
        """Of the results."""
        return DECODER_COLUMNS if self.decodes else COLUMNS

    @property
    def points(self) -> list[Point]:
        """The last axis changes fastest."""
        return list(itertools.product(*(axis.values for axis in self.axes)))

    def options(self, point: Point) -> Options:
        """With their files read, so that they mean the same on any machine."""
        changes: dict[Kind, dict[str, Any]] = {"dim": {}, "option": {}, "target": {}}
        for axis, label in zip(self.axes, point, strict=True):
            changes[axis.kind][axis.key] = axis.values[label]
        options = Options.of(with_plan(self.keywords(changes["option"])))
        target = Target.load(options.target, **changes["target"])
        return replace(options, dims={**options.dims, **changes["dim"]}, target=target)


def varies_lengths(names: Iterable[object]) -> bool:
    """Which makes the model a decoder."""
    return any(str(name).removeprefix("option.").replace("-", "_") in LENGTHS for name in names)


def resolve(
    name: str, dims: Collection[str], decodes: bool, options: Collection[str] = OPTIONS
) -> tuple[Kind, str]:
    """A name may lead with its kind, as in `dim.seed`, and must where it could mean two things.

    The batch is an option of a decoder, and a dimension of any other model.
    """
    options = [key for key in options if key != "batch" or decodes]
    kinds: dict[Kind, Collection[str]] = {"dim": dims, "option": options, "target": CONSTANTS}
    meanings: dict[str, list[tuple[Kind, str]]] = {}
    for kind, keys in kinds.items():
        for key in keys:
            for spelling in dict.fromkeys([key] if kind == "dim" else [key, key.replace("_", "-")]):
                meanings.setdefault(spelling, []).append((kind, key))
                meanings.setdefault(f"{kind}.{spelling}", []).append((kind, key))
    if name not in meanings:
        refusal = unknown("dimension, option or target field", name, [*dims, *options, *CONSTANTS])
        raise (
            refusal
            if dims or decodes
            else Error(f"the model's shapes are fixed, so it has no dimensions: {refusal}")
        )
    choices = " or ".join(f"{kind}.{key}" for kind, key in meanings[name])
    if len(meanings[name]) > 1:
        raise Error(f"{name!r} is ambiguous; write {choices}")
    if name in DECODER_COLUMNS:
        raise Error(f"{name!r} is also a column of the results; write {choices}")
    return meanings[name][0]


def axis_of(name: str, values: object, dims: Collection[str], decodes: bool = False) -> Axis:
    """From a list of values, or a dict of them by label."""
    kind, key = resolve(name, dims, decodes)
    if isinstance(values, Mapping):
        return Axis(name, kind, key, by_label(name, ((_label(k), x) for k, x in values.items())))
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        raise Error(f"give the values of {name} as a list, not as {values!r}")
    plain = (x.item() if isinstance(x, np.generic) else x for x in itertools.islice(values, MOST_POINTS + 1))
    return Axis(name, kind, key, by_label(name, ((_label(x), x) for x in plain)))


def by_label(name: str, labelled: Iterable[tuple[Label, Any]]) -> dict[Label, Any]:
    values: dict[object, tuple[Label, Any]] = {}
    for label, value in labelled:
        if (key := meaning(label)) in values:
            raise Error(f"two values of {name} are both {label!r} (in Python, a dict can label them)")
        values[key] = label, value
    if not values:
        raise Error(f"{name} has no values")
    return dict(values.values())


def text(label: object) -> str:
    return str(label).lower() if isinstance(label, bool) else "" if label is None else str(label)


def meaning(label: Label) -> str | float:
    """The same for the ways in which a spreadsheet may write a label."""
    cell = text(label).strip().lstrip("'")
    try:
        return number if math.isfinite(number := float(cell)) else cell
    except ValueError:
        return cell.lower() if cell.lower() in ("true", "false") else cell


def _label(value: object) -> Label:
    match value:
        case None:
            return DEFAULT
        case bool() | int() | float() | str():
            return value
        case np.ndarray() | np.generic():
            return _label(value.tolist())
        case os.PathLike():
            return str(os.fspath(value))
        case Target():
            return value.name
        case Mapping():
            return " ".join(f"{name}={_label(each)}" for name, each in value.items())
        case Collection():
            return ",".join(text(_label(each)) for each in value) or "none"
    return type(value).__name__
