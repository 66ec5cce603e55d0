"""Which elements are in which member's shard.

Whole-buffer mode knows no tiles, so there a shard is a run in row-major order. In per-tile mode each tile
divides its own elements, as `tile.shares` counts them. Either way the last shards are padded with zeros.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ipusim.dtypes import Array, Ints, Shape
from ipusim.tile.layout import Layout

PADDING = -1


def split(whole: Array, members: int, layout: Layout | None = None) -> Array:
    """[members, shard]. With a layout, as its tiles divide it."""
    if layout:
        return np.append(whole.ravel(), np.zeros(1, whole.dtype))[dealt(layout, members)]
    return np.pad(whole.reshape(-1), (0, -whole.size % members)).reshape(members, -(-whole.size // members))


def join(shards: Sequence[Array], shape: Shape, layout: Layout | None = None) -> Array:
    joined, size = np.concatenate([x.ravel() for x in shards]), math.prod(shape)
    if layout:
        whole = np.empty(size + 1, joined.dtype)
        whole[dealt(layout, len(shards)).ravel()] = joined
        joined = whole
    return joined[:size].reshape(shape)


@lru_cache(8)
def dealt(layout: Layout, members: int) -> Ints:
    """[members, shard]: the flat index of each member's elements, tile after tile, and then PADDING."""
    tiles = layout.owners().ravel()
    by_tile = tiles.argsort(kind="stable")
    # A tile deals out so many to each member, and then gives each a run of that length.
    owners = np.sort(tiles[by_tile].astype(np.int64) * members + np.arange(tiles.size) % members) % members
    indices = np.full((members, -(-tiles.size // members)), PADDING)
    counts = np.bincount(owners, minlength=members)
    indices[np.arange(indices.shape[1]) < counts[:, None]] = by_tile[owners.argsort(kind="stable")]
    return indices
