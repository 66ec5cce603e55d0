"""How a stored tensor is dealt out to the shards of a tensor-parallel program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape
from ipusim.errors import Error

PADDING = -1
"""In place of an index: the shard has zeros there."""


@dataclass(frozen=True, eq=False)
class Sharding:
    """Along one axis of the whole, shard i holds `indices[i]`. Several shards may hold the same index.

    [[0, 1], [2, 3]]             an even cut
    [[0, 1], [2, PADDING]]       three among two
    [[0], [0], [1], [1]]         two among four
    [[0, 2, 4], [1, 3, 5]]       three tensors end to end, each cut by itself
    """

    whole: Shape
    axis: int
    indices: Ints

    def __post_init__(self) -> None:
        if self.axis not in range(len(self.whole)) or self.indices.ndim != 2:
            raise Error(f"a sharding of {list(self.whole)} needs an axis of it, and indices for each shard")
        held, extent = self.indices[self.indices != PADDING], self.whole[self.axis]
        if ((held < 0) | (held >= extent)).any() or not np.bincount(held, minlength=extent).all():
            raise Error(f"the shards must hold every index of axis {self.axis} of {list(self.whole)}")

    @staticmethod
    def even(whole: Shape, axis: int, shards: int) -> Sharding:
        """In runs of equal length, with padding after the last index."""
        extent = -(-whole[axis] // shards)
        indices = np.arange(shards * extent).reshape(shards, extent)
        return Sharding(whole, axis, np.where(indices < whole[axis], indices, PADDING))

    @property
    def shards(self) -> int:
        return len(self.indices)

    @property
    def shape(self) -> Shape:
        """Of one shard's part."""
        return *self.whole[: self.axis], self.indices.shape[1], *self.whole[self.axis + 1 :]

    def split(self, whole: Array) -> list[Array]:
        whole = np.ascontiguousarray(whole)  # or `take` would copy it for each shard
        parts = [whole.take(own, self.axis) for own in self.indices]
        for part, own in zip(parts, self.indices, strict=True):
            part.swapaxes(0, self.axis)[own == PADDING] = 0
        return parts

    def join(self, part_of: Callable[[int], Array], dtype: DType) -> Array:
        """What is held several times is taken from the first shard, and its first place there."""
        whole = np.empty(self.whole, dtype)
        for shard, own in reversed(list(enumerate(self.indices))):
            indices, places = np.unique(own, return_index=True)
            held = places[indices != PADDING]
            whole.swapaxes(0, self.axis)[own[held]] = part_of(shard).swapaxes(0, self.axis)[held]
        return whole

    def __str__(self) -> str:
        return f"axis {self.axis} of {list(self.whole)} among {self.shards} shards"
