"""How high a tile's memory is in use at each moment, and so when it peaks.

    highest address in use
      |           [ partial sums ]
      |           [ buffer       ]
      |   [ a   ] [ b                  ]    b lies above a gap once a has gone
      |   [ code and always-live variables ]
      `------------------------------------- moments

Interleaved variables lie at the top of a tile. The free stretch below them is no part of what the tile needs,
so they count as resting on the highest of the others. Where a tile has no room for a rule of the memory
banks, the height is that of a tile that has.

The peak is a moment at which that height is the tile's `peak_bytes`. A long-lived variable at the top makes
many such moments. The cause is then the one with the most bytes live, since those pushed the variable up, and
among equals the first.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ipusim.dtypes import Ints
from ipusim.profile.records import Memory, Placement
from ipusim.tile.memory import end_to_end

_TILES_AT_ONCE = 512  # bounds the tables of a long program


class Occupancy:
    """The variables that some neighbouring tiles hold. Each table has a column for each tile."""

    def __init__(self, memory: Memory, placement: Placement, tiles: range, peak_bytes: Ints) -> None:
        """`peak_bytes` are those of all tiles."""
        self.peak_bytes = peak_bytes.ravel()[tiles.start : tiles.stop]
        rows = np.array([x.bytes_row for x in memory.variables], np.int64)
        self.numbers = np.flatnonzero(memory.counts.reach(tiles)[rows])
        """Which of the profile's variables the rows of `sizes` and `addresses` are."""
        self.variables = [memory.variables[n] for n in self.numbers.tolist()]
        self.sizes = memory.counts.table(rows[self.numbers], tiles)
        self.reserved = memory.counts.table(list(memory.reserved_rows.values()), tiles)

        stacked = len(rows) - len(placement.offset_rows)
        placed = self.numbers[self.numbers >= stacked] - stacked
        offsets = placement.counts.table(np.array(placement.offset_rows, np.int64)[placed], tiles)
        self.addresses = end_to_end(self.reserved.sum(axis=0), self.sizes[self.numbers < stacked], offsets)

        self._lives = np.array([(x.first, x.last) for x in self.variables], np.int64).reshape(-1, 2)
        self._interleaved = np.array([x.interleaved for x in self.variables], bool)
        reached = placement.counts.reach(tiles)
        needs = [x for x in placement.bank_needs if reached[x.bytes_row]]
        self._bank_lives = np.array([(x.first, x.last) for x in needs], np.int64).reshape(-1, 2)
        self._bank_needs = placement.counts.table([x.bytes_row for x in needs], tiles)

    def live_bytes(self, moments: Ints) -> Ints:
        """At each of these moments, which are in order."""
        starts, stops = _spans(self._lives, moments)
        changes = np.zeros((len(moments) + 1, len(self.peak_bytes)), np.int64)
        for start, stop, size in zip(starts.tolist(), stops.tolist(), self.sizes, strict=True):
            changes[start] += size
            changes[stop] -= size
        return np.asarray(self.reserved.sum(axis=0) + changes[:-1].cumsum(axis=0))

    def highest_addresses(self, moments: Ints) -> Ints:
        """At each of these moments, which are in order."""
        held, high = self.sizes > 0, self._interleaved
        ends = (self.addresses + self.sizes) * held
        depths = (self.peak_bytes - self.addresses[high]) * held[high]
        from_bottom = _greatest(ends[~high], self._lives[~high], moments).clip(self.reserved.sum(axis=0))
        from_top = _greatest(depths, self._lives[high], moments)
        for_banks = _greatest(self._bank_needs, self._bank_lives, moments)
        return np.asarray(np.maximum(from_bottom + from_top, for_banks))

    @cached_property
    def peak_moments(self) -> Ints:
        births = np.union1d(self._lives[:, 0], [0])  # memory grows at no other moments
        highest = self.highest_addresses(births)
        live_at_top = np.where(highest == highest.max(axis=0), self.live_bytes(births), -1)
        return np.asarray(births[live_at_top.argmax(axis=0)])


def peak_moments(memory: Memory, placement: Placement, peak_bytes: Ints) -> Ints:
    """By [ipu, tile]."""
    tiles = np.arange(peak_bytes.size).reshape(peak_bytes.shape)
    parts = (part for ipu in tiles for part in np.array_split(ipu, -(-len(ipu) // _TILES_AT_ONCE)))
    found = [Occupancy(memory, placement, range(x[0], x[-1] + 1), peak_bytes).peak_moments for x in parts]
    return np.concatenate(found).reshape(peak_bytes.shape)


def _spans(lives: Ints, moments: Ints) -> tuple[Ints, Ints]:
    """The slice of `moments` that each life covers."""
    return moments.searchsorted(lives[:, 0]), moments.searchsorted(lives[:, 1], "right")


def _greatest(values: Ints, lives: Ints, moments: Ints) -> Ints:
    """At each moment, the greatest of the rows of `values` that are live, or 0.

    Two windows of a power of two cover any life. The longest windows are written first, and halved for each
    shorter size, so a long life costs no more than a short one.
    """
    starts, stops = _spans(lives, moments)
    lengths = stops - starts
    greatest = np.zeros((len(moments), values.shape[1]), np.int64)
    for level in reversed(range(int(lengths.max(initial=0)).bit_length())):
        window = 2**level
        greatest[window:] = np.maximum(greatest[window:], greatest[:-window])
        for row in np.flatnonzero(lengths >> level == 1).tolist():
            for start in {starts[row], stops[row] - window}:
                np.maximum(greatest[start], values[row], out=greatest[start])
    return greatest
