# cython: boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True, infer_types=True
"""Loops over tiles and cells. Cython compiles this file, and it also runs as it stands, for debugging.

A layout arrives as its `cuts` and its `table`, the tile of each cell in row-major order.
"""

from collections.abc import Collection, Sequence

import cython
import numpy as np

from ipusim.dtypes import Array, Ints, Shape

Numbers = cython.typedef(cython.const[cython.longlong][::1])
Corners = cython.typedef(cython.const[cython.longlong][:, ::1])
Table = cython.typedef(cython.const[cython.int][::1])


def tally(tiles: Numbers, counts: cython.const[cython.double][::1]) -> tuple[int, Ints]:
    """The lowest of `tiles`, and from there each tile's sum of `counts`, rounded up. One count serves all."""
    if not len(tiles) or len(counts) not in (1, len(tiles)):
        raise ValueError(f"{len(counts)} counts do not suit {len(tiles)} tiles")
    step: cython.Py_ssize_t = len(counts) > 1
    first, last = tiles[0], tiles[0]
    for i in range(len(tiles)):
        first, last = min(first, tiles[i]), max(last, tiles[i])
    on_tile: cython.double[::1] = (sums := np.zeros(last + 1 - first))
    for i in range(len(tiles)):
        on_tile[tiles[i] - first] += counts[i * step]
    return first, np.ceil(sums).astype(np.int64)


def needless_cuts(table: Table, grid: Shape, axis: int) -> list[int]:
    """The cuts along `axis` that have the same tiles on both sides."""
    count: cython.Py_ssize_t = grid[axis]
    after: cython.Py_ssize_t = 1
    for extent in grid[axis + 1 :]:
        after *= extent
    needless = []
    for cut in range(1, count):
        cell = cut * after
        while cell < len(table) and table[cell] == table[cell - after]:
            cell += 1
            if cell % after == 0:
                cell += (count - 1) * after
        if cell >= len(table):
            needless.append(cut)
    return needless


def join_cells(cuts: Sequence[Ints], table: Table, apart: Collection[int]) -> tuple[Array, Ints, Ints]:
    """Join neighbouring cells of one tile into boxes, innermost axis first, but not along those `apart`.

    Returns whether a box starts at each cell, and the corners of the boxes.
    """
    cells, rank = len(table), len(cuts)
    corners, starts = np.empty((2, cells, rank), np.int64), np.ones(cells, np.uint8)
    low: cython.longlong[:, ::1] = corners[0]
    high: cython.longlong[:, ::1] = corners[1]
    leads: cython.uchar[::1] = starts
    step: cython.Py_ssize_t = 1  # from a cell to its neighbour along the axis
    for axis in reversed(range(rank if cells else 0)):
        edges: Numbers = cuts[axis]
        count = len(edges) - 1
        joins: cython.bint = axis not in apart
        for row in range(cells // (count * step)):
            for index in reversed(range(count)):
                for cell in range((row * count + index) * step, (row * count + index + 1) * step):
                    low[cell, axis], high[cell, axis] = edges[index], edges[index + 1]
                    beyond = cell + step
                    if joins and index + 1 < count and table[cell] == table[beyond]:
                        alike: cython.bint = leads[cell] and leads[beyond]
                        for inner in range(axis + 1, rank):
                            alike = alike and high[cell, inner] == high[beyond, inner]
                        if alike:
                            high[cell, axis], leads[beyond] = high[beyond, axis], False
        step *= count
    kept = corners if starts.all() else corners.compress(starts, axis=1)
    return starts.view(bool), kept[0], kept[1]


def overlay(cuts: Sequence[Ints], table: Table, low: Corners, high: Corners) -> tuple[Ints, Ints, Ints]:
    """Block, tile and elements, for every tile that holds a part of a block."""
    edges: Numbers = np.concatenate([*cuts, [0]])
    axis_start: Numbers = np.cumsum([0, *map(len, cuts)])
    blocks, rank = len(low) if len(table) else 0, len(cuts)
    tile_count: cython.Py_ssize_t = np.max(table, initial=0) + 1

    # Along each axis, the first cell under each block, as a place in `edges`, and how many there are.
    first: cython.longlong[:, ::1] = np.empty((blocks, rank), np.int64)
    width: cython.longlong[:, ::1] = np.empty((blocks, rank), np.int64)
    most: cython.Py_ssize_t = 0
    for block in range(blocks):
        count: cython.Py_ssize_t = 1
        for axis in range(rank):
            begin, end = axis_start[axis], axis_start[axis + 1] - 1
            start, stop = max(low[block, axis], 0), min(high[block, axis], edges[end])
            first[block, axis] = _bisect(edges, begin, end, start + 1) - 1
            width[block, axis] = _bisect(edges, begin, end, stop) - first[block, axis] if start < stop else 0
            count *= width[block, axis]
        most += min(count, tile_count)

    cell: cython.longlong[::1] = np.empty(len(table), np.int64)  # those under one block
    shared: cython.longlong[::1] = np.empty(len(table), np.int64)  # the elements of each that it covers
    piece_on: cython.longlong[::1] = np.full(tile_count, -1)  # each tile's latest
    pieces: cython.longlong[:, ::1] = (found := np.empty((3, most), np.int64))
    used: cython.Py_ssize_t = 0
    for block in range(blocks):
        count, cell[0], shared[0] = 1, 0, 1
        for axis in range(rank):
            start, stop, across = low[block, axis], high[block, axis], width[block, axis]
            begin, end = axis_start[axis], axis_start[axis + 1] - 1
            for i in reversed(range(count)):  # each cell so far becomes `across` cells, in place
                outer, size = cell[i] * (end - begin), shared[i]
                for j in range(across):
                    edge = first[block, axis] + j
                    cell[i * across + j] = outer + edge - begin
                    shared[i * across + j] = size * (min(edges[edge + 1], stop) - max(edges[edge], start))
            count *= across
        used_before = used
        for i in range(count):
            if (tile := table[cell[i]]) >= 0:
                if piece_on[tile] < used_before:
                    pieces[0, used], pieces[1, used], pieces[2, used] = block, tile, 0
                    piece_on[tile] = used
                    used += 1
                pieces[2, piece_on[tile]] += shared[i]
    return found[0, :used], found[1, :used], found[2, :used]


def find(group_start: Numbers, members: Numbers, groups: Numbers, wanted: Numbers) -> Ints:
    """Where `wanted[i]` is among the sorted members of group `groups[i]`, or -1."""
    places: cython.longlong[::1] = (found := np.empty(len(wanted), np.int64))
    for i in range(len(wanted)):
        end = group_start[groups[i] + 1]
        place = _bisect(members, group_start[groups[i]], end, wanted[i])
        places[i] = place if place < end and members[place] == wanted[i] else -1
    return found


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _bisect(
    ordered: Numbers, begin: cython.Py_ssize_t, end: cython.Py_ssize_t, number: cython.longlong
) -> cython.Py_ssize_t:
    """The first place from `begin` on that holds `number` or more, or else `end`."""
    while begin < end:
        middle = (begin + end) // 2
        if ordered[middle] < number:
            begin = middle + 1
        else:
            end = middle
    return begin
