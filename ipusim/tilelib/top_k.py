"""The k best of each row, as a tournament.

Each worker keeps a heap for one piece of a row. The pieces' winners, still in the order of their positions,
are the rows of the next round, until one piece is left.
"""

import math
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import INT64, Array, DType, is_float
from ipusim.kernels.indexing import ranking
from ipusim.kernels.numerics import Launch
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import holdings
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.tensor import Tensor, concat, full

_SHORTEST_PIECE = 64  # elements, below which a further round costs more than it saves


@dataclass(frozen=True)
class HeapSelect(Codelet):
    """values and positions [rows, pieces, k] from x [rows, pieces, n] and, after round one, x's positions."""

    largest: bool

    def bind(self, site: Site, *arrays: Array) -> Launch:
        values, positions, x, *earlier = arrays
        starts = (site.corners[2][1] + np.arange(x.shape[1]))[:, None] * x.shape[2]

        def launch(seed: int) -> None:
            best = ranking(x, values.shape[2], self.largest)
            values[...] = np.take_along_axis(x, best, -1)
            positions[...] = np.take_along_axis(earlier[0], best, -1) if earlier else best + starts

        return launch

    def cycles(self, target: Target, work: Workload) -> Array:
        """Every element is taken to sink through the whole heap, since cost may not depend on data."""
        (rows, pieces, length), k = work.boxes[2].extents.T, work.boxes[0].extents[:, 2]
        vertex = target.vertex["top_k"]
        each = vertex["piece"] + vertex["level"] * (length + k) * np.ceil(np.log2(k + 1))
        return work.total(target.workers * np.ceil(rows * pieces / target.workers) * each)


def top_k(g: Graph, x: Tensor, k: int, largest: bool = True, name: str = "topK") -> tuple[Tensor, Tensor]:
    """Along the last axis: the values in order, and their positions."""
    shape, rows = (*x.shape[:-1], k), math.prod(x.shape[:-1])
    if not rows * k:
        return g.variable(x.dtype, shape, name), g.variable(INT64, shape, name)
    field = [x.reshape((rows, x.shape[-1]))]
    while True:
        length = field[0].shape[1]
        pieces = max(1, min(length // max(4 * k, _SHORTEST_PIECE), len(g.tiles) * g.target.workers // rows))
        losers = _loser(x.dtype, largest), 0
        field = _round(
            g, [_cut(*each, pieces) for each in zip(field, losers, strict=False)], k, largest, name
        )
        if pieces == 1:
            return field[0].reshape(shape), field[1].reshape(shape)


def _loser(dtype: DType, largest: bool) -> float:
    if is_float(dtype):
        return -math.inf if largest else math.nan
    return np.iinfo(dtype).min if largest else np.iinfo(dtype).max


def _cut(x: Tensor, filler: float, pieces: int) -> Tensor:
    rows, length = x.shape
    return concat([x, full((rows, -length % pieces), filler, x.dtype)], 1).reshape((rows, pieces, -1))


def _round(g: Graph, field: list[Tensor], k: int, largest: bool, name: str) -> list[Tensor]:
    rows, pieces, length = field[0].shape
    grid = mapping.balanced((rows, pieces), g.tiles, 1, 1)
    reads, writes = (Layout([*grid.cuts, np.array([0, n])], grid.tiles[..., None], 2) for n in (length, k))
    winners = [g.variable(dtype, writes.shape, name, layout=writes) for dtype in (field[0].dtype, INT64)]
    g.suggest(field[0], lambda: reads)
    outputs = (Operand(y, holdings(writes), Access.OUTPUT) for y in winners)
    g.execute(name, HeapSelect(largest), *outputs, *(Operand(x, holdings(reads)) for x in field))
    return [y.reshape((rows, pieces * k)) for y in winners]
