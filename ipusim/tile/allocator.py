"""Give addresses to buffers with known lifetimes, on many tiles.

Buffers that must be interleaved pile up from the top of a tile, and the others from the bottom. The two heaps
may take the same bytes at different times. What a tile needs is the most that they reach together, and the
addresses given here leave out the stretch between them that stays free: `Regions.lift` puts it back.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Ints
from ipusim.target import Target
from ipusim.tile._placement import Placer
from ipusim.tile.pertile import PerTile


class Regions(NamedTuple):
    """A tile is plain memory elements, and from `interleaved_start` on, interleaved ones twice as large."""

    tile_bytes: int
    interleaved_start: int
    element_bytes: int

    @staticmethod
    def of(target: Target) -> Regions:
        """A tile cut down to less than twice its executable memory is no IPU's, so it gets no banks."""
        has_banks = target.tile_bytes >= 2 * target.executable_bytes
        start = target.executable_bytes if has_banks else target.tile_bytes
        return Regions(target.tile_bytes, start, target.memory_element_bytes)

    @property
    def interleaved_bytes(self) -> int:
        return self.tile_bytes - self.interleaved_start

    def lift(self, needed: int) -> int:
        """What is added to an interleaved buffer's address. A tile that overflows gains whole elements."""
        free = self.tile_bytes - needed
        return free if free >= 0 else free % (2 * self.element_bytes)


class Rivals(NamedTuple):
    """Two buffers that are live together, and may share no memory element."""

    one: int
    other: int
    reach: PerTile
    """0 where that does not hold. If just one is interleaved, the leading bytes of the other that count."""


class Constraints(NamedTuple):
    regions: Regions = Regions(0, 0, 1)
    interleaved: Collection[int] = ()
    rivals: Sequence[Rivals] = ()


def allocate(
    sizes: Sequence[PerTile], first: Ints, last: Ints, tiles: range, constraints: Constraints | None = None
) -> Iterator[tuple[Ints, int]]:
    """For each of `tiles`, the address of every buffer and the bytes needed. The array is reused.

    Buffer b is live from time `first[b]` to `last[b]`, both included. Where a tile has no room for the
    constraints, the bytes needed are those of one that has.
    """
    regions, interleaved, rivals = constraints or Constraints()
    addresses = np.zeros(len(sizes), np.int64)
    here = np.flatnonzero([size.first < tiles.stop and tiles.start < size.end for size in sizes])
    # An op's result outlives its temporaries. Going forwards it would land above them, and leave a gap
    # below. Going backwards it is placed first, which leaves a fifth of the gaps on BERT and ResNet-50.
    # But on a few tiles a large buffer then just misses a gap, and those would decide whether a model fits.
    orders = np.stack([_events(-last[here], -first[here]), _events(first[here], last[here])])
    columns: dict[PerTile, int] = {}  # repeated layers share their size vectors
    column_of = np.array([columns.setdefault(sizes[b], len(columns)) for b in here.tolist()], np.int64)
    place = {b: index for index, b in enumerate(here.tolist())}
    rows = sorted(
        (place[one], place[other], columns.setdefault(where, len(columns)))
        for a, b, where in rivals
        if a in place and b in place
        for one, other in ((a, b), (b, a))
    )
    pairs = np.array(rows, np.int64).reshape(-1, 3)
    is_interleaved = np.isin(here, list(interleaved)).astype(np.int64)
    banks = is_interleaved, pairs[:, 1:].copy(), pairs[:, 0].searchsorted(np.arange(len(here) + 1))
    table = np.array([size.dense(tiles.start, tiles.stop) for size in columns], np.int64)
    table = table.reshape(len(columns), len(tiles)).T.copy()
    placer = Placer(orders, table, column_of, addresses, here, banks, regions)
    for tile in range(len(tiles)):
        yield addresses, placer.place(tile)


def broken_rules(
    sizes: Sequence[PerTile],
    addresses: Mapping[int, Ints],
    needed: Ints,
    tiles: range,
    constraints: Constraints,
) -> Iterator[tuple[list[int], Ints]]:
    """Why `allocate` may need more than the two heaps take: the constraints for which a tile has no room.

    Each comes as the buffers that it binds, and the size of a tile with room for it; 0 where there is room.
    `addresses` and `needed` are what `allocate` gave, with an entry for each tile.
    """
    (tile_bytes, interleaved_start, element_bytes), interleaved, rivals = constraints

    def dense(counts: PerTile) -> Ints:
        return counts.dense(tiles.start, tiles.stop)

    def rules() -> Iterator[tuple[list[int], Ints]]:
        depths = {b: (needed - addresses[b]) * (dense(sizes[b]) > 0) for b in interleaved if b in addresses}
        for banked, depth in depths.items():
            yield [banked], interleaved_start + depth
        for one, other, reach in rivals:
            banked, plain = (one, other) if one in depths else (other, one)
            if banked in depths and plain in addresses and plain not in depths:
                read, depth = np.minimum(dense(sizes[plain]), dense(reach)), depths[banked]
                end, whole_elements = addresses[plain] + read, depth + -depth % (2 * element_bytes)
                yield [plain, banked], (end + whole_elements) * (end > interleaved_start) * (read * depth > 0)

    return ((buffers, need * (need > tile_bytes)) for buffers, need in rules() if need.max() > tile_bytes)


def _events(first: Ints, last: Ints) -> Ints:
    """At one time, allocations come before frees, and the longest-lived go first, and so lowest."""
    buffers = np.arange(len(first))
    times = np.concatenate([2 * first, 2 * last + 1])
    return np.concatenate([buffers, ~buffers])[np.lexsort((-np.tile(last, 2), times))]
