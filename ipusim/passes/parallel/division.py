"""Which indices of an axis each shard has."""

from dataclasses import dataclass
from itertools import accumulate, groupby, zip_longest

import numpy as np

from ipusim.dtypes import Ints, Shape


@dataclass(frozen=True)
class Division:
    """The axis is some segments, end to end, and each is cut into as many `units`, such as heads.

    Every shard has the same units of each segment. Where there are too few to go round, the last one is
    repeated as padding. Queries, keys and values of three heads, on two shards:

        whole     q0 q1 q2 k0 k1 k2 v0 v1 v2
        shard 0   q0 q1    k0 k1    v0 v1
        shard 1   q2 (q2)  k2 (k2)  v2 (v2)
    """

    axis: int
    segments: tuple[int, ...]
    units: int
    shards: int
    copies: tuple[int, ...] = ()
    """If a segment has fewer units than that: for each segment, how many neighbours have the same one."""
    inner_axis: int | None = None
    """Another axis, which those neighbours cut among themselves."""

    @property
    def own_units(self) -> int:
        return -(-self.units // self.shards)

    @property
    def padding(self) -> int:
        """In units, over all the shards."""
        return self.own_units * self.shards - self.units

    def local(self, extent: int) -> int:
        """One shard's part of some whole segments."""
        starts = accumulate(self.segments, initial=0)
        again = zip(starts, self.segments, self.copies, strict=False)
        extent += sum(length * (copies - 1) for start, length, copies in again if start < extent)
        return extent // self.units * self.own_units

    def local_shape(self, whole: Shape) -> Shape:
        shape = [*whole[: self.axis], self.local(whole[self.axis]), *whole[self.axis + 1 :]]
        if self.inner_axis is not None:
            shape[self.inner_axis] //= self.copies[0]
        return tuple(shape)

    def runs(self) -> list[tuple[int, int, int]]:
        """For each run of equal segments: their number, the length of a unit, and its copies."""
        return [(len(list(alike)), *unit) for unit, alike in groupby(self._grains())]

    def indices(self) -> Ints:
        """By shard, and by place on it."""
        units = np.minimum(np.arange(self.units + self.padding), self.units - 1).reshape(self.shards, -1, 1)
        parts, start = [], 0
        for length, (width, copies) in zip(self.segments, self._grains(), strict=True):
            parts.append((start + units // copies * width + np.arange(width)).reshape(self.shards, -1))
            start += length
        return np.concatenate(parts, 1)

    def holders(self) -> Ints:
        """For each place on a shard: the first shard on which it is padding."""
        by_unit = -((np.arange(self.own_units) - self.units) // self.own_units)
        return np.concatenate([by_unit.repeat(width) for width, _ in self._grains()])

    def _grains(self) -> list[tuple[int, int]]:
        """For each segment: the length of a unit, and its copies."""
        pairs = zip_longest(self.segments, self.copies, fillvalue=1)
        return [(length * copies // self.units, copies) for length, copies in pairs]
