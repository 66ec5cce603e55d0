"""Look-ups in a table that stays spread over the tiles, and their adjoint.

Every tile is sent the indices, copies out the rows that it holds and leaves zeros for the rest. If the rows
are divided among tiles, a second stage merges the answers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ipusim.dtypes import INT64, Array, DType, Ints, Shape, device_bytes
from ipusim.errors import Error
from ipusim.kernels import indexing
from ipusim.kernels.linear import bind_scatter_add
from ipusim.kernels.numerics import Launch
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import Boxes, grid_spans, holdings
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.program import Copy
from ipusim.tile.tensor import Tensor
from ipusim.tilelib.reduce import reduce_into
from ipusim.tilelib.reduce_cycles import reduction_cycles
from ipusim.tilelib.spread import Share, exchange_cycles

# A block of the table takes a tile's memory, so the planner counts these cycles for each of its bytes beyond
# the first few.
_CROWDING_PRICE, _FREE_BYTES = 0.25, 1024


@dataclass(frozen=True)
class MultiSlice(Codelet):
    """out [1, A, n, D] from table [A, V, D] and indices [n]."""

    def bind(self, site: Site, *arrays: Array) -> Launch:
        out, table, indices = arrays

        def launch(seed: int) -> None:
            rows = _local_rows(indices, site.shapes[1][1], site.corners[1][1])
            out[0] = table[:, rows.clip(0, table.shape[1] - 1)]
            out[0][:, (rows < 0) | (rows >= table.shape[1])] = 0

        return launch

    def cycles(self, target: Target, work: Workload) -> Array:
        _, outer, lookups, width = work.boxes[0].extents.T
        return work.total(lookup_cycles(target, outer * lookups, width))


@dataclass(frozen=True)
class MultiUpdateAdd(Codelet):
    """table [A, V, D] += updates [A, n, D] at indices [n]."""

    def bind(self, site: Site, *arrays: Array) -> Launch:
        table, updates, indices = arrays
        rows = np.empty(indices.shape, INT64)
        add = bind_scatter_add(table, rows, updates, site.numerics)

        def launch(seed: int) -> None:
            rows[...] = _local_rows(indices, site.shapes[0][1], site.corners[0][1])
            add(seed)

        return launch

    def cycles(self, target: Target, work: Workload) -> Array:
        outer, lookups, width = work.boxes[1].extents.T
        return work.total(lookup_cycles(target, outer * lookups, 2 * width))  # guessed: a read and a write

    def flops(self, work: Workload) -> int:
        return int(work.boxes[1].sizes[work.boxes[0].low[:, 1] == 0].sum())


@dataclass(frozen=True)
class MultiUpdate(MultiUpdateAdd):
    """The same with another way to combine, for A = 1."""

    combiner: indexing.Combiner

    def bind(self, site: Site, *arrays: Array) -> Launch:
        [table], [updates], indices = arrays

        def launch(seed: int) -> None:
            rows = _local_rows(indices, site.shapes[0][1], site.corners[0][1])
            held = (rows >= 0) & (rows < len(table))
            indexing.scatter(self.combiner, table, rows[held], updates[held])

        return launch

    def describe(self) -> str:
        return f"multiUpdate {self.combiner}"


def _local_rows(indices: Array, extent: int, first: int) -> Array:
    return indexing.checked_indices(indices, extent) - first


def lookup_cycles(target: Target, lookups: Array, width: Array) -> Array:
    """PopLibs' estimate, taking every index to be on this tile, since cost may not depend on data."""
    vertex = target.vertex["lookup"]
    each = vertex["index"] + vertex["pair"] * np.ceil(width / 2)
    return np.asarray(target.workers * (vertex["setup"] + np.ceil(lookups / target.workers) * each))


def gather(
    g: Graph, table: Tensor, indices: Tensor, axis: int = 0, name: str = "gather", *, stays: bool = False
) -> Tensor:
    """np.take. An index out of range is refused when the program runs.

    A table that `stays` is read on the tiles that hold it, if that moves less than the usual plan does.
    """
    rows, shape = _as_rows(table, indices, axis, name)
    out = g.variable(table.dtype, (rows.shape[0], indices.size, rows.shape[2]), name)
    if out.size:
        grid = _plan(rows.shape, indices.size, table.dtype, g.target, g.tiles, share_rows=True)
        g.suggest(rows, lambda: grid.table_layout)
        if stays and cheaper_where_held(rows.layout, indices.size, grid.table, grid.updates):
            grid = _where_held(rows.layout, indices.size)
        if (split := grid.tiles.shape[0]) == 1:
            answers = out[None]
        else:
            answers = g.variable(out.dtype, (split, *out.shape), f"{name}/partials", partial_axes=(0,))
        g.suggest(answers, lambda: grid.answers_layout)
        operands = Operand(rows, grid.table), _index_operand(g, indices, grid, name)
        g.execute(name, MultiSlice(), Operand(answers, grid.answers, Access.OUTPUT), *operands)
        if split > 1:
            reduce_into(g, out[None], answers, "bitwise_or", 1.0, f"{name}/merge")
    return out.reshape(shape)


def scatter_add(
    g: Graph,
    table: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    name: str = "scatterAdd",
    *,
    stays: bool = False,
) -> None:
    """Add each update to the table, where `gather` would have read it.

    A table that `stays` is written on the tiles that hold it, if that moves less than the usual plan does.
    """
    _update(g, MultiUpdateAdd(), table, indices, updates, axis, name, stays)


def scatter(
    g: Graph,
    table: Tensor,
    indices: Tensor,
    updates: Tensor,
    combiner: indexing.Combiner,
    name: str = "scatter",
    *,
    stays: bool = False,
) -> None:
    """Combine each update into a row of the table, in some other way than by adding."""
    _update(g, MultiUpdate(combiner), table, indices, updates, 0, name, stays)


def _update(
    g: Graph,
    codelet: Codelet,
    table: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int,
    name: str,
    stays: bool,
) -> None:
    rows, shape = _as_rows(table, indices, axis, name)
    if updates.shape != shape:
        raise Error(f"{name}: {updates} is not the shape of {table} at {indices}")
    if updates.size:
        grid = _plan(rows.shape, indices.size, table.dtype, g.target, g.tiles, share_rows=False)
        g.suggest(rows, lambda: grid.table_layout)
        if stays and (near := cheaper_where_held(rows.layout, indices.size, grid.table, grid.updates)):
            asked = Boxes.grid(near[0].tiles, [(0, indices.size)])
            grid = replace(grid, table=near[0], updates=near[1], indices=asked)
        terms = Operand(updates.reshape((rows.shape[0], indices.size, rows.shape[2])), grid.updates)
        operands = Operand(rows, grid.table, Access.INOUT), terms, _index_operand(g, indices, grid, name)
        g.execute(name, codelet, *operands)


def cheaper_where_held(
    layout: Layout, count: int, blocks: Boxes, updates: Boxes
) -> tuple[Boxes, Boxes] | None:
    """The blocks of a table that the tiles hold, and what each needs of `count` updates along axis 1.

    None if a tile gets less by the planned `blocks` and `updates`, for which the table goes there and back.
    """
    held = holdings(layout)
    low, high = held.low.copy(), held.high.copy()
    low[:, 1], high[:, 1] = 0, count
    needed = Boxes(held.tiles, low, high)
    planned = 2 * blocks.sizes.max() + updates.sizes.max()
    return (held, needed) if np.bincount(held.tiles, needed.sizes).max() < planned else None


def _index_operand(g: Graph, indices: Tensor, grid: _Grid, name: str) -> Operand:
    """A tile gets a message from each holder of its indices, so finely spread ones are collected first."""
    indices, collected = indices.flatten(), g.balanced((indices.size,), indices.dtype)
    holders, readers = indices.layout.tiles.size, grid.tiles.shape[2]
    if (holders - collected.tiles.size) / readers > mapping.USUAL_MESSAGES:
        scattered, indices = indices, g.variable(indices.dtype, indices.shape, name, layout=collected)
        g.append(Copy(scattered, indices, "the indices lie on many tiles, and each goes to many"))
    return Operand(indices, grid.indices)


def _as_rows(table: Tensor, indices: Tensor, axis: int, name: str) -> tuple[Tensor, Shape]:
    """The table as [A, V, D], and the shape of what the indices pick from it."""
    if (
        not -table.rank <= axis < table.rank
        or indices.dtype.kind not in "iu"
        or (indices.size and not table.shape[axis])
    ):
        raise Error(f"{name}: cannot index axis {axis} of {table} with {indices}")
    before, (count, *after) = table.shape[:axis], table.shape[axis:]
    return table.reshape((math.prod(before), count, math.prod(after))), (*before, *indices.shape, *after)


@dataclass(frozen=True)
class _Grid:
    tiles: Array  # by pieces of V, A, n and D
    table: Boxes
    indices: Boxes
    updates: Boxes
    answers: Boxes
    table_layout: Layout
    answers_layout: Layout


@lru_cache(1024)
def _plan(
    shape: Shape, lookups: int, dtype: DType, target: Target, tiles: range, *, share_rows: bool
) -> _Grid:
    """The split with the fewest cycles for a gather. A scatter takes the like, and so the table's layout."""
    outer, count, width = shape
    item_bytes = device_bytes(dtype)
    grain = mapping.finest_grain(dtype)
    extents = count, outer, lookups if share_rows else 1, mapping.ceil_div(width, grain)
    options = mapping.all_splits(extents, len(tiles))
    v, a, n, d = np.ceil(np.array([count, outer, lookups, extents[3]]) / options).T
    row_pieces, sharers, block_bytes = options[:, 0], options[:, 2], v * a * d * grain * item_bytes
    # Each holder of a block costs every tile that shares it a message, so a small block has few.
    holders = np.minimum(np.ceil(block_bytes / mapping.LEAST_BYTES), sharers)
    fetching = exchange_cycles(target, device_bytes(INT64) * n + block_bytes * (sharers > 1))
    fetching += holders * target.multicast_gap_cycles * (sharers > 1)
    cycles = fetching * (options.prod(axis=1) > 1) + lookup_cycles(target, a * n, d * grain)
    answers = Share(a * n * d * grain, np.array(1), row_pieces, along_rows=False)
    cycles += reduction_cycles(target, dtype, dtype, answers) * (row_pieces > 1)
    cycles += _CROWDING_PRICE * np.maximum(block_bytes - _FREE_BYTES, 0)
    best = cycles.argmin()
    splits, kept = options[best].tolist(), int(holders[best])

    cuts = list(map(mapping.even_cuts, (count, outer, lookups, width), splits, (1, 1, 1, grain)))
    grid = np.array(tiles[: math.prod(splits)]).reshape(splits)
    homes = grid.transpose(1, 0, 3, 2)[..., np.arange(kept) * splits[2] // kept]
    return _grid_of(grid, cuts, mapping.shared_out([cuts[1], cuts[0], cuts[3]], homes, grain, 2))


def _where_held(table: Layout, lookups: int) -> _Grid:
    outer, rows, columns = table.cuts
    cuts = [rows, outer, np.array([0, lookups]), columns]
    return _grid_of(table.tiles.transpose(1, 0, 2)[:, :, None], cuts, table)


def _grid_of(grid: Array, cuts: list[Ints], table_layout: Layout) -> _Grid:
    pieces = np.arange(len(grid) + 1)
    (rows, batch, asked, columns), (piece, *_) = grid_spans(cuts), grid_spans([pieces, *cuts[1:]])
    return _Grid(
        grid,
        table=Boxes.grid(grid, [batch, rows, columns]),
        indices=Boxes.grid(grid, [asked]),
        updates=Boxes.grid(grid, [batch, asked, columns]),
        answers=Boxes.grid(grid, [piece, batch, asked, columns]),
        table_layout=table_layout,
        answers_layout=Layout([pieces, *cuts[1:]], grid, 3),
    )
