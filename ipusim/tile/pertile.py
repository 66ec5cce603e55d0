"""A count for each tile."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.tile._counting import tally


@dataclass(frozen=True, eq=False, slots=True)
class PerTile:
    """Counts on the tiles from `first` on, and zero elsewhere: a step rarely reaches beyond one IPU."""

    first: int
    counts: Ints

    @staticmethod
    def tally(tiles: Array, counts: Array | int = 1) -> PerTile:
        """Add up `counts[i]` on `tiles[i]`."""
        if not tiles.size:
            return NOTHING
        return PerTile(*tally(np.asarray(tiles, np.int64).ravel(), np.asarray(counts, float).ravel()))

    @staticmethod
    def sum(terms: Iterable[PerTile]) -> PerTile:
        present = [term for term in terms if len(term.counts)]
        if len(present) < 2:
            return present[0] if present else NOTHING
        first = min([term.first for term in present])
        counts = np.zeros(max([term.end for term in present]) - first, np.int64)
        for term in present:
            part = counts[term.first - first : term.end - first]
            part += term.counts
        return PerTile(first, counts)

    @property
    def end(self) -> int:
        return self.first + len(self.counts)

    def __add__(self, other: PerTile) -> PerTile:
        return PerTile.sum((self, other))

    def __mul__(self, factor: float) -> PerTile:
        if type(factor) is int:
            return PerTile(self.first, self.counts * factor)
        return PerTile(self.first, np.ceil(self.counts * factor).astype(np.int64))

    def __bool__(self) -> bool:
        return bool(np.count_nonzero(self.counts))

    def max(self) -> int:
        return int(self.counts.max(initial=0))

    def total(self) -> int:
        return int(self.counts.sum())

    def tiles(self) -> Ints:
        return np.flatnonzero(self.counts != 0) + self.first

    def aligned(self, multiple: int) -> PerTile:
        return PerTile(self.first, -(-self.counts // multiple) * multiple)

    def shifted(self, tiles: int) -> PerTile:
        return PerTile(self.first + tiles, self.counts) if tiles and len(self.counts) else self

    def dense(self, start: int, stop: int) -> Ints:
        """The counts on tiles `start` up to `stop`."""
        counts = np.zeros(stop - start, np.int64)
        low, high = max(start, self.first), min(stop, self.end)
        if low < high:
            counts[low - start : high - start] = self.counts[low - self.first : high - self.first]
        return counts


NOTHING = PerTile(0, np.zeros(0, np.int64))
