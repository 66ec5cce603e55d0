"""Read a plan as it is printed, such as "AMP swapped positions/23 in/4 out/16 serial out/2".

The text has one count for the positions, and one for the kernel, although each has several axes. The pieces
are shared among those axes as the planner shares them, so a printed plan reads back as itself.
"""

import math
import re
from collections.abc import Iterator

import numpy as np

from ipusim.dtypes import Shape
from ipusim.errors import Error, listed, unknown
from ipusim.target import Target
from ipusim.tile.mapping import ceil_div
from ipusim.tilelib.conv_cycles import METHODS
from ipusim.tilelib.conv_plan import (
    AXES,
    MOST_SLICES,
    Candidates,
    Pieces,
    Plan,
    Problem,
    Splits,
    grains,
    grains_in_slice,
)

_EXAMPLE = "'AMP swapped positions/23 in/4 out/16 serial out/2'"
_MOST_DIGITS = 9


def read_plan(text: str, problem: Problem, target: Target, tiles: int) -> Plan:
    """The text may also be a whole step's description, with the plan in brackets."""
    if not isinstance(text, str):
        raise Error(f"a plan is text such as {_EXAMPLE}, not {text!r}")
    try:
        return _applied(*_parsed(text), problem, target, tiles)
    except Error as error:
        raise Error(f"cannot use the plan {text!r}: {error}") from None


def _parsed(text: str) -> tuple[str, bool, Pieces]:
    """The method, whether the operands are swapped, and the counts."""
    plan, *others = dict.fromkeys(re.findall(r"\[([^][]*)\]", text) or text.split(";"))
    if others:
        raise Error("it names several plans; give one of them")
    method, *words = re.findall(r"(?:(?:serial|unfolded|vertical) )?\S+", " ".join(plan.split())) or [""]
    if method not in METHODS:
        raise Error(f"a plan starts with its method ({listed(METHODS)}), as in {_EXAMPLE}")
    counts: dict[str, int] = {}
    for axis, _, count in (word.partition("/") for word in words if word != "swapped"):
        if axis not in AXES:
            raise unknown("word", axis, (*AXES, "swapped"))
        if axis in counts:
            raise Error(f"it cuts {axis!r} twice")
        if not (count.isdecimal() and len(count) <= _MOST_DIGITS and int(count)):
            raise Error(f"{axis!r} needs its number of pieces, from 1 upwards, as in '{axis}/4'")
        counts[axis] = int(count)
    return method, "swapped" in words, Pieces(*(counts.get(axis, 1) for axis in AXES))


def _applied(method: str, swapped: bool, pieces: Pieces, posed: Problem, target: Target, tiles: int) -> Plan:
    if swapped and not posed.can_swap:
        raise Error("only a matmul, or a kernel that lies once over its whole input, can be swapped")
    problem, serial = posed.swapped if swapped else posed, (pieces.serial_inputs, pieces.serial_outputs)
    if (slices := math.prod(serial)) > MOST_SLICES:
        raise Error(f"it has {slices:,} serial slices, and the most is {MOST_SLICES}")
    _check_channels(pieces, problem, target)
    if (used := math.prod(pieces) // slices) > tiles:
        raise Error(f"it needs {used:,} tiles, and there are {tiles:,}")
    if pieces.taps > 1 and not problem.window.kernel:
        raise Error("a matmul has no kernel to cut")

    kernel = problem.window.kernel
    cuttable = kernel if problem.has_long_kernel else (*kernel[:1], *[1] * len(kernel[1:]))  # whole rows
    terms = pieces.inputs, *_shared_among(cuttable, pieces.taps, "kernel")
    positions = _shared_among((problem.batch, *problem.field), pieces.positions, "positions")
    splits = Splits(*(np.array([each]) for each in (pieces.groups, terms, pieces.outputs, positions)))
    priced = Candidates(posed, swapped, serial, splits, target)
    if method not in priced.methods:
        raise Error(
            f"{target.name} has no {method} for these shapes and dtypes, only {listed(priced.methods)}"
        )
    return priced.plan(method, 0)


def _check_channels(pieces: Pieces, problem: Problem, target: Target) -> None:
    serial = pieces.serial_inputs, pieces.serial_outputs
    for axis, extent, grain, most, slices, count in zip(
        ("groups", "in", "out"),
        (problem.groups, problem.inputs, problem.outputs),
        grains(problem, target),
        grains_in_slice(problem, target, serial),
        (1, *serial),
        (pieces.groups, pieces.inputs, pieces.outputs),
        strict=True,
    ):
        blocks = ceil_div(extent, grain)
        if slices > blocks or count > most:
            cuts = f" and is cut only at multiples of {grain}" if grain > 1 else ""
            raise Error(
                f"{axis!r} is {extent:,} long{cuts}, so it cannot be in {slices * count:,} pieces; "
                f"the most is {blocks:,}"
            )


def _shared_among(extents: Shape, count: int, axis: str) -> Shape:
    """Exactly so many pieces, with the smallest block. Ties go as in `split_frontier`."""
    if not (ways := list(_factorings(extents, count))):
        shape = " x ".join(f"{extent:,}" for extent in extents)
        raise Error(f"{axis!r} can be cut into at most {shape} pieces, and no such grid has {count:,}")
    return min(ways, key=lambda way: (math.prod(map(ceil_div, extents, way)), way[::-1]))


def _factorings(extents: Shape, count: int) -> Iterator[Shape]:
    if not extents:
        yield from [()] * (count == 1)
        return
    for first in range(1, min(extents[0], count) + 1):
        if count % first == 0:
            yield from ((first, *rest) for rest in _factorings(extents[1:], count // first))
