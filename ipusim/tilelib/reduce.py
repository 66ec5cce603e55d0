"""Reductions, in stages: each tile reduces what it holds, and the partial results are then gathered."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import Array, DType, Shape, is_float
from ipusim.errors import Error, unknown
from ipusim.kernels.numerics import Launch
from ipusim.kernels.reduce import OPS, accumulator, bind_reduce
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import Boxes, holdings
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.moves import Reshape, move_layout
from ipusim.tile.tensor import Tensor, Variable
from ipusim.tilelib.reduce_cycles import gathering_cycles, reduction_cycles, vertex_cycles
from ipusim.tilelib.spread import Share, cheapest_layout

_MOST_CELLS_A_TILE = 8  # beyond this, a layout is worth simplifying


@dataclass(frozen=True)
class Reduce(Codelet):
    op: str
    scale: float = 1.0
    along_rows: bool = False  # the elements of one result are neighbours in memory

    def bind(self, site: Site, *arrays: Array) -> Launch:
        out, x = arrays
        return bind_reduce(self.op, out, x, site.numerics, site.position, self.scale)

    def cycles(self, target: Target, work: Workload) -> Array:
        outputs, elements = work.total(work.boxes[0].sizes), work.total(work.boxes[1].sizes)
        return vertex_cycles(
            target, work.dtypes[1], outputs, elements / np.maximum(outputs, 1), self.along_rows
        )

    def flops(self, work: Workload) -> int:
        return int(work.boxes[1].sizes.sum()) * (is_float(work.dtypes[1]) and self.op != "bitwise_or")

    def describe(self) -> str:
        return f"reduce {self.op}" + (f" scale={self.scale:.6g}" if self.scale != 1 else "")


@dataclass(frozen=True)
class _Cost:
    terms: DType
    partials: DType
    is_scalar: bool

    def __call__(self, target: Target, share: Share) -> Array:
        return reduction_cycles(target, self.terms, self.partials, share, self.is_scalar)


def reduce(
    g: Graph,
    x: Tensor,
    axes: int | Sequence[int],
    op: str = "add",
    *,
    dtype: DTypeLike | None = None,
    scale: float = 1.0,
    name: str = "reduce",
) -> Tensor:
    """`scale` times the reduction over `axes`, which stay with extent 1.

    `op` is add, square_add, multiply, maximum, minimum or bitwise_or. Floats are accumulated in float.
    """
    if op not in OPS:
        raise unknown("reduction", op, OPS)
    over = axes_of(x, axes, name)
    shape = [1 if axis in over else extent for axis, extent in enumerate(x.shape)]
    out = g.variable(x.dtype if dtype is None else dtype, shape, name)
    reduce_into(g, out, x, op, scale, name)
    return out


def axes_of(x: Tensor, axes: int | Sequence[int], name: str) -> list[int]:
    """Each once, and counted from the front."""
    given = np.ravel(axes).tolist()
    if not all(isinstance(axis, int) and -x.rank <= axis < x.rank for axis in given):
        raise Error(f"{name}: {x} has no axes {given}")
    return sorted({axis % x.rank for axis in given})


def reduce_into(
    g: Graph, out: Tensor, x: Tensor, op: str, scale: float, name: str, *, is_planned: bool = False
) -> None:
    """Over the axes on which the shapes differ. An unmapped `out` goes to the tiles that held its terms.

    If x `is_planned`, its layout was chosen with this reduction in mind, and no other is tried.
    """
    if not out.size:
        return
    if not x.size:
        _last_stage(g, name, Reduce(op, scale), out, x, g.layout(out))
        return
    held = _partials_dtype(op, x.dtype, out.dtype)
    out, x, layout = (out, x, g.layout(x)) if is_planned else _first_layout(g, out, x, held)
    axes = _reduced_axes(out, x)
    if all(layout.tiles.shape[axis] == 1 for axis in axes):
        result = mapping.collapsed(layout, axes, 1)
        _last_stage(g, name, Reduce(op, scale, layout.inner in axes or out.size == 1), out, x, result)
        return

    result = mapping.collapsed(layout, axes, mapping.finest_grain(out.dtype))
    if any(layout.tiles.shape[axis] < x.shape[axis] for axis in axes):
        x = _partial_stage(g, f"{name}/onTile", op, x, layout, axes, held)
        op, layout = op.removeprefix("square_"), x.layout
    while _worth_another_stage(g.target, x.dtype, fan_in := x.size // out.size, layout, result):
        groups = _coarsened(layout, axes, g.tiles, mapping.finest_grain(held))
        x = _partial_stage(g, f"{name}/gather{fan_in}", op, x, groups, axes, held)
        op, layout = op.removeprefix("square_"), x.layout
    _last_stage(g, name, Reduce(op, scale, out.size == 1), out, x, result)


def _reduced_axes(out: Tensor, x: Tensor) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.rank) if out.shape[axis] != x.shape[axis])


def _first_layout(g: Graph, out: Tensor, x: Tensor, partials: DType) -> tuple[Tensor, Tensor, Layout]:
    """Where the first stage runs, and the views of the operands that this layout is for."""
    if isinstance(x.source, Variable) and x.source.partial_axes:  # another function did the first stage
        return out, x, g.layout(x)
    usual = None
    if x.layout.is_complete and x.layout.elements and not x.has_repeats:
        out, x, usual = _with_fewer_cells(out, x, x.layout)
    cost = _Cost(x.dtype, partials, out.size == 1)
    layout = cheapest_layout(g, cost, x.shape, x.dtype, _reduced_axes(out, x), usual, [x])
    if not x.has_repeats:
        g.suggest(x, lambda: layout)
    return out, x, layout


def _with_fewer_cells(out: Tensor, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Layout]:
    """Join neighbouring reduced axes where a reshape had split one, and so multiplied its cuts."""
    for axis in reversed(range(x.rank - 1)):
        if layout.tiles.size <= _MOST_CELLS_A_TILE * len(layout.elements.tiles()):
            break  # there is little to gain, and joining the axes of a plain grid is slow
        if out.shape[axis : axis + 2] == (1, 1) and layout.tiles.shape[axis + 1] > 1:
            joined = move_layout(
                Reshape((*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])), layout
            )
            if joined.tiles.size < layout.tiles.size:
                out, x, layout = (
                    out.reshape(out.shape[:axis] + out.shape[axis + 1 :]),
                    x.reshape(joined.shape),
                    joined,
                )
    return out, x, layout


@lru_cache(1024)
def _worth_another_stage(target: Target, dtype: DType, fan_in: int, terms: Layout, results: Layout) -> bool:
    """It is if the results are too few to keep the tiles busy."""
    outputs, depth, held = np.array([results.elements.max(), fan_in, terms.elements.max()])
    one, two = gathering_cycles(target, dtype, outputs, depth, held, results.elements.total() == 1)
    return fan_in > 3 and bool(two < one)


@lru_cache(1024)
def _coarsened(layout: Layout, axes: tuple[int, ...], home: range, grain: int) -> Layout:
    """Indices along `axes` in groups of about the root of their number. A group's tiles share its work.

    As in PopLibs, the stages know nothing of IPUs, so partials from elsewhere all come to `home`.
    """
    cuts, users, groups = list(layout.cuts), layout.tiles[..., None], {}
    extents = tuple(layout.shape[axis] for axis in axes)
    for axis, count in zip(axes, mapping.best_splits(extents, math.isqrt(math.prod(extents))), strict=True):
        groups[axis] = mapping.even_cuts(layout.shape[axis], count)
        members = groups[axis][:-1, None] + np.arange(np.diff(groups[axis]).min())
        users = np.moveaxis(users.take(np.searchsorted(cuts[axis], members, "right") - 1, axis), axis + 1, -1)
        users = users.reshape(*users.shape[:-2], -1)
        cuts[axis] = np.arange(len(groups[axis]))
    shared = mapping.shared_out(cuts, home.start + (users - home.start) % len(home), grain, layout.inner)
    cuts = [groups[axis][each] if axis in axes else each for axis, each in enumerate(shared.cuts)]
    return Layout(cuts, shared.tiles, layout.inner)


def _partials_dtype(op: str, terms: DType, result: DType) -> DType:
    """Integers may wrap round early only if the result would wrap alike."""
    grows = op in ("add", "square_add", "multiply")
    return accumulator(op, terms) if grows and (is_float(terms) or terms != result) else terms


def _partial_stage(
    g: Graph, name: str, op: str, x: Tensor, grid: Layout, axes: tuple[int, ...], dtype: DType
) -> Tensor:
    """Each cell of `grid` is reduced on its own tile."""
    layout, reads, writes = partials_of(grid, axes)
    partials = g.variable(dtype, layout.shape, name, layout=layout, partial_axes=axes)
    codelet = Reduce(op, along_rows=grid.inner in axes)
    g.execute(name, codelet, Operand(partials, writes, Access.OUTPUT), Operand(x, reads))
    return partials


@lru_cache(4096)
def partials_of(grid: Layout, axes: tuple[int, ...]) -> tuple[Layout, Boxes, Boxes]:
    """With a partial result for each cell along `axes`: their layout, the boxes read and those written."""
    held = holdings(grid, axes)
    low, high, cuts = held.low.copy(), held.high.copy(), list(grid.cuts)
    for axis in axes:
        low[:, axis] = np.searchsorted(cuts[axis], low[:, axis])
        high[:, axis] = low[:, axis] + 1
        cuts[axis] = np.arange(len(cuts[axis]))
    layout = Layout(cuts, grid.tiles, None if grid.inner in axes else grid.inner)
    return layout, Boxes(held.tiles, held.low, held.high), Boxes(held.tiles, low, high)


def _last_stage(g: Graph, name: str, codelet: Reduce, out: Tensor, x: Tensor, layout: Layout) -> None:
    g.suggest(out, lambda: layout)
    writes = holdings(g.layout(out))
    g.execute(
        name, codelet, Operand(out, writes, Access.OUTPUT), Operand(x, _widened(writes, out.shape, x.shape))
    )


@lru_cache(4096)
def _widened(results: Boxes, reduced: Shape, shape: Shape) -> Boxes:
    """The boxes of all the terms of each box of results."""
    return Boxes(results.tiles, results.low, np.where(np.not_equal(reduced, shape), shape, results.high))
