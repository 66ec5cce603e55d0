"""The exchange that a step implies: what each tile needs, less what it holds.

A message takes all that one tile holds of one block to every other tile that needs this block, in a single
multicast. `routes` finds the messages, and this module puts bytes and cycles to them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.target import Target
from ipusim.tile.boxes import Boxes, holdings
from ipusim.tile.layout import Layout, distinct
from ipusim.tile.pertile import NOTHING, PerTile
from ipusim.tile.routes import Routes

_WORD_BYTES = 4  # the exchange moves whole words

Links: TypeAlias = dict[tuple[int, int], tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Port:
    """One direction of the tiles' exchange interfaces."""

    bytes: PerTile = NOTHING
    messages: PerTile = NOTHING
    cycles: PerTile = NOTHING  # of the messages that stay on one IPU
    link_bytes: PerTile = NOTHING  # the rest


@dataclass(frozen=True, eq=False)
class Traffic:
    sent: Port
    received: Port
    staged_bytes: PerTile
    """Blocks that are not wholly in place, and so need a buffer."""
    looped_bytes: PerTile
    """The part of the staged blocks that is on the tile already, and that it sends to itself."""
    copied_bytes: PerTile
    """The part that is on the tile already, and that a vertex copies."""
    reordered_bytes: PerTile
    """What the holders must transpose or regroup first, because the blocks are wanted in another order."""
    reordering_cycles: PerTile
    is_transposed: bool
    """If not, whatever is reordered is only regrouped."""
    links: Links
    """From one IPU to another, the bytes and the number of tiles that send them."""

    def reversed(self) -> Traffic:
        """Of delivering the blocks to their holders."""
        links = {(to, source): load for (source, to), load in self.links.items()}
        return replace(self, sent=self.received, received=self.sent, links=links)


@lru_cache(4096)
def fetch(layout: Layout, boxes: Boxes, item_bytes: int, target: Target) -> Traffic:
    """The traffic that brings every box to its tile."""
    routes = Routes(layout, boxes)
    pieces, demands = routes.pieces, routes.demands
    messages = _Messages(routes, item_bytes, target)
    block_bytes = routes.extents.prod(axis=1) * item_bytes
    reordered, cycles_a_byte = _reordering(layout, boxes, routes.extents, item_bytes, target)
    has_fill = routes.per_block(messages.bytes) < block_bytes

    # A block that is not wholly in place is put together in a buffer. The tile sends its own part to
    # itself, along with what arrives, unless a vertex copies it sooner.
    incoming = messages.incoming_bytes
    staged = (incoming > 0) | (reordered | has_fill)[demands.block]
    kept = block_bytes[demands.block] - incoming
    looping = routes.held(messages.cycles) * (incoming > 0)
    looping[looping > target.copy_setup_cycles + kept / target.vector_bytes] = 0
    copied = staged & (looping == 0) & ~reordered[demands.block]

    vectors = -(-block_bytes // target.vector_bytes)
    of_pieces = reordered[pieces.block]
    reordered_bytes = PerTile.tally(pieces.tile[of_pieces], messages.bytes[of_pieces])
    return Traffic(
        messages.sent(),
        messages.received(looping),
        staged_bytes=PerTile.tally(demands.tile, vectors[demands.block] * staged) * target.vector_bytes,
        looped_bytes=PerTile.tally(demands.tile, kept * (looping > 0)),
        copied_bytes=PerTile.tally(demands.tile, kept * copied),
        reordered_bytes=reordered_bytes,
        reordering_cycles=reordered_bytes * cycles_a_byte,
        is_transposed=boxes.inner not in (None, layout.inner),
        links=messages.links,
    )


def _reordering(
    layout: Layout, boxes: Boxes, extents: Ints, item_bytes: int, target: Target
) -> tuple[Array, float]:
    """Which blocks are wanted in another order than they are stored in, and the cycles a byte to change it.

    Other groups along the inner axis take a copy, which starts afresh for each run that the two orders have
    in common. Another inner axis takes a vertex that transposes squares, whose side is a group.
    """
    if boxes.inner is None or not len(extents):
        return np.zeros(len(extents), bool), 0
    along, wanted = extents[:, boxes.inner], boxes.grouping
    held = 1
    if wanted and layout.inner is not None:
        held = int(holdings(layout).extents[:, layout.inner].max(initial=1))

    def regrouping(stored: int, wanted: int) -> float:
        if stored == wanted or not wanted:
            return 0
        return target.copy_run_cycles / (min(stored, wanted) * item_bytes) + 1 / target.vector_bytes

    if boxes.inner != layout.inner:
        cutting = regrouping(layout.grouping or max(held, wanted), wanted)
        return along > 1, cutting + 1 / target.transpose_bytes_per_cycle
    # What is narrower than a group is a group of its own.
    copying = regrouping(min(layout.grouping or held, held), min(wanted, int(along.max())))
    return (extents.prod(axis=1) > along) & bool(copying), copying


class _Messages:
    """One for each piece. Each IPU's own part of a block is exchanged there, and the rest takes the links."""

    def __init__(self, routes: Routes, item_bytes: int, target: Target) -> None:
        self._routes, self._tiles = routes, target.tiles
        size = routes.pieces.elements * item_bytes
        self.bytes = size.astype(float)
        self.incoming_bytes = routes.arriving(self.bytes)
        """For each demand."""
        self._wire_bytes = (size + _WORD_BYTES - 1) // _WORD_BYTES * _WORD_BYTES
        self.cycles = _message_cycles(routes, self._wire_bytes, target)
        self.links = _links(routes, self.bytes, target.tiles)

    def sent(self) -> Port:
        routes, holder = self._routes, self._routes.pieces.tile
        takers = near = routes.takers[routes.pieces.block]
        link_bytes = NOTHING
        if self.links:
            of_pieces, of_demands, count = self._by_block_and_ipu()
            near = np.bincount(of_demands, minlength=count)[of_pieces]
            link_bytes = PerTile.tally(holder, self._wire_bytes * (near < takers))
        leaves = takers > routes.is_own
        return Port(
            PerTile.tally(holder, self.bytes * leaves),
            PerTile.tally(holder, leaves),
            PerTile.tally(holder, self.cycles * (near > routes.is_own)),
            link_bytes,
        )

    def received(self, looping: Array) -> Port:
        """`looping` is the cycles that each demand's tile spends on a message to itself."""
        routes, taker = self._routes, self._routes.demands.tile
        if self.links:
            of_pieces, of_demands, count = self._by_block_and_ipu()
            cycles, near = (np.bincount(of_pieces, x, count)[of_demands] for x in (self.cycles, self.bytes))
            cycles = cycles - routes.held(self.cycles)
            link_bytes = PerTile.tally(taker, routes.per_block(self.bytes)[routes.demands.block] - near)
        else:
            cycles, link_bytes = routes.arriving(self.cycles), NOTHING
        return Port(
            PerTile.tally(taker, self.incoming_bytes),
            PerTile.tally(taker, routes.arriving(np.ones(len(self.bytes)))),
            PerTile.tally(taker, cycles + looping),
            link_bytes,
        )

    def _by_block_and_ipu(self) -> tuple[Ints, Ints, int]:
        """Group the pieces and the demands. Returns the group of each, and the number of groups."""
        pieces, demands, blocks = self._routes.pieces, self._routes.demands, len(self._routes.extents)
        of_pieces, of_demands = (x.tile // self._tiles * blocks + x.block for x in (pieces, demands))
        return of_pieces, of_demands, int(max(of_pieces.max(), of_demands.max())) + 1


def _message_cycles(routes: Routes, wire_bytes: Ints, target: Target) -> Array:
    """How long each piece holds the ports that it passes through."""
    cycles = wire_bytes / target.exchange_bytes_per_cycle
    multicast = (routes.takers > 1)[routes.pieces.block]
    if count := np.count_nonzero(multicast):
        cycles[multicast & _goes_to_pairs(routes, target.tiles)] /= target.exchange_pair_speedup
    if count > 1:  # each must wait until all its takers are free
        cycles[multicast] = cycles[multicast] / target.multicast_efficiency + target.multicast_gap_cycles
    return np.maximum(cycles, target.message_cycles)


def _goes_to_pairs(routes: Routes, tiles_per_ipu: int) -> Array:
    """For each piece, whether every taker's partner takes it too, or sends it."""
    pieces, demands = routes.pieces, routes.demands
    is_alone = ~routes.needs(demands.block, _partner(demands.tile, tiles_per_ipu))
    alone = np.bincount(demands.block, is_alone, len(routes.extents))[pieces.block]
    to_partner = routes.needs(pieces.block, _partner(pieces.tile, tiles_per_ipu)) & ~routes.is_own
    return np.asarray(alone == to_partner)


def _partner(tiles: Ints, tiles_per_ipu: int) -> Ints:
    """Tiles 2n and 2n + 1 of an IPU are a pair, which can take one message through both its ports."""
    return tiles + 1 - 2 * (tiles % tiles_per_ipu & 1)


def _links(routes: Routes, piece_bytes: Array, tiles_per_ipu: int) -> Links:
    """A message crosses to each IPU once, and is multicast there."""
    pieces, demands = routes.pieces, routes.demands
    if max(pieces.tile.max(initial=0), demands.tile.max(initial=0)) < tiles_per_ipu:
        return {}
    source, destination = pieces.tile // tiles_per_ipu, demands.tile // tiles_per_ipu
    links: Links = {}
    for to in np.flatnonzero(np.bincount(destination)).tolist():
        if (foreign := source != to).any():
            wanted = np.bincount(demands.block[destination == to], minlength=len(routes.extents)) > 0
            crossing = foreign & wanted[pieces.block]
            loads = np.bincount(source[crossing], piece_bytes[crossing])
            senders = np.bincount(distinct(pieces.tile[crossing]) // tiles_per_ipu)
            for ipu in np.flatnonzero(senders).tolist():
                links[ipu, to] = int(loads[ipu]), int(senders[ipu])
    return links
