"""A ring of tensors, whose slot is chosen when the program runs. Each slot has the tensor's own layout."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ipusim.dtypes import Array, device_bytes
from ipusim.kernels.numerics import Launch
from ipusim.target import Target
from ipusim.tile.boxes import Boxes, holdings
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.tensor import Tensor

_WORKER_CYCLES = 20  # guessed: reading the count, and finding the slot


@dataclass(frozen=True)
class DynamicSlice(Codelet):
    """Of a tensor, its ring and a count: copy between the tensor and the slot that the count falls on."""

    into_ring: bool

    def bind(self, site: Site, *arrays: Array) -> Launch:
        x, ring, count = arrays

        def launch(seed: int) -> None:
            slot = ring[count.item() % len(ring), ...]
            np.copyto(*((slot, x) if self.into_ring else (x, slot)))

        return launch

    def cycles(self, target: Target, work: Workload) -> Array:
        vectors = np.ceil(work.boxes[0].sizes * device_bytes(work.dtypes[0]) / target.vector_bytes)
        return work.total(target.workers * _WORKER_CYCLES + 2 * vectors)  # a load and a store

    def code(self, work: Workload) -> tuple[Hashable, int]:
        return self, 200  # guessed

    def describe(self) -> str:
        return "dynamicUpdate" if self.into_ring else "dynamicSlice"


def stash(g: Graph, x: Tensor, slots: int, count: Tensor, name: str = "stash") -> Tensor:
    """A new ring, whose slot `count % slots` this step fills with x."""
    layout = g.balanced(x.shape, x.dtype) if x.has_repeats else g.layout(x)
    ring = g.variable(x.dtype, (slots, *x.shape), name, layout=_stacked(layout, slots))
    _move(g, name, x, ring, count, layout, into_ring=True)
    return ring


def restore(g: Graph, ring: Tensor, count: Tensor, name: str = "restore") -> Tensor:
    """A new tensor with the contents of the slot `count % slots`."""
    x = g.clone(ring[0], name)
    _move(g, name, x, ring, count, x.layout, into_ring=False)
    return x


def _move(
    g: Graph, name: str, x: Tensor, ring: Tensor, count: Tensor, layout: Layout, *, into_ring: bool
) -> None:
    if x.size:
        own, slots, everywhere = _boxes(layout, ring.shape[0])
        access = (Access.INPUT, Access.INOUT) if into_ring else (Access.OUTPUT, Access.INPUT)
        operands = Operand(x, own, access[0]), Operand(ring, slots, access[1]), Operand(count, everywhere)
        g.execute(name, DynamicSlice(into_ring), *operands)


@lru_cache(1024)
def _stacked(layout: Layout, slots: int) -> Layout:
    inner = None if layout.inner is None else layout.inner + 1
    return Layout([np.array([0, slots]), *layout.cuts], layout.tiles[None], inner)


@lru_cache(1024)
def _boxes(layout: Layout, slots: int) -> tuple[Boxes, Boxes, Boxes]:
    own = holdings(layout)
    spans = [(0, slots), *zip(own.low.T, own.high.T, strict=True)]
    return own, Boxes.grid(own.tiles, spans, _stacked(layout, slots).inner), Boxes.grid(own.tiles, [])
