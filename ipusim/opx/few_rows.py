"""The Opxs of products that run side by side, and of look-ups in a product's weight."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest

import numpy as np

from ipusim import tile, tilelib
from ipusim.ir import Node
from ipusim.ops import few_rows as ops
from ipusim.opx.lowering import Lowering, opx, opx_of
from ipusim.tile import Tensor
from ipusim.tile.compute import ComputeSet
from ipusim.tile.program import Execute, Program, leaves


@opx(ops.SideBySide)
def side_by_side(g: Lowering, node: Node, op: ops.SideBySide, *operands: Tensor) -> list[Tensor]:
    parts = [
        replace(node, op=part, inputs=inputs, outputs=[y])
        for (part, inputs), y in zip(op.each(node.inputs), node.outputs, strict=True)
    ]
    shares = _shares(g.tiles, [y.type.size for y in node.outputs])
    results, programs = [], []
    for part, (_, own), tiles in zip(parts, op.each(operands), shares, strict=True):
        with g.on_tiles(tiles), g.sequence() as steps:
            results.append(opx_of(part)(g, part, part.op, *own))
        programs.append(list(leaves(steps)))
    for turn in zip_longest(*programs):
        g.append(*_at_once([step for step in turn if step]))
    return [y for y in results if isinstance(y, Tensor)]


def _shares(tiles: range, sizes: Sequence[int]) -> list[range]:
    """In proportion, and in whole pairs. They overlap only on a chip with too few tiles."""
    edges = 2 * np.round(np.cumsum([0, *sizes]) / sum(sizes) * len(tiles) / 2).astype(int)
    return [tiles[start:stop] or tiles[-2:] for start, stop in pairwise(edges.tolist())]


def _at_once(steps: Sequence[Program]) -> Iterator[Program]:
    """For steps that do not depend on one another."""
    yield from (step for step in steps if not isinstance(step, Execute))
    if sets := [step.compute_set for step in steps if isinstance(step, Execute)]:
        yield Execute(ComputeSet(sets[0].name, [family for each in sets for family in each.families]))


@opx(ops.GatherWhereHeld)
def gather_where_held(
    g: Lowering, node: Node, op: ops.GatherWhereHeld, table: Tensor, indices: Tensor
) -> Tensor:
    y = node.output
    out = g.variable(y.dtype, y.shape, node.name, layout=g.balanced(y.shape, y.dtype))

    def look_up() -> None:
        rows = tilelib.gather(g, table, indices, op.axis, node.name, stays=True)
        g.append(tile.Copy(rows, out, "the rows were looked up in a product's weight"))

    g.postpone(look_up)
    return out
