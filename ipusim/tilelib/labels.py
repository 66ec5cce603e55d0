"""Read and write each row's element at its label, on the tile that holds it. No one-hot tensor is made."""

from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, Ints, wide_dtype
from ipusim.kernels.numerics import Launch
from ipusim.target import Target
from ipusim.tile.boxes import holdings, projected
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.tensor import Tensor, full
from ipusim.tilelib.gather import lookup_cycles
from ipusim.tilelib.reduce import partials_of, reduce_into


@dataclass(frozen=True)
class _AtLabels(Codelet):
    """Its operands are values [..., 1], the table [..., classes] and the labels [..., 1]."""

    first: int  # the class of the table's first column

    def cycles(self, target: Target, work: Workload) -> Array:
        return lookup_cycles(target, work.total(work.boxes[2].sizes), np.array(1))

    def _places(self, site: Site, table: Array, labels: Array) -> tuple[Array, tuple[Ints, ...]]:
        """Which rows have their label in this block, and the indices of those elements."""
        columns = labels - (self.first + site.corners[1][-1])
        held = (columns >= 0) & (columns < table.shape[-1])
        return held, (*held.nonzero()[:-1], columns[held])


@dataclass(frozen=True)
class ReadAtLabels(_AtLabels):
    def bind(self, site: Site, *arrays: Array) -> Launch:
        values, table, labels = arrays

        def launch(seed: int) -> None:
            held, places = self._places(site, table, labels)
            values[...] = 0
            values[held] = table[places]

        return launch


@dataclass(frozen=True)
class WriteAtLabels(_AtLabels):
    def bind(self, site: Site, *arrays: Array) -> Launch:
        values, table, labels = arrays

        def launch(seed: int) -> None:
            held, places = self._places(site, table, labels)
            table[places] = values[held]

        return launch


def read_at_labels(g: Graph, table: Tensor, labels: Tensor, first: int = 0, name: str = "pick") -> Tensor:
    """In float. It is 0 where the label is none of the table's classes, which start at `first`."""
    wide = wide_dtype(table.dtype)
    if not table.size:
        return full(labels.shape, 0, wide)
    classes = (table.rank - 1,)
    grid = g.balanced(table.shape, table.dtype) if table.has_repeats else g.layout(table)
    layout, reads, writes = partials_of(grid, classes)
    is_cut = layout.shape[-1] > 1
    found = g.variable(wide, layout.shape, name, layout=layout, partial_axes=classes * is_cut)
    operands = Operand(table, reads), Operand(labels, projected(reads, labels.shape))
    g.execute(name, ReadAtLabels(first), Operand(found, writes, Access.OUTPUT), *operands)
    if not is_cut:
        return found
    out = g.variable(wide, labels.shape, name)
    reduce_into(g, out, found, "add", 1.0, f"{name}/merge")
    return out


def write_at_labels(
    g: Graph, table: Tensor, labels: Tensor, values: Tensor, first: int = 0, name: str = "put"
) -> None:
    if table.size:
        blocks = holdings(g.layout(table))
        rows = projected(blocks, labels.shape)
        operands = Operand(values, rows), Operand(table, blocks, Access.INOUT), Operand(labels, rows)
        g.execute(name, WriteAtLabels(first), *operands)
