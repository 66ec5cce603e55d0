"""Which buffers a codelet's `Banks` bind. An operand is its variable on the tiles where a vertex has it in
place, and the step's exchange buffer on the others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, product
from typing import NamedTuple

from ipusim.dtypes import Ints
from ipusim.target import Target
from ipusim.tile.compute import Operand
from ipusim.tile.frame import Frame
from ipusim.tile.liveness import Liveness
from ipusim.tile.pertile import PerTile
from ipusim.tile.program import Execute
from ipusim.tile.tensor import Variable
from ipusim.tile.work import traffic_of

_ALL = 2**60  # bytes
Holder = Variable | tuple[Execute, Frame]
"""A variable, or the exchange buffer of a step in one call."""


class Demands(NamedTuple):
    interleaved: dict[Holder, None]
    apart: list[tuple[Holder, Holder, PerTile]]  # as for the allocator's `Rivals`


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
    interleaved, apart, families = [], [], step.compute_set.families
    everyone = [x for family in families for x in family.operands]
    for family in families:
        banks, operands = family.codelet.banks(target, family.workload), family.operands
        places = {
            i: list(_places(operands[i], everyone, target))
            for i in {*banks.interleaved, *chain(*banks.apart)}
        }
        interleaved += [x for index in banks.interleaved for x, _ in places[index]]
        for one, other in banks.apart:
            for (x, here), (y, there) in product(places[one], places[other]):
                # The allocator spares the end of the plain one, so say how much of that is meant.
                mine, theirs = here.counts, there.dense(here.first, here.end)
                reach = theirs if one in banks.interleaved else mine if other in banks.interleaved else _ALL
                if x is not y and (both := PerTile(here.first, reach * ((mine > 0) & (theirs > 0)))):
                    apart.append((x, y, both))
    return interleaved, apart


def _places(
    operand: Operand, everyone: list[Operand], target: Target
) -> Iterator[tuple[Variable | None, PerTile]]:
    """Each with the bytes of it that reach as far as the operand, on the tiles whose vertices find it there.

    An exchange buffer holds the step's operands in their order.
    """
    tiles = PerTile.tally(operand.boxes.tiles)

    def staged(operands: Iterable[Operand]) -> Ints:
        return PerTile.sum(x.staged_bytes for x in traffic_of(operands, target)).dense(tiles.first, tiles.end)

    if (is_staged := staged([operand]) > 0).any():
        views = {x.tensor.key for x in everyone[: everyone.index(operand) + 1]}
        yield None, PerTile(tiles.first, is_staged * staged(x for x in everyone if x.tensor.key in views))
    if in_place := PerTile(tiles.first, _ALL * ((tiles.counts > 0) & ~is_staged)):
        yield from ((x, in_place) for x in operand.tensor.variables())
