"""A collective in per-tile mode. Each replica of a group owns a share of the elements.

    scatter   every other replica sends its elements of a share to the owner's exchange buffer
    keep      the owner stores its share of the sum
    gather    the owner sends that to every other replica

An all-reduce is all three. It divides each tile's elements, so that messages go between tiles of one number.
A reduce-scatter or an all-gather has the shards for its shares. What a replica passes to itself is a copy,
and is not counted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array, Ints, device_bytes
from ipusim.engine import places
from ipusim.engine.tiles import TileMemory
from ipusim.kernels import _native
from ipusim.tile.boxes import Boxes
from ipusim.tile.program import AllGather, AllReduce, Collective, ReduceScatter, Step
from ipusim.tile.tensor import Tensor


@dataclass(frozen=True)
class _Share:
    window: slice  # of the flattened tensor; the descriptors below leave out what belongs to other shares
    parts: list[_native.Placed]  # in the whole tensor, on each replica
    home: _native.Placed  # on its owner
    landing: _native.Placed | None  # in its owner's exchange buffer


class Shares:
    def __init__(self, step: Collective, group: Sequence[TileMemory]) -> None:
        self._step, self._group, self._tile_count = step, group, group[0].tile_count
        self._whole = step.tensor if isinstance(step, AllReduce) else step.whole
        held = places.places_of(self._whole, self._tile_count).ravel()
        self._shares = list(
            self._dealt(held) if isinstance(step, AllReduce) else self._runs(held, step.shard)
        )

    def scatter(self) -> Array:
        """The terms of the sum, [replicas, *shape], as each share's owner has received them."""
        wire, terms = self._flat(), self._flat(len(self._group))
        for owner, share in enumerate(self._shares):
            for replica, part in enumerate(share.parts):
                if replica == owner:
                    part.read(terms[replica, share.window])
                else:
                    assert share.landing
                    part.read(wire[share.window], counted=True)
                    share.landing.write(wire[share.window], counted=True)
                    share.landing.read(terms[replica, share.window])
        return np.ascontiguousarray(terms[:, : self._whole.size]).reshape(len(terms), *self._whole.shape)

    def keep(self, total: Array) -> None:
        flat = self._flat()
        flat[: total.size] = total.ravel()
        for share in self._shares:
            share.home.write(flat[share.window])

    def keep_own(self) -> None:
        """Each replica takes its share of its own tensor."""
        flat = self._flat()
        for owner, share in enumerate(self._shares):
            share.parts[owner].read(flat[share.window])
            share.home.write(flat[share.window])

    def gather(self) -> None:
        wire = self._flat()
        for owner, share in enumerate(self._shares):
            for replica, part in enumerate(share.parts):
                share.home.read(wire[share.window], counted=replica != owner)
                part.write(wire[share.window], counted=replica != owner)

    def _dealt(self, held: Ints) -> Iterator[_Share]:
        """Each tile's elements are cut into runs, as long as if they were dealt out, tile after tile."""
        tiles = places.tiles_of(held, self._tile_count)
        ranks = places.ranks_of(places.packed(tiles))
        ends = np.bincount(tiles, minlength=self._tile_count).cumsum()
        low = np.zeros_like(ends)
        for owner in range(len(self._group)):
            high = low + np.diff(-((owner - ends) // len(self._group)), prepend=0)
            own = (low[tiles] <= ranks) & (ranks < high[tiles])
            parts = self._parts(np.where(own, held, places.HOLE))
            yield _Share(
                slice(len(held)), parts, parts[owner], self._landing(owner, np.where(own, tiles, places.HOLE))
            )
            low = high

    def _runs(self, held: Ints, shard: Tensor) -> Iterator[_Share]:
        tiles = places.tiles_of(places.places_of(shard, self._tile_count).ravel(), self._tile_count)
        for owner, memory in enumerate(self._group):
            window = slice(owner * shard.size, (owner + 1) * shard.size)
            yield _Share(window, self._parts(held[window]), memory.whole(shard), self._landing(owner, tiles))

    def _parts(self, held: Ints) -> list[_native.Placed]:
        sources = places.sources_of(self._whole)
        blocks = self._described(held, sources)
        return [memory.place(blocks, sources, self._whole.dtype) for memory in self._group]

    def _landing(self, owner: int, tiles: Ints) -> _native.Placed | None:
        """Room for an element on each of these tiles, if the step has terms to receive."""
        match self._step:
            case AllGather() | ReduceScatter(op="local"):
                return None
        if len(self._group) == 1:
            return None
        needed = np.bincount(tiles[tiles >= 0], minlength=self._tile_count) * device_bytes(self._whole.dtype)
        self._group[owner].check_room(self._step, self._whole, needed)
        blocks = self._described(places.packed(tiles), [self._step])
        return self._group[owner].place(blocks, [self._step], self._whole.dtype)

    def _described(self, held: Ints, sources: Sequence[places.Leaf | Step]) -> _native.Blocks:
        return places.described(held, sources, Boxes.whole(held.shape, 0), self._tile_count)

    def _flat(self, *rows: int) -> Array:
        """With room for the padding of the last shards."""
        return np.zeros((*rows, self._shares[-1].window.stop), self._whole.dtype)
