"""Stacks of tensors, whose slot is chosen when the program runs: a pipeline's stashes, and a loop's rows.

Every slot has the same layout, so one piece of code, and one exchange, serves them all.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ipusim.dtypes import Array, device_bytes
from ipusim.kernels.indexing import bind_slot_copy
from ipusim.kernels.numerics import Launch
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import Boxes, holdings
from ipusim.tile.compute import Access, Codelet, ComputeSet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.moves import Reshape
from ipusim.tile.program import Copy, Execute
from ipusim.tile.tensor import Tensor, Variable, full

_MOST_UNEVEN = 1.25  # the fullest tile of a row, over that of the thinnest layout


@dataclass(frozen=True)
class DynamicSlice(Codelet):
    """Of a tensor, its ring and a count: copy between the tensor and the slot that the count falls on."""

    into_ring: bool

    def bind(self, site: Site, *arrays: Array) -> Launch:
        x, ring, count = arrays
        return bind_slot_copy(x, ring, count, self.into_ring)

    def cycles(self, target: Target, work: Workload) -> Array:
        vectors = np.ceil(work.boxes[0].sizes * device_bytes(work.dtypes[0]) / target.vector_bytes)
        return work.total(target.workers * target.slot_worker_cycles + 2 * vectors)  # a load and a store

    def code(self, target: Target, work: Workload) -> tuple[Hashable, int]:
        return self, target.vertex_code_bytes

    def describe(self) -> str:
        return "dynamicUpdate" if self.into_ring else "dynamicSlice"


def stash(g: Graph, x: Tensor, slots: int, count: Tensor, name: str = "stash") -> Tensor:
    """A new ring, whose slot `count % slots` this step fills with x."""
    layout = g.balanced(x.shape, x.dtype) if x.has_repeats else g.layout(x)
    ring = g.variable(x.dtype, (slots, *x.shape), name, layout=_stacked(layout, slots))
    write_rows(g, [x], [ring], count, name)
    return ring


def restore(g: Graph, ring: Tensor, count: Tensor, name: str = "restore") -> Tensor:
    """A new tensor with the contents of the slot `count % slots`."""
    x = g.clone(ring[0], name)
    read_rows(g, [ring], [x], count, name)
    return x


def read_rows(g: Graph, rings: Sequence[Tensor], rows: Sequence[Tensor], count: Tensor, name: str) -> None:
    """In one step, fill each of `rows` from the slot `count % slots` of its ring."""
    _move(g, name, rows, rings, count, into_ring=False)


def write_rows(g: Graph, rows: Sequence[Tensor], rings: Sequence[Tensor], count: Tensor, name: str) -> None:
    _move(g, name, rows, rings, count, into_ring=True)


class Stacks:
    """Makes those of one loop. A row's memory counts `length` times, so it is spread as thinly as it goes."""

    def __init__(self, g: Graph, length: int) -> None:
        self._g, self._length = g, length
        self._next_tile = 0  # each starts where the last ended, so that short rows do not pile up

    def empty(self, row: Tensor, name: str) -> Tensor:
        """Of zeros."""
        stack = self._variable(row, name)
        if stack.size:
            self._g.append(Copy(full(stack.shape, 0, stack.dtype), stack, "a stack starts from zeros"))
        return stack

    def holding(self, rows: Tensor, row: Tensor) -> Tensor:
        """These rows as a stack. That takes a copy, unless they are one, or have no layout yet."""
        if not rows.size:
            return rows
        if isinstance(rows.source, Variable) and all(isinstance(move, Reshape) for move in rows.moves):
            self._g.suggest(rows, lambda: self._layout(row))
            if len(rows.layout.cuts[0]) == 2:
                return rows
        stack = self._variable(row, f"{rows.name}/rows")
        self._g.suggest(rows, lambda: stack.layout)
        self._g.append(Copy(rows, stack, "a loop needs every row on the same tiles"))
        return stack

    def _variable(self, row: Tensor, name: str) -> Tensor:
        layout = self._layout(row) if row.size and self._length else None
        return self._g.variable(row.dtype, (self._length, *row.shape), name, layout=layout)

    def _layout(self, row: Tensor) -> Layout:
        g, grain = self._g, self._g.grain(row.dtype)
        thinnest = mapping.balanced(row.shape, g.tiles, grain, grain, self._next_tile)
        if (
            not row.has_repeats
            and (own := g.layout(row)).elements.max() <= _MOST_UNEVEN * thinnest.elements.max()
        ):
            return _stacked(own, self._length)
        self._next_tile = (self._next_tile + thinnest.tiles.size) % len(g.tiles)
        return _stacked(thinnest, self._length)


def _move(
    g: Graph, name: str, rows: Sequence[Tensor], rings: Sequence[Tensor], count: Tensor, *, into_ring: bool
) -> None:
    """The vertices are where the rings are."""
    step = ComputeSet(name)
    access = (Access.INPUT, Access.INOUT) if into_ring else (Access.OUTPUT, Access.INPUT)
    for x, ring in zip(rows, rings, strict=True):
        if ring.size:
            own, slots, everywhere = _boxes(g.layout(ring[0]), ring.shape[0])
            operands = Operand(x, own, access[0]), Operand(ring, slots, access[1]), Operand(count, everywhere)
            step.add_family(DynamicSlice(into_ring), *operands)
            for operand in operands:
                g.layout(operand.tensor)
    if step.families:
        g.append(Execute(step))


@lru_cache(1024)
def _stacked(layout: Layout, slots: int) -> Layout:
    inner = None if layout.inner is None else layout.inner + 1
    return Layout([np.array([0, slots]), *layout.cuts], layout.tiles[None], inner, layout.grouping)


@lru_cache(1024)
def _boxes(layout: Layout, slots: int) -> tuple[Boxes, Boxes, Boxes]:
    own = holdings(layout)
    spans = [(0, slots), *zip(own.low.T, own.high.T, strict=True)]
    return own, Boxes.grid(own.tiles, spans, _stacked(layout, slots).inner), Boxes.grid(own.tiles, [])
