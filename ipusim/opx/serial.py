"""The Opxs of serialised products and look-ups. Each piece is planned, and laid out, over all the tiles."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ipusim import tile, tilelib
from ipusim.dtypes import FLOAT, INT64, DType, is_float
from ipusim.ir import Node
from ipusim.ops import serial as ops
from ipusim.opx.core import product, scatter_target
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Tensor
from ipusim.tile.layout import Layout, last_long_axis
from ipusim.tile.mapping import all_splits, even_cuts, grid

_GRAIN = 16  # elements; the AMP works on such groups
_NEARLY_EVEN = 1.02  # the largest block, over the least that it could be


@opx(ops.SerialMatMul)
def serial_matmul(g: Lowering, node: Node, op: ops.SerialMatMul, a: Tensor, b: Tensor) -> Tensor:
    dtype, axis = node.output.dtype, _divided_axis(a, b)
    if axis is not None:
        return tile.concat([piece for _, piece in _products(g, node, a, b, op.pieces, dtype)], axis)
    wide = FLOAT if is_float(dtype) and dtype.itemsize < 4 else dtype  # so that the sum is rounded once
    total = None
    for _, term in _products(g, node, a, b, op.pieces, wide):
        total = summed(g, total, term, node.name)
    assert total is not None
    return total if wide == dtype else tilelib.cast(g, total, dtype, node.name)


@opx(ops.AccumulateProduct)
def accumulate_product(
    g: Lowering, node: Node, op: ops.AccumulateProduct, total: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    whole = total.reshape((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))
    axis = _divided_axis(a, b)
    for span, piece in _products(g, node, a, b, op.pieces, a.dtype):
        part = whole if axis is None else whole.along(whole.rank + axis, *span)
        tilelib.scaled_add_to(g, spread(g, part), piece, 1.0, name=f"{node.name}/accumulate")
    return total


@opx(ops.SerialGather)
def serial_gather(g: Lowering, node: Node, op: ops.SerialGather, table: Tensor, indices: Tensor) -> Tensor:
    out = None
    for part, rows, held in _parts(g, node.name, table, indices, op.axis, op.pieces):
        found = tilelib.gather(g, part, rows, op.axis, node.name)
        if out is None:
            out = found
        else:
            tilelib.map_in_place(g, _chosen, out, found, held, name=f"{node.name}/choose")
    assert out
    return out


@opx(ops.SerialScatterAdd)
def serial_scatter_add(
    g: Lowering, node: Node, op: ops.SerialScatterAdd, table: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    table = scatter_target(g, node, table)
    zero = tile.full((), 0, updates.dtype)
    for part, rows, held in _parts(g, node.name, table, indices, op.axis, op.pieces):
        own = tilelib.map(g, _chosen, zero, updates, held, name=f"{node.name}/choose")
        tilelib.scatter_add(g, part, rows, own, op.axis, node.name)
    return table


def spread(g: Lowering, part: Tensor) -> Tensor:
    """Map an unmapped part evenly. What each piece's plan left uneven would add up on the same tiles."""
    g.suggest(part, lambda: _squarest(g, part))
    return part


def _squarest(g: Lowering, part: Tensor) -> Layout:
    """The even grid with the fewest cuts along any axis: look-ups read columns, and products read rows."""
    even, inner, grain = g.balanced(part.shape, part.dtype), last_long_axis(part.shape), g.grain(part.dtype)
    if not part.size:
        return even
    grains = np.where(np.arange(part.rank) == inner, grain, 1)
    extents = -(-np.array(part.shape) // grains)
    splits = all_splits(tuple(extents.tolist()), even.tiles.size)
    blocks = (-(-extents // splits)).prod(axis=1)
    splits = splits[blocks <= _NEARLY_EVEN * blocks.min()]
    return grid(part.shape, tuple(splits[splits.max(axis=1).argmin()].tolist()), g.tiles, inner, grain)


def _divided_axis(a: Tensor, b: Tensor) -> int | None:
    """Of the product, counted from the end. None is the axis that is summed over."""
    extents = {-1: b.shape[-1], -2: a.shape[-2], None: a.shape[-1]}
    return max(extents, key=extents.__getitem__)


def spans(extent: int, pieces: int) -> Iterator[tuple[int, int]]:
    return pairwise(even_cuts(extent, pieces, _GRAIN if extent >= _GRAIN * pieces else 1).tolist())


def _products(
    g: Lowering, node: Node, a: Tensor, b: Tensor, pieces: int, dtype: DType
) -> Iterator[tuple[tuple[int, int], Tensor]]:
    axis = _divided_axis(a, b)
    for span in spans(max(*a.shape[-2:], b.shape[-1]), pieces):
        left = a if axis == -1 else a.along(a.rank + (axis or -1), *span)
        right = b if axis == -2 else b.along(b.rank + (axis or -2), *span)
        yield span, product(g, node, left, right, dtype)


def summed(g: Lowering, total: Tensor | None, term: Tensor, name: str) -> Tensor:
    """The first term becomes the total."""
    if total is None:
        return term
    tilelib.map_in_place(g, np.add, total, term, name=f"{name}/accumulate")
    return total


def _parts(
    g: Lowering, name: str, table: Tensor, indices: Tensor, axis: int, pieces: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each part of the table, the rows to use in it, and where those are the ones that were asked for."""
    extent = table.shape[axis]
    for start, stop in spans(extent, pieces):

        def is_held(index: Any, start: int = start, stop: int = stop) -> Any:
            row = _from_start(index, extent)
            return (row >= start) & (row < stop)

        def local(index: Any, held: Any, start: int = start) -> Any:
            row = _from_start(index, extent)
            is_bad = (row < 0) | (row >= extent)  # it is passed on, to be refused
            return np.where(held, row - start, np.where(is_bad, index.astype(INT64), 0))

        held = tilelib.map(g, is_held, indices, name=f"{name}/held")
        rows = tilelib.map(g, local, indices, held, name=f"{name}/rows")
        yield (
            spread(g, table.along(axis, start, stop)),
            rows,
            held.reshape(held.shape + (1,) * (table.rank - axis - 1)),
        )


def _from_start(index: Any, extent: int) -> Any:
    index = index.astype(INT64)
    return np.where(index < 0, index + extent, index)


def _chosen(otherwise: Any, wanted: Any, condition: Any) -> Any:
    return np.where(condition, wanted, otherwise)
