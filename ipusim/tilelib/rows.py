"""Work that takes a whole row at a time: look-ups and writes within rows, and Fourier transforms.

The rows are spread over the tiles, so these suit rows that are short beside a tile's memory.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from ipusim.dtypes import DOUBLE, FLOAT, Array, Shape
from ipusim.kernels import fourier, indexing
from ipusim.kernels.numerics import Launch
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import Boxes, holdings
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.tensor import Tensor
from ipusim.tilelib.elementwise import cast
from ipusim.tilelib.gather import cheaper_where_held, lookup_cycles

_FEWEST_LOOKUPS = 64  # on a tile, below which sending it the row costs more than it saves


@dataclass(frozen=True)
class SliceInRows(Codelet):
    """out [rows, n] from table [rows, V] and indices [rows, n]."""

    def bind(self, site: Site, *arrays: Array) -> Launch:
        out, table, indices = arrays
        return lambda seed: np.copyto(out, indexing.gather_in_rows(table, indices))

    def cycles(self, target: Target, work: Workload) -> Array:
        return work.total(lookup_cycles(target, work.boxes[0].sizes, np.array(1)))


@dataclass(frozen=True)
class UpdateInRows(Codelet):
    """table [rows, V] takes updates [rows, n] at indices [rows, n]."""

    combiner: indexing.Combiner

    def bind(self, site: Site, *arrays: Array) -> Launch:
        table, indices, updates = arrays

        def launch(seed: int) -> None:
            columns = indexing.checked_indices(indices, site.shapes[0][1]) - site.corners[0][1]
            held = np.nonzero((columns >= 0) & (columns < table.shape[1]))
            indexing.scatter(self.combiner, table, (held[0], columns[held]), updates[held])

        return launch

    def cycles(self, target: Target, work: Workload) -> Array:
        return work.total(lookup_cycles(target, work.boxes[1].sizes, np.array(4)))  # a read and a write

    def describe(self) -> str:
        return f"updateInRows {self.combiner}"


@dataclass(frozen=True)
class Butterflies(Codelet):
    """out from x, both [rows, 2 * length]. A worker takes a row through a stage for each prime factor."""

    length: int
    inverse: bool

    def bind(self, site: Site, *arrays: Array) -> Launch:
        out, x = arrays
        return lambda seed: np.copyto(
            out, fourier.transform(x.reshape(len(x), -1, 2), self.inverse).reshape(x.shape)
        )

    def cycles(self, target: Target, work: Workload) -> Array:
        vertex = target.vertex["fourier"]
        each = vertex["row"] + vertex["term"] * self.length * sum(_prime_factors(self.length))
        return work.total(target.workers * np.ceil(work.boxes[0].extents[:, 0] / target.workers) * each)

    def flops(self, work: Workload) -> int:
        return int(2.5 * math.log2(self.length) * work.boxes[0].sizes.sum())  # the customary 5 n log2 n


def _prime_factors(number: int) -> list[int]:
    factors = []
    for factor in range(2, math.isqrt(number) + 1):
        while number % factor == 0:
            factors.append(factor)
            number //= factor
    return factors + [number] * (number > 1)


def gather_in_rows(g: Graph, table: Tensor, indices: Tensor, name: str = "gatherInRows") -> Tensor:
    """np.take_along_axis, on the last axis. With few rows, several tiles get a copy of each."""
    table, asked = as_matrix(table), as_matrix(indices)
    out = g.variable(table.dtype, asked.shape, name)
    if out.size:
        rows, lookups = asked.shape
        copies = max(1, min(len(g.tiles) // rows, lookups // _FEWEST_LOOKUPS))
        for x in (out, asked, table):
            g.suggest(x, partial(_in_rows, g, x.shape, min(copies, x.shape[1]), copies))
        boxes = holdings(out.layout)
        whole = Boxes.grid(boxes.tiles, [(boxes.low[:, 0], boxes.high[:, 0]), (0, table.shape[1])])
        operands = Operand(out, boxes, Access.OUTPUT), Operand(table, whole), Operand(asked, boxes)
        g.execute(name, SliceInRows(), *operands)
    return out.reshape(indices.shape)


def scatter_in_rows(
    g: Graph,
    table: Tensor,
    indices: Tensor,
    updates: Tensor,
    combiner: indexing.Combiner,
    name: str = "scatterInRows",
    *,
    stays: bool = False,
) -> None:
    """Combine each update into the table, where `gather_in_rows` would have read it.

    `stays` is as in `scatter_add`.
    """
    if not updates.size:
        return
    table, indices, updates = map(as_matrix, (table, indices, updates))
    if stays:  # a long row is divided, so that every tile holds its share
        pieces = min(max(len(g.tiles) // table.shape[0], 1), table.shape[1])
        g.suggest(table, partial(_in_rows, g, table.shape, pieces, pieces))
        planned = (holdings(_in_rows(g, x.shape)) for x in (table, updates))
        if near := cheaper_where_held(table.layout, updates.shape[1], *planned):
            held, needed = near
            operands = Operand(table, held, Access.INOUT), Operand(indices, needed), Operand(updates, needed)
            g.execute(name, UpdateInRows(combiner), *operands)
            return
    _by_rows(g, name, UpdateInRows(combiner), Access.INOUT, table, indices, updates)


def fft(g: Graph, x: Tensor, inverse: bool = False, name: str = "fft") -> Tensor:
    """Along axis n of [..., n, 2]. It works in float at least."""
    wide = x if x.dtype in (FLOAT, DOUBLE) else cast(g, x, FLOAT, name)
    shape = math.prod(x.shape[:-2]), 2 * x.shape[-2]
    out = g.variable(wide.dtype, shape, name)
    if out.size:
        _by_rows(g, name, Butterflies(x.shape[-2], inverse), Access.OUTPUT, out, wide.reshape(shape))
    return (out if wide is x else cast(g, out, x.dtype, name)).reshape(x.shape)


def as_matrix(x: Tensor) -> Tensor:
    """With all its axes but the last joined into one."""
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _by_rows(g: Graph, name: str, codelet: Codelet, access: Access, out: Tensor, *inputs: Tensor) -> None:
    operands = []
    for x in (out, *inputs):
        layout = partial(_in_rows, g, x.shape)
        g.suggest(x, layout)
        operands.append(Operand(x, holdings(layout()), access if x is out else Access.INPUT))
    g.execute(name, codelet, *operands)


def _in_rows(g: Graph, shape: Shape, pieces: int = 1, tiles_a_row: int = 1) -> Layout:
    """Bands of rows, each cut into `pieces` for the first of its tiles."""
    bands = min(shape[0], len(g.tiles))
    tiles = np.array(g.tiles[: bands * tiles_a_row]).reshape(bands, tiles_a_row)[:, :pieces]
    return Layout([mapping.even_cuts(shape[0], bands), mapping.even_cuts(shape[1], pieces)], tiles, 1)
