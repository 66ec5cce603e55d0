"""Give addresses to buffers with known lifetimes, on many tiles."""

from collections.abc import Iterator, Sequence

import numpy as np

from ipusim.dtypes import Ints
from ipusim.tile._placement import Placer
from ipusim.tile.pertile import PerTile


def allocate(sizes: Sequence[PerTile], first: Ints, last: Ints, tiles: range) -> Iterator[tuple[Ints, int]]:
    """For each of `tiles`, the address of every buffer and the bytes spanned. The array is reused.

    Buffer b is live from time `first[b]` to `last[b]`, both included.
    """
    addresses = np.zeros(len(sizes), np.int64)
    here = np.flatnonzero([size.first < tiles.stop and tiles.start < size.end for size in sizes])
    # An op's result outlives its temporaries. Going forwards it would land above them, and leave a gap
    # below. Going backwards it is placed first, which leaves a fifth of the gaps on BERT and ResNet-50.
    # But on a few tiles a large buffer then just misses a gap, and those would decide whether a model fits.
    orders = np.stack([_events(-last[here], -first[here]), _events(first[here], last[here])])
    columns: dict[PerTile, int] = {}  # repeated layers share their size vectors
    column_of = np.array([columns.setdefault(sizes[b], len(columns)) for b in here.tolist()], np.int64)
    table = np.array([size.dense(tiles.start, tiles.stop) for size in columns], np.int64)
    placer = Placer(orders, table.reshape(len(columns), len(tiles)).T.copy(), column_of, addresses, here)
    for tile in range(len(tiles)):
        yield addresses, placer.place(tile)


def _events(first: Ints, last: Ints) -> Ints:
    """At one time, allocations come before frees, and the longest-lived go first, and so lowest."""
    buffers = np.arange(len(first))
    times = np.concatenate([2 * first, 2 * last + 1])
    return np.concatenate([buffers, ~buffers])[np.lexsort((-np.tile(last, 2), times))]
