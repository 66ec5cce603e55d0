"""The cycles of pooling and of its gradient, and the grid of tiles on which they are fewest."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape, device_bytes
from ipusim.kernels.window import Window
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.layout import Layout, widths
from ipusim.tile.tensor import Tensor
from ipusim.tilelib.spread import exchange_cycles

CHANNELS = 1  # the vertices take a vector of channels at a time


class Problem(NamedTuple):
    window: Window
    shape: Shape  # of the pool's input
    pooled: Shape  # and of its output
    dtype: DType
    loop: str = "vector"  # a column of the target's row `pool`
    is_gradient: bool = False


def window_cycles(
    target: Target, dtype: DType, window: Window, windows: Array, loop: str = "vector"
) -> Array:
    """For each tap, the workers share a loop over the tile's windows."""
    vertex = target.vertex["pool"]
    vectors = np.ceil(windows * device_bytes(dtype) / (target.vector_bytes * target.workers))
    each_tap = vertex["tap"] + vertex[loop] * vectors
    return np.asarray(target.workers * (vertex["setup"] + math.prod(window.kernel) * each_tap))


def covers_whole(window: Window, shape: Shape, pooled: Shape) -> bool:
    """Whether there is one window, with a tap on every position. Such a pool is a reduction."""
    is_plain = not any(window.pads) and set(window.dilations) == {1}
    return is_plain and window.kernel == shape[2:] and set(pooled[2:]) == {1}


def result_layout(problem: Problem, target: Target, tiles: range, operands: Sequence[Tensor]) -> Layout:
    """The result keeps the groups of its operand's channels."""
    mapped = [x.layout for x in operands if x.layout.is_complete]
    grouping = max((x.grouping for x in mapped if x.inner == CHANNELS), default=0)
    return _cheapest(problem, target, tiles, bool(mapped), grouping)


@lru_cache(1024)
def _cheapest(problem: Problem, target: Target, tiles: range, must_move: bool, grouping: int) -> Layout:
    """Neighbouring blocks both fetch the inputs at their edges, so compact blocks fetch least."""
    window, shape, pooled, dtype, loop, is_gradient = problem
    result = shape if is_gradient else pooled
    grains = np.ones(len(shape), np.int64)
    grains[CHANNELS] = grouping or mapping.finest_grain(dtype)
    counts = -(-np.array(result) // grains)
    planes = mapping.split_frontier(tuple(counts[:2].tolist()), len(tiles))
    along = [mapping.useful_splits(extent, len(tiles)) for extent in result[2:]]
    chosen = mapping.all_choices([planes.prod(axis=1), *along], len(tiles)).T
    splits = np.column_stack([planes[chosen[0]], *map(np.take, along, chosen[1:])])
    block = np.minimum(-(-counts // splits) * grains, result)

    strides, spans = np.array(window.strides), (np.array(window.kernel) - 1) * window.dilations + 1
    windows = (
        np.minimum(-(-(block[:, 2:] + spans - 1) // strides), pooled[2:]) if is_gradient else block[:, 2:]
    )
    inputs = np.minimum((windows - 1) * strides + spans, shape[2:])
    outputs, under = (block[:, :2].prod(axis=1) * each.prod(axis=1) for each in (windows, inputs))
    fetched = outputs + under * (loop != "vector") if is_gradient else under
    moves = must_move | ((splits[:, 2:] > 1) & (is_gradient | (spans > strides))).any(axis=1)
    cycles = window_cycles(target, dtype, window, outputs, loop)
    cycles = cycles + moves * exchange_cycles(target, fetched * device_bytes(dtype))
    best = np.lexsort((splits.prod(axis=1), cycles))[0]
    layout = mapping.grid(result, tuple(splits[best].tolist()), tiles, CHANNELS, int(grains[CHANNELS]))
    return layout.grouped(grouping)


def beside(layout: Layout, shape: Shape, starts: Sequence[Ints]) -> Layout:
    """An operand of `shape` on the result's tiles. Its blocks begin at `starts` along the spatial axes."""
    cuts, tiles = list(layout.cuts), layout.tiles
    for axis, each in enumerate(starts, 2):
        edges = np.concatenate([[0], each[1:].clip(0, shape[axis]), [shape[axis]]])
        filled = widths(edges) > 0
        cuts[axis], tiles = edges[np.append(filled, True)], tiles.compress(filled, axis)
    return Layout(cuts, tiles, CHANNELS, layout.grouping)
