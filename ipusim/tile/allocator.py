"""Give addresses to buffers with known lifetimes, on many tiles."""

from collections.abc import Iterator, Sequence

import numpy as np

from ipusim.dtypes import Ints
from ipusim.tile._placement import place
from ipusim.tile.pertile import PerTile


def allocate(sizes: Sequence[PerTile], first: Ints, last: Ints, tiles: range) -> Iterator[tuple[Ints, int]]:
    """For each of `tiles`, the address of every buffer and the bytes spanned. The array is reused.

    Buffer b is live from time `first[b]` to `last[b]`, both included.
    """
    addresses = np.zeros(len(sizes), np.int64)
    here = np.flatnonzero([size.first < tiles.stop and tiles.start < size.end for size in sizes])
    backwards, forwards = _events(-last[here], -first[here]), _events(first[here], last[here])
    columns: dict[PerTile, int] = {}  # repeated layers share their size vectors
    column_of = np.array([columns.setdefault(sizes[b], len(columns)) for b in here.tolist()], np.int64)
    table = np.array([size.dense(tiles.start, tiles.stop) for size in columns], np.int64)
    placed, other, *scratch = np.zeros((4, len(here) + 1), np.int64)
    for row in table.reshape(len(columns), len(tiles)).T:
        held = row[column_of]
        # An op's result outlives its temporaries. Going forwards it would land above them, and leave a gap
        # below. Going backwards it is placed first, which leaves a fifth of the gaps on BERT and ResNet-50.
        span = place(backwards, held, placed, *scratch)
        # But on a few tiles a large buffer just misses a gap, and those would decide whether a model fits.
        if (other_span := place(forwards, held, other, *scratch)) < span:
            span, placed, other = other_span, other, placed
        addresses[here] = placed[:-1]
        yield addresses, span


def _events(first: Ints, last: Ints) -> Ints:
    """At one time, allocations come before frees, and the longest-lived go first, and so lowest."""
    buffers = np.arange(len(first))
    times = np.concatenate([2 * first, 2 * last + 1])
    return np.concatenate([buffers, ~buffers])[np.lexsort((-np.tile(last, 2), times))]
