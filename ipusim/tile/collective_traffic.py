"""What each tile of the first replica sends to the other replicas in a collective, and receives from them.

Each replica owns a share. In a reduce-scatter it sends all but its own, and receives that from each of the
others. An all-gather is the reverse, and an all-reduce is both.
"""

import math

import numpy as np

from ipusim.dtypes import device_bytes
from ipusim.tile.layout import Layout
from ipusim.tile.pertile import NOTHING, PerTile
from ipusim.tile.program import AllGather, AllReduce, ReduceScatter, Step, Test


def between_replicas(step: Step | Test, replicas: int) -> tuple[PerTile, PerTile]:
    """Bytes sent and received."""
    match step:
        case AllReduce(tensor):  # the elements are dealt out, tile after tile
            held = tensor.layout.elements
            own = PerTile(held.first, np.diff(-(-held.counts.cumsum() // replicas), prepend=0))
            each_way = (held + own * (replicas - 2)) * device_bytes(tensor.dtype)
            return each_way, each_way
        case ReduceScatter(whole, shard, "add" | "mean") | AllGather(shard, whole):  # a shard is a run
            others = _from(whole.layout, shard.size) * device_bytes(whole.dtype)
            repeats = shard.layout.elements * (replicas - 1) * device_bytes(whole.dtype)
            return (others, repeats) if isinstance(step, ReduceScatter) else (repeats, others)
    return NOTHING, NOTHING


def _from(layout: Layout, start: int) -> PerTile:
    """How many each tile holds of the elements from this one on, in row-major order."""
    if start >= math.prod(layout.shape):
        return NOTHING
    ranges, terms = list(map(range, layout.shape)), []
    for axis, index in enumerate(map(int, np.unravel_index(start, layout.shape))):
        ranges[axis] = range(index + 1, layout.shape[axis])
        terms += [layout.slice(ranges).elements] if ranges[axis] else []
        ranges[axis] = range(index, index + 1)
    return PerTile.sum([*terms, layout.slice(ranges).elements])
