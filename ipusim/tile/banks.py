"""Which buffers a codelet's `Banks` bind. An operand is its variable on the tiles where a vertex has it in
place, and the step's exchange buffer on the others."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ipusim.target import Target
from ipusim.tile.compute import Operand
from ipusim.tile.frame import Frame
from ipusim.tile.liveness import Liveness
from ipusim.tile.pertile import PerTile
from ipusim.tile.program import Execute
from ipusim.tile.tensor import Variable
from ipusim.tile.work import traffic_of

Holder = Variable | tuple[Execute, Frame]
"""A variable, or the exchange buffer of a step in one call."""


class Demands(NamedTuple):
    interleaved: dict[Holder, None]
    apart: list[tuple[Holder, Holder, PerTile]]  # on the tiles where the count is not 0


def demands_of(live: Liveness, target: Target) -> Demands:
    of_code = cache(lambda code: _of_step(code, target))
    shifted = cache(PerTile.shifted)
    found = Demands({}, [])

    def held(x: Variable | None, code: Execute, frame: Frame) -> Holder:
        return (code, frame) if x is None else frame.variable(x)

    for code, frame, _ in live.steps:
        if isinstance(code, Execute):
            interleaved, apart = of_code(code)
            for x in interleaved:
                found.interleaved[held(x, code, frame)] = None
            for x, y, tiles in apart:
                found.apart.append((held(x, code, frame), held(y, code, frame), shifted(tiles, frame.shift)))
    return found


def _of_step(
    step: Execute, target: Target
) -> tuple[list[Variable | None], list[tuple[Variable | None, Variable | None, PerTile]]]:
    """None stands for its exchange buffer. Two operands in one buffer cannot be kept apart, and are not."""
    interleaved, apart = [], []
    for family in step.compute_set.families:
        banks, operands = family.codelet.banks(target, family.workload), family.operands
        interleaved += [x for index in banks.interleaved for x, _ in _places(operands[index], target)]
        for one, other in banks.apart:
            for (x, here), (y, there) in product(*(_places(operands[i], target) for i in (one, other))):
                if x is not y and (
                    both := PerTile(here.first, here.counts * there.dense(here.first, here.end))
                ):
                    apart.append((x, y, both))
    return interleaved, apart


def _places(operand: Operand, target: Target) -> Iterator[tuple[Variable | None, PerTile]]:
    """Each with the tiles on which the vertices find the operand there."""
    tiles = PerTile.tally(operand.boxes.tiles)
    staged = PerTile.sum(x.staged_bytes for x in traffic_of([operand], target)).dense(tiles.first, tiles.end)
    if staged.any():
        yield None, PerTile(tiles.first, np.sign(staged))
    if in_place := PerTile(tiles.first, tiles.counts * (staged == 0)):
        yield from ((x, in_place) for x in operand.tensor.variables())
