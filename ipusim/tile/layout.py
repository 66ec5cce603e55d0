"""Which tile holds each element of a tensor, as a grid of cells.

  cuts[1] =  0   2     5       Any mapping is a grid with enough cuts, and every view of a grid is a grid.
cuts[0] = 0  +---+-----+       So there is one representation and no fallback. Work is in proportion to
             | 7 |  8  |       the cells, never the elements, and layouts are kept in their coarsest form:
          3  +---+-----+       what a reshape has to cut up, its inverse joins again.
             | 9 |  7  |
          4  +---+-----+

The dear case is a reshape that cuts across rows, where the cells can grow to one for each row and tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, reduce
from weakref import WeakValueDictionary

import numpy as np

from ipusim.dtypes import Array, Ints, Shape
from ipusim.tile._counting import needless_cuts
from ipusim.tile.pertile import PerTile

UNMAPPED = -1
EVERYWHERE = -2  # padding and other fills, which any tile makes for itself


class Layout:
    """Immutable and interned: equal layouts are one object, which makes them cheap cache keys."""

    shape: Shape
    cuts: tuple[Ints, ...]
    """For each axis, the boundaries of its cells, from 0 to the extent."""
    tiles: Array
    """The tile of each cell."""
    inner: int | None
    """The axis along which elements are neighbours in tile memory. None if no axis is."""
    grouping: int
    """A tile stores the inner axis in groups of this many, with the other axes between them. 0: whole."""

    def __new__(cls, cuts: Sequence[Array], tiles: Array, inner: int | None, grouping: int = 0) -> Layout:
        grouping *= inner is not None
        cuts, tiles = _coarsest(list(cuts), np.asarray(tiles, np.int32, order="C"))
        raw_tiles, raw_cuts = tiles.tobytes(), [np.asarray(each, np.int64).tobytes() for each in cuts]
        key = (inner, grouping, raw_tiles, *raw_cuts)
        if (layout := _INTERNED.get(key)) is None:
            layout = _INTERNED[key] = super().__new__(cls)
            layout.cuts = tuple(np.frombuffer(each, np.int64) for each in raw_cuts)
            layout.tiles = np.frombuffer(raw_tiles, np.int32).reshape(tiles.shape)
            layout.shape = tuple(int(each[-1]) for each in cuts)
            layout.inner, layout.grouping = inner, grouping
        return layout

    @staticmethod
    @lru_cache(4096)
    def uniform(shape: Shape, tile: int) -> Layout:
        cuts = [np.array([0, extent] if extent else [0]) for extent in shape]
        return Layout(cuts, np.full([len(each) - 1 for each in cuts], tile), last_long_axis(shape))

    def __repr__(self) -> str:
        return f"{'x'.join(map(str, self.tiles.shape)) or 1} cells on {len(self.elements.tiles())} tiles"

    @cached_property
    def is_complete(self) -> bool:
        return not (self.tiles == UNMAPPED).any()

    @cached_property
    def elements(self) -> PerTile:
        """How many each tile holds."""
        sizes = reduce(np.multiply.outer, map(widths, self.cuts), np.ones((), np.int64))
        held = self.tiles >= 0
        return PerTile.tally(self.tiles[held], np.asarray(sizes)[held])

    def owners(self) -> Array:
        """The tile of every element."""
        owners = self.tiles
        for axis, cuts in enumerate(self.cuts):
            owners = owners.repeat(widths(cuts), axis)
        return owners

    def with_inner(self, inner: int | None) -> Layout:
        return self if inner == self.inner else Layout(self.cuts, self.tiles, inner)

    def grouped(self, grouping: int) -> Layout:
        return self if grouping == self.grouping else Layout(self.cuts, self.tiles, self.inner, grouping)

    def serves_as(self, wanted: Layout) -> bool:
        """Whether it is that layout. An inner axis of length 1 orders nothing, and views forget it."""
        if wanted.inner is not None and wanted.shape[wanted.inner] == 1:
            return self.with_inner(None) is wanted.with_inner(None)
        return self is wanted

    def over(self, below: Layout) -> Layout:
        """This layout, and `below` wherever this one is unmapped."""
        if self.is_complete:
            return self
        cuts = [distinct(ours, theirs) for ours, theirs in zip(self.cuts, below.cuts, strict=True)]
        top = self._on_grid(cuts)
        first = self if self.elements else below
        return Layout(cuts, np.where(top == UNMAPPED, below._on_grid(cuts), top), first.inner, first.grouping)

    def transpose(self, perm: Sequence[int]) -> Layout:
        inner = None if self.inner is None else list(perm).index(self.inner)
        return Layout([self.cuts[axis] for axis in perm], self.tiles.transpose(perm), inner, self.grouping)

    def broadcast(self, shape: Shape) -> Layout:
        """To a shape of the same rank."""
        if 0 in shape:
            return Layout.uniform(shape, UNMAPPED)
        cuts = [np.append(each[:-1], extent) for each, extent in zip(self.cuts, shape, strict=True)]
        return Layout(cuts, self.tiles, self.inner, self.grouping)

    def slice(self, ranges: Sequence[range]) -> Layout:
        cuts, tiles = list(self.cuts), self.tiles
        for axis, kept in enumerate(ranges):
            ahead = cuts[axis] - kept.start
            crossings = -(-ahead // kept.step) if kept.step > 0 else ahead // kept.step + 1
            new = distinct(crossings.clip(0, len(kept)), [0, len(kept)])
            tiles = tiles.take(_cell_of(cuts[axis], kept.start + new[:-1] * kept.step), axis)
            cuts[axis] = new
        unbroken = self.inner is not None and ranges[self.inner].step == 1 and len(ranges[self.inner]) > 1
        return Layout(cuts, tiles, self.inner if unbroken else None, self.grouping)

    def unslice(self, ranges: Sequence[range], shape: Shape) -> Layout:
        """The layout of `shape` whose slice this is, unmapped outside the slice."""
        if 0 in self.shape:
            return Layout.uniform(shape, UNMAPPED)
        cuts, tiles = list(self.cuts), self.tiles
        for axis, kept in enumerate(ranges):
            if abs(kept.step) == 1:
                edges = kept.start + cuts[axis] * kept.step + (kept.step < 0)
            else:
                edges = np.add.outer(np.array(kept), [0, 1])
            new = distinct(edges.ravel(), [0, shape[axis]])
            index, between = np.divmod(new[:-1] - kept.start, kept.step)
            inside = (between == 0) & (index >= 0) & (index < len(kept))
            tiles = tiles.take(_cell_of(cuts[axis], index * inside), axis)
            np.moveaxis(tiles, axis, 0)[~inside] = UNMAPPED
            cuts[axis] = new
        return Layout(cuts, tiles, last_long_axis(shape) if self.inner is None else self.inner, self.grouping)

    def reshape(self, shape: Shape) -> Layout:
        if 0 in shape:
            return Layout.uniform(shape, UNMAPPED)
        cuts: list[Ints] = []
        tiles, inner = self.tiles, None
        for old, new in reshape_groups(self.shape, shape):
            at = len(cuts)  # the axes before this one are new already
            flat, tiles = _merge(self.cuts[old.start : old.stop], tiles, at)
            parts, tiles = _split(flat, shape[new.start : new.stop], tiles, at)
            cuts += parts
            if self.inner is not None and self.inner == last_long_axis(self.shape, old):
                inner = last_long_axis(shape, new)
        return Layout(cuts, tiles, inner, self.grouping)

    @staticmethod
    def concat(parts: Sequence[Layout], axis: int) -> Layout:
        cuts = [distinct(*each) for each in zip(*(part.cuts for part in parts), strict=True)]
        tiles = [part._on_grid([*cuts[:axis], part.cuts[axis], *cuts[axis + 1 :]]) for part in parts]
        cuts[axis] = np.concatenate([[0], *(widths(part.cuts[axis]) for part in parts)]).cumsum()
        largest = max(parts, key=lambda part: part.elements.total())
        return Layout(cuts, np.concatenate(tiles, axis), largest.inner, largest.grouping)

    def _on_grid(self, finer: Sequence[Ints]) -> Array:
        tiles = self.tiles
        for axis, cuts in enumerate(finer):
            if len(cuts) != len(self.cuts[axis]):
                tiles = tiles.take(_cell_of(self.cuts[axis], cuts[:-1]), axis)
        return tiles


_INTERNED: WeakValueDictionary[object, Layout] = WeakValueDictionary()


def last_long_axis(shape: Shape, among: Sequence[int] | None = None) -> int | None:
    """The axis that is contiguous in row-major order."""
    return max(
        (axis for axis in (range(len(shape)) if among is None else among) if shape[axis] > 1), default=None
    )


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements on both sides. An axis of 1 pairs with none."""
    i = j = 0
    while i < len(old) or j < len(new):
        if i < len(old) and old[i] == 1:
            end_i, end_j = i + 1, j
        elif j < len(new) and new[j] == 1:
            end_i, end_j = i, j + 1
        else:
            end_i, end_j = i + 1, j + 1
            while (left := math.prod(old[i:end_i])) != (right := math.prod(new[j:end_j])):
                end_i, end_j = (end_i + 1, end_j) if left < right else (end_i, end_j + 1)
        yield range(i, end_i), range(j, end_j)
        i, j = end_i, end_j


def distinct(*numbers: Ints | list[int]) -> Ints:
    """Of them all, in order. np.unique hashes them first, which takes several times as long."""
    ordered = np.concatenate(numbers)
    ordered.sort()
    new = np.empty(len(ordered), bool)
    new[:1], new[1:] = True, ordered[1:] != ordered[:-1]
    return ordered[new]


def widths(cuts: Ints) -> Ints:
    return cuts[1:] - cuts[:-1]


def _cell_of(cuts: Ints, indices: Array) -> Ints:
    return cuts.searchsorted(indices, "right") - 1


def _merge(axes: Sequence[Ints], tiles: Array, at: int) -> tuple[Ints, Array]:
    """Join the axes from `at` on. Where an inner axis is cut, every index of the outer needs those cuts."""
    if not axes:
        return np.array([0, 1]), tiles.reshape(*tiles.shape[:at], 1, *tiles.shape[at:])
    cuts = axes[0]
    for inner in axes[1:]:
        rows, width = cuts[-1], inner[-1]
        if len(inner) > 2:
            tiles = tiles.repeat(widths(cuts), at)
            cuts = np.append(np.add.outer(np.arange(rows) * width, inner[:-1]), rows * width)
        else:
            cuts = cuts * width
        tiles = tiles.reshape(*tiles.shape[:at], len(cuts) - 1, *tiles.shape[at + 2 :])
    return cuts, tiles


def _split(cuts: Ints, extents: Sequence[int], tiles: Array, at: int) -> tuple[list[Ints], Array]:
    """Divide axis `at` into axes of these extents. A cut within a row sets that row apart."""
    if not extents:
        return [], tiles.squeeze(at)
    parts = []
    for index in range(len(extents) - 1):
        width = math.prod(extents[index + 1 :])
        outer, inner = distinct(cuts // width, -(-cuts // width)), distinct(cuts % width, [width])
        tiles = tiles.take(_cell_of(cuts, np.add.outer(outer[:-1] * width, inner[:-1])), at + index)
        parts.append(outer)
        cuts = inner
    return [*parts, cuts], tiles


def _coarsest(cuts: list[Array], tiles: Array) -> tuple[list[Array], Array]:
    """Drop every cut that has the same tiles on both sides."""
    for axis, count in enumerate(tiles.shape):
        if count > 1 and (needless := needless_cuts(tiles.ravel(), tiles.shape, axis)):
            kept = np.ones(count + 1, bool)
            kept[needless] = False
            cuts[axis], tiles = cuts[axis][kept], tiles.compress(kept[:-1], axis)
    return cuts, tiles
