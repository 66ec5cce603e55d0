"""Ways to lay a tensor out when nothing dictates its layout."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape, device_bytes
from ipusim.errors import Error
from ipusim.tile.layout import UNMAPPED, Layout, last_long_axis, widths

LEAST_BYTES = 128  # on a tile, below which spreading a tensor costs more code than it saves data
USUAL_MESSAGES = 64  # of a tile in one exchange; a real ViT's matmuls take 30 to 80


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def finest_grain(dtype: DType) -> int:
    """The fewest that are worth cutting apart: a word, which a tile can store alone, or a vector of floats.

    So floats and halves are cut alike, and the narrower never gets the worse layout.
    """
    return max(2, 4 // device_bytes(dtype))


def even_cuts(extent: int, parts: int, grain: int = 1) -> Ints:
    """Boundaries of `parts` pieces, as equal as whole grains allow."""
    grains = ceil_div(extent, grain)
    return np.minimum(np.arange(parts + 1) * grains // max(parts, 1) * grain, extent)


@lru_cache(4096)
def useful_splits(extent: int, most: int) -> Ints:
    """The numbers of pieces, up to `most`, that make the largest piece smaller than any fewer would."""
    counts = np.arange(1, max(min(extent, most), 1) + 1)
    largest = -(-extent // counts)
    return counts.compress(np.append(True, largest[1:] < largest[:-1]))


def thinned(counts: Ints) -> Ints:
    """Of rising counts, the largest in each step of 10%: finer choices barely change a plan's cost."""
    step = np.floor(np.log(counts) / np.log(1.1))
    return counts.compress(np.append(step[1:] != step[:-1], True))


def all_choices(counts: Sequence[Ints], most: int) -> Ints:
    """Rows of an index into each of `counts`, for every choice whose product is at most `most`."""
    rows, totals = np.zeros((1, 0), np.int64), np.ones(1, np.int64)
    for each in counts:
        row, choice = np.nonzero(np.multiply.outer(totals, each) <= most)
        rows, totals = np.column_stack([rows[row], choice]), totals[row] * each[choice]
    return rows


def all_splits(extents: Shape, most: int) -> Ints:
    """Rows of pieces along each axis, `most` in all."""
    counts = [thinned(useful_splits(extent, most)) for extent in extents]
    return np.column_stack(
        [each[chosen] for each, chosen in zip(counts, all_choices(counts, most).T, strict=True)]
    )


def linear(shape: Shape, tiles: range, grain: int, least: int) -> Layout:
    """Poplar's mapping: row-major runs of whole grains, on as few tiles as give the smallest maximum."""
    if not (size := math.prod(shape)):
        return Layout.uniform(shape, UNMAPPED)
    grains = ceil_div(size, grain)
    enough = max(1, grains // max(1, ceil_div(least, grain)))
    used = ceil_div(grains, ceil_div(grains, min(len(tiles), enough)))
    flat = Layout([even_cuts(size, used, grain)], np.array(tiles[:used]), 0)
    return flat.reshape(shape).with_inner(last_long_axis(shape))


@lru_cache(4096)
def balanced(shape: Shape, tiles: range, grain: int, least: int, offset: int = 0) -> Layout:
    """One block a tile, from the tile `offset` on and wrapping round. Unlike `linear`, a small grid."""
    if not (size := math.prod(shape)):
        return Layout.uniform(shape, UNMAPPED)
    inner = last_long_axis(shape)
    extents = tuple(map(ceil_div, shape, _grains(len(shape), inner, grain)))
    splits = best_splits(extents, min(len(tiles), max(1, size // least)))
    return grid(shape, splits, tiles, inner, grain, offset)


def grid(shape: Shape, splits: Shape, tiles: range, inner: int | None, grain: int, offset: int = 0) -> Layout:
    """So many even pieces along each axis, one block a tile. Those of `inner` are whole grains."""
    table = tiles.start + (offset + np.arange(math.prod(splits))) % len(tiles)
    cuts = map(even_cuts, shape, splits, _grains(len(shape), inner, grain))
    return Layout(list(cuts), table.reshape(splits), inner)


def _grains(rank: int, inner: int | None, grain: int) -> list[int]:
    return [grain if axis == inner else 1 for axis in range(rank)]


class RowGrids(NamedTuple):
    """Grids over a tensor whose rows lie along some of its axes. Each array has an entry for each grid."""

    rows: Ints  # that the largest block crosses
    length: Ints  # of its piece of each
    pieces: Ints  # of a whole row
    splits: Ints  # a row of pieces along each axis


@lru_cache(256)
def row_grids(shape: Shape, axes: tuple[int, ...], inner: int | None, grain: int, most: int) -> RowGrids:
    """Those on up to `most` tiles that no other beats, by rising tiles. More tiles only add to them."""
    grains = np.array(_grains(len(shape), inner, grain), np.int64)
    is_along = np.isin(np.arange(len(shape)), axes)
    frontiers, blocks = [], []
    for extents in (np.where(is_along, 1, shape), np.where(is_along, shape, 1)):
        counts = -(-extents // grains)
        frontiers.append(split_frontier(tuple(counts.tolist()), most))
        blocks.append(np.minimum(-(-counts // frontiers[-1]) * grains, extents).prod(axis=1))
    across, along = (each.prod(axis=1) for each in frontiers)
    pairs = all_choices([across, along], most)
    pairs = pairs[np.argsort(across[pairs[:, 0]] * along[pairs[:, 1]], kind="stable")]
    i, j = pairs.T
    return RowGrids(blocks[0][i], blocks[1][j], along[j], frontiers[0][i] * frontiers[1][j])


def best_splits(extents: Shape, most: int) -> Shape:
    """Pieces along each axis, `most` in all, for the smallest block. Outer axes are cut by preference."""
    return tuple(split_frontier(extents, most)[-1].tolist())


@lru_cache(4096)
def split_frontier(extents: Shape, most: int) -> Ints:
    """Rows of pieces along each axis, by rising total, each with a smaller block than all before it."""
    rows, totals, blocks = np.ones((1, 0), np.int64), np.ones(1, np.int64), np.ones(1, np.int64)
    for extent in extents:
        counts = useful_splits(extent, most)
        row, count = np.nonzero(np.multiply.outer(totals, counts) <= most)
        pieces = counts[count]
        totals, blocks = totals[row] * pieces, blocks[row] * -(-extent // pieces)
        order = np.lexsort((pieces, blocks, totals))
        best_before = np.minimum.accumulate(np.append(np.inf, blocks[order]))[:-1]
        order = order[blocks[order] < best_before]
        rows, totals, blocks = np.column_stack([rows[row], pieces])[order], totals[order], blocks[order]
    return rows


def shared_out(cuts: Sequence[Ints], users: Array, grain: int, inner: int | None) -> Layout:
    """Divide each cell of a grid among the tiles that use it, which `users` lists along its last axis."""
    count = users.shape[-1]
    grains = _grains(len(cuts), inner, grain)
    widest = tuple(ceil_div(int(widths(each).max()), grain) for each, grain in zip(cuts, grains, strict=True))
    splits = best_splits(widest, count)
    finer, cells, parts = [], [], []
    for each, pieces, step in zip(cuts, splits, grains, strict=True):
        within = np.outer(-(-widths(each) // step), np.arange(pieces)) // pieces * step
        edges = np.append(each[:-1, None] + within, each[-1])
        filled = widths(edges).nonzero()[0]
        finer.append(edges[np.append(filled, -1)])
        cells.append(filled // pieces)
        parts.append(filled % pieces)
    cell = np.ravel_multi_index(np.ix_(*cells), users.shape[:-1]) if cuts else 0
    part = np.ravel_multi_index(np.ix_(*parts), splits) if cuts else 0
    # Cells too small to go round take turns, so that the first users do not end up with everything.
    return Layout(finer, users.reshape(-1, count)[cell, (cell * math.prod(splits) + part) % count], inner)


@lru_cache(4096)
def collapsed(layout: Layout, axes: tuple[int, ...], grain: int, for_all: bool = False) -> Layout:
    """The layout with extent 1 on `axes`, each element on one of the tiles that held its row.

    It suits the result of a reduction over those axes, and an operand that is broadcast along them. That
    is `for_all` those tiles, which get a message from each holder, so small pieces are kept few.
    """
    kept = [axis for axis in range(len(layout.shape)) if axis not in axes]
    cuts = [np.array([0, 1]) if axis in axes else each for axis, each in enumerate(layout.cuts)]
    users = layout.tiles.transpose(*kept, *axes).reshape(*(len(each) - 1 for each in cuts), -1)
    shape = tuple(int(each[-1]) for each in cuts)
    if math.prod(shape) == 1:  # or the sums of all tensors would meet on one tile, and fill it with code
        users = np.roll(users, -sum(layout.shape), -1)
    elif for_all:
        largest = math.prod(int(widths(each).max()) for each in cuts)
        most = max(USUAL_MESSAGES, largest // (LEAST_BYTES // 4))
        users = users[..., :: ceil_div(users.shape[-1], most)]
    return shared_out(cuts, users, grain, layout.inner if layout.inner in kept else last_long_axis(shape))


@lru_cache(4096)
def shifted(layout: Layout, tiles: int) -> Layout:
    """The same layout, that many tiles further on."""
    table = layout.tiles + np.int32(tiles) * (layout.tiles >= 0)
    moved = Layout(layout.cuts, table, layout.inner, layout.grouping)
    moved.elements = layout.elements.shifted(tiles)
    return moved


def stacked(layout: Layout, members: int) -> Layout:
    """With a new first axis, along which each tile has the same part of every member's slice."""
    return layout.reshape((1, *layout.shape)).broadcast((members, *layout.shape))


def unmapped(shape: Shape) -> Layout:
    return Layout.uniform(shape, UNMAPPED)


filled_in = lru_cache(4096)(Layout.over)


def from_intervals(shape: Shape, intervals: Sequence[Sequence[range]]) -> Layout:
    """The layout in which tile t holds the runs `intervals[t]` of the flattened tensor."""
    if not all(isinstance(held, Sequence) and all(isinstance(x, range) for x in held) for held in intervals):
        raise Error("a mapping is a list of ranges for each tile, such as [[range(0, 8)], [range(8, 16)]]")
    size = math.prod(shape)
    runs = sorted((run.start, run.stop, tile) for tile, held in enumerate(intervals) for run in held if run)
    starts, stops, tiles = np.array(runs, np.int64).reshape(-1, 3).T
    strided = any(run.step != 1 for held in intervals for run in held)
    if strided or (np.append(starts, size) < np.append(0, stops)).any():
        raise Error(f"a mapping needs runs of step 1 that do not overlap, inside 0 to {size}")
    cuts = np.unique([0, size, *starts, *stops])
    table = np.full(len(cuts) - 1, UNMAPPED)
    table[np.searchsorted(cuts, starts)] = tiles
    return Layout([cuts], table, 0).reshape(shape).with_inner(last_long_axis(shape))


def to_intervals(layout: Layout, tile_count: int) -> list[list[range]]:
    flat = layout.reshape((math.prod(layout.shape),))
    intervals: list[list[range]] = [[] for _ in range(tile_count)]
    for tile, (start, stop) in zip(flat.tiles.tolist(), pairwise(flat.cuts[0].tolist()), strict=True):
        if tile >= 0:
            intervals[tile].append(range(start, stop))
    return intervals
