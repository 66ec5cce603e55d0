"""The steps from a variable to a view of it. Each acts alike on arrays and on layouts."""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from ipusim.dtypes import Array, Shape
from ipusim.tile.layout import Layout

# Moves are keys of many caches, and tuples hash fastest. The `kind` tells apart those with equal numbers.


class Reshape(NamedTuple):
    shape: Shape
    kind: str = "reshape"


class Transpose(NamedTuple):
    perm: tuple[int, ...]
    kind: str = "transpose"


class Slice(NamedTuple):
    ranges: tuple[range, ...]
    kind: str = "slice"


class Broadcast(NamedTuple):
    shape: Shape  # of the same rank as before
    kind: str = "broadcast"


Move: TypeAlias = Reshape | Transpose | Slice | Broadcast


def move_array(move: Move, array: Array, *, copy: bool | None = None) -> Array:
    """With copy=False, raises ValueError for a reshape that strides cannot express."""
    match move:
        case Reshape(shape):
            return array.reshape(shape, copy=copy)
        case Transpose(perm):
            return array.transpose(perm)
        case Slice(ranges):
            return array[tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)]
        case Broadcast(shape):
            return np.broadcast_to(array, shape)


@lru_cache(16384)
def move_layout(move: Move, layout: Layout) -> Layout:
    match move:
        case Reshape(shape):
            return layout.reshape(shape)
        case Transpose(perm):
            return layout.transpose(perm)
        case Slice(ranges):
            return layout.slice(ranges)
        case Broadcast(shape):
            return layout.broadcast(shape)


@lru_cache(16384)
def unmove_layout(move: Move, layout: Layout, before: Shape) -> Layout:
    """The layout that gives `layout` after the move. A repeated element goes where its first repeat does."""
    match move:
        case Reshape():
            return layout.reshape(before)
        case Transpose(perm):
            return layout.transpose(np.argsort(perm).tolist())
        case Slice(ranges):
            return layout.unslice(ranges, before)
        case Broadcast():
            return layout.slice([range(extent) for extent in before])
