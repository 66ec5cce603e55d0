"""A collective in per-tile mode: the rounds of its plan, message by message.

It takes the phases from the plan, but finds each message element by element. Terms of a sum pass through the
exchange buffers, and each sum is rounded where it is made. A member's own part is a copy, and is not counted.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from ipusim.dtypes import Array, Ints, device_bytes
from ipusim.engine import places, shards
from ipusim.engine.tiles import TileMemory
from ipusim.kernels import _native
from ipusim.tile.boxes import Boxes
from ipusim.tile.collective_plan import Phase
from ipusim.tile.program import Collective
from ipusim.tile.tensor import Tensor, concat

Reducer: TypeAlias = Callable[[Sequence[Array], Sequence[int]], Array]
"""Of terms, each of which stands for so many members."""


class Member(NamedTuple):
    memory: TileMemory
    wholes: Sequence[Tensor]
    shards: Sequence[Tensor]


class _Part(NamedTuple):
    """The elements whose owners' numbers leave this remainder. With a parity, those on such tiles alone."""

    remainder: int
    modulus: int
    parity: int | None = None


class _Message(NamedTuple):
    sender: int
    receiver: int
    part: _Part


class Rounds:
    """The members' tensors are taken end to end, as one flat tensor each."""

    def __init__(
        self, step: Collective, members: Sequence[Member], phases: Sequence[Phase], tiles: int
    ) -> None:
        self._step, self._members, self._phases = step, members, phases
        self._tile_count = members[0].memory.tile_count
        self._wholes = [concat([x.flatten() for x in member.wholes]) for member in members]
        self._places = cache(self._places_of)
        self._parities = self._tiles(members[0].wholes) % tiles % 2
        self._dealt = [shards.dealt(x.layout, len(members)) for x in members[0].wholes]
        self._owners = np.concatenate([_owners(each) for each in self._dealt])
        self._indices, self._blocks = cache(self._indices_of), cache(self._blocks_of)
        self._placed = cache(self._placed_on)
        self._check_room()

    def run(self, reduced: Reducer) -> None:
        step, members = self._step, self._members
        if step.kind == "all-gather":
            sums = [self._from_shards(number) for number in range(len(members))]
        else:
            sums = [member.memory.read(x) for member, x in zip(members, self._wholes, strict=True)]
        for phase in self._phases:
            if phase.kind != "all-gather":
                self._add(phase, sums, reduced)
        if step.kind == "reduce-scatter":
            for number, flat in enumerate(sums):
                self._to_shards(number, flat)
            return
        parts = max((x.parts for x in self._phases), default=1)
        for number, flat in enumerate(sums):
            own = _Part(number % parts, parts)
            self._placed(number, own, False).write(flat[self._indices(own)])
        for phase in self._phases:
            if phase.kind == "all-gather":
                self._gather(phase)

    def _add(self, phase: Phase, sums: list[Array], reduced: Reducer) -> None:
        for number, messages in enumerate(self._rounds(phase)):
            arrived: dict[tuple[int, _Part], dict[int, Array]] = {}
            for sender, receiver, part in messages:
                wire = sums[sender][self._indices(part)]
                leaving, landing = self._placed(sender, part, True), self._placed(receiver, part, True)
                leaving.write(wire)
                leaving.read(wire, counted=True)
                landing.write(wire, counted=True)
                landing.read(wire)
                arrived.setdefault((receiver, part), {})[sender] = wire
            for (receiver, part), terms in arrived.items():
                weights = dict.fromkeys(terms, number + 1) | {receiver: 1}
                terms[receiver] = sums[receiver][self._indices(part)]
                order = sorted(terms)  # the same on every member, so that they all get the same bits
                total = reduced([terms[x] for x in order], [weights[x] for x in order])
                sums[receiver][self._indices(part)] = total

    def _gather(self, phase: Phase) -> None:
        for messages in self._rounds(phase):
            for sender, receiver, part in messages:
                wire = np.empty(len(self._indices(part)), self._wholes[0].dtype)
                self._placed(sender, part, False).read(wire, counted=True)
                self._placed(receiver, part, False).write(wire, counted=True)

    def _rounds(self, phase: Phase) -> Iterator[list[_Message]]:
        for number in range(len(phase.ring) - 1 if phase.ring else 1):
            messages = (x for member in range(len(self._members)) for x in _sent(phase, member, number))
            yield [x for x in messages if self._indices(x.part).size]

    def _indices_of(self, part: _Part) -> Ints:
        chosen = self._owners % part.modulus == part.remainder
        return np.flatnonzero(chosen if part.parity is None else chosen & (self._parities == part.parity))

    def _placed_on(self, member: int, part: _Part, in_buffer: bool) -> _native.Placed:
        memory, whole = self._members[member].memory, self._wholes[member]
        sources = [self._step] if in_buffer else places.sources_of(whole)
        return memory.place(
            self._blocks(tuple(self._members[member].wholes), part, in_buffer), sources, whole.dtype
        )

    def _blocks_of(self, wholes: tuple[Tensor, ...], part: _Part, in_buffer: bool) -> _native.Blocks:
        held = self._places(wholes)[self._indices(part)]
        sources: Sequence[object] = places.sources_of(concat([x.flatten() for x in wholes]))
        if in_buffer:
            held, sources = places.packed(places.tiles_of(held, self._tile_count)), [self._step]
        return places.described(held, sources, Boxes.whole(held.shape, 0), self._tile_count)

    def _check_room(self) -> None:
        """That all the terms which reach a member in one round fit its buffer together."""
        for phase in self._phases:
            for messages in self._rounds(phase) if phase.kind != "all-gather" else ():
                needed = np.zeros((len(self._members), self._tile_count), np.int64)
                for _, receiver, part in messages:
                    tiles = self._tiles(self._members[receiver].wholes, self._indices(part))
                    needed[receiver] += np.bincount(tiles, minlength=self._tile_count)
                for member, whole, counts in zip(self._members, self._wholes, needed, strict=True):
                    member.memory.check_room(self._step, whole, counts * device_bytes(whole.dtype))

    def _places_of(self, wholes: tuple[Tensor, ...]) -> Ints:
        return places.places_of(concat([x.flatten() for x in wholes]), self._tile_count)

    def _tiles(self, wholes: Sequence[Tensor], indices: Ints | slice = slice(None)) -> Ints:
        return places.tiles_of(self._places(tuple(wholes))[indices], self._tile_count)

    def _from_shards(self, number: int) -> Array:
        """Right where the member is the owner."""
        member, parts = self._members[number], []
        for whole, shard, dealt in zip(member.wholes, member.shards, self._dealt, strict=True):
            padded = np.zeros(whole.size + 1, whole.dtype)
            padded[dealt[number]] = member.memory.read(shard).ravel()[_by_tile(shard)]
            parts.append(padded[:-1])
        return np.concatenate(parts)

    def _to_shards(self, number: int, flat: Array) -> None:
        member = self._members[number]
        parts = np.split(flat, np.cumsum([x.size for x in member.wholes])[:-1])
        for part, shard, dealt in zip(parts, member.shards, self._dealt, strict=True):
            contents = np.empty(shard.size, shard.dtype)
            contents[_by_tile(shard)] = np.append(part, np.zeros(1, part.dtype))[dealt[number]]
            member.memory.write(shard, contents)


def _sent(phase: Phase, member: int, round: int) -> Iterator[_Message]:
    peers, parts = phase.level.peers(member), phase.parts
    if phase.ring is None:
        for peer in peers:
            if peer != member:
                owner = peer if phase.kind == "reduce-scatter" else member
                yield _Message(member, peer, _Part(owner % parts, parts))
        return
    # A share's sum starts just after its owner and ends there, and the result then sets out from there.
    behind = round + (phase.kind == "reduce-scatter")
    for parity, order in enumerate([phase.ring, phase.ring[::-1]]):
        ring = [peers[place] for place in order]
        at = ring.index(member)
        yield _Message(member, ring[(at + 1) % len(ring)], _Part(ring[at - behind] % parts, parts, parity))


def _owners(dealt: Ints) -> Ints:
    """The member whose share each element is in."""
    members, slots = np.nonzero(dealt != shards.PADDING)
    owners = np.empty_like(members)
    owners[dealt[members, slots]] = members
    return owners


def _by_tile(shard: Tensor) -> Ints:
    return shard.layout.owners().ravel().argsort(kind="stable")
