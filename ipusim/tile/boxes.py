"""The block of a tensor that each vertex of a family works on."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from ipusim.dtypes import Array, Ints, Shape
from ipusim.tile._counting import join_cells
from ipusim.tile.layout import Layout

Span: TypeAlias = tuple[Array | int, Array | int]


class Boxes:
    """Vertex v runs on `tiles[v]` and touches the elements from `low[v]` up to `high[v]`.

    Boxes may overlap or coincide. Like layouts, they are immutable and interned.
    """

    tiles: Ints
    low: Ints
    high: Ints
    inner: int | None
    """The axis that the vertex needs contiguous in memory, if it cares."""
    grouping: int
    """The groups in which it needs that axis stored, as in a layout; 0 if it does not care."""

    def __new__(
        cls, tiles: Array, low: Array, high: Array, inner: int | None = None, grouping: int = 0
    ) -> Boxes:
        raw = [np.asarray(each, np.int64).tobytes() for each in (tiles, low, high)]
        key = (inner, grouping, low.shape, *raw)
        if (boxes := _INTERNED.get(key)) is None:
            boxes = _INTERNED[key] = super().__new__(cls)
            boxes.tiles = np.frombuffer(raw[0], np.int64)
            boxes.low, boxes.high = (np.frombuffer(each, np.int64).reshape(low.shape) for each in raw[1:])
            boxes.inner, boxes.grouping = inner, grouping
        return boxes

    @staticmethod
    def grid(tiles: Array, spans: Sequence[Span], inner: int | None = None, grouping: int = 0) -> Boxes:
        """Vertices arranged like `tiles`. Each axis has a (low, high) that broadcasts against it."""
        bounds = np.empty((2, *tiles.shape, len(spans)), np.int64)
        for axis, (low, high) in enumerate(spans):
            bounds[0, ..., axis], bounds[1, ..., axis] = low, high
        low, high = bounds.reshape(2, tiles.size, len(spans))
        return Boxes(tiles.ravel(), low, high, inner, grouping)

    @staticmethod
    def whole(shape: Shape, tile: int) -> Boxes:
        return Boxes.grid(np.array([tile]), [(0, extent) for extent in shape])

    def __len__(self) -> int:
        return len(self.tiles)

    @cached_property
    def extents(self) -> Ints:
        return self.high - self.low

    @cached_property
    def sizes(self) -> Ints:
        return np.asarray(self.extents.prod(axis=1))

    def shifted(self, tiles: int) -> Boxes:
        return _shifted(self, tiles) if tiles else self

    def block(self, vertex: int, array: Array) -> Array:
        """The vertex's part of the whole operand, as a view."""
        index = tuple(map(slice, self.low[vertex].tolist(), self.high[vertex].tolist()))
        return array[index] if index else array


_INTERNED: WeakValueDictionary[object, Boxes] = WeakValueDictionary()


@lru_cache(4096)
def _shifted(boxes: Boxes, tiles: int) -> Boxes:
    return Boxes(boxes.tiles + tiles, boxes.low, boxes.high, boxes.inner, boxes.grouping)


@lru_cache(4096)
def projected(boxes: Boxes, shape: Shape) -> Boxes:
    """The same vertices' boxes in a tensor of `shape` that is broadcast along its axes of extent 1."""
    single = np.array(shape, np.int64) == 1
    inner = None if boxes.inner is None or single[boxes.inner] else boxes.inner
    high = np.where(single, np.minimum(boxes.extents, 1), boxes.high)
    return Boxes(boxes.tiles, np.where(single, 0, boxes.low), high, inner, boxes.grouping)


def joined(several: Sequence[Boxes]) -> Boxes:
    """Boxes in one tensor, with one `inner`, as a single family."""
    if len(several) == 1:
        return several[0]
    tiles, low, high = map(np.concatenate, zip(*((b.tiles, b.low, b.high) for b in several), strict=True))
    return Boxes(tiles, low, high, several[0].inner, several[0].grouping)


@lru_cache(4096)
def holdings(layout: Layout, apart: Collection[int] = ()) -> Boxes:
    """What each tile holds. Neighbouring cells of one tile are joined, except along the axes kept `apart`."""
    table = layout.tiles.ravel()
    leads, low, high = join_cells(layout.cuts, table, apart)
    return Boxes(table[leads], low, high, layout.inner)


def grid_spans(cuts: Sequence[Ints]) -> list[Span]:
    """For vertices arranged by the pieces of these axes, the span of each axis."""
    columns = (each.reshape(-1, *[1] * (len(cuts) - 1 - axis)) for axis, each in enumerate(cuts))
    return [(each[:-1], each[1:]) for each in columns]
