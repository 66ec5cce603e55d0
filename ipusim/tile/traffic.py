"""The exchange that a step implies: what each tile needs, less what it holds.

A message takes all that one tile holds of one block to every other tile that needs this block, in a single
multicast. Messages are found by laying the distinct blocks over the layout's cells, so the work is in
proportion to the exchange's own code, and not to its bytes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.target import Target
from ipusim.tile.boxes import Boxes
from ipusim.tile.layout import EVERYWHERE, Layout
from ipusim.tile.pertile import NOTHING, PerTile

_WORD_BYTES = 4  # the exchange moves whole words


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
    """What the holders must transpose first, because the blocks are wanted in another order."""
    links: dict[tuple[int, int], tuple[int, int]]
    """From one IPU to another, the bytes and the number of tiles that send them."""

    def reversed(self) -> Traffic:
        """Of delivering the blocks to their holders."""
        links = {(to, source): load for (source, to), load in self.links.items()}
        rest = self.staged_bytes, self.looped_bytes, self.copied_bytes, self.reordered_bytes
        return Traffic(self.received, self.sent, *rest, links)


@lru_cache(4096)
def fetch(layout: Layout, boxes: Boxes, item_bytes: int, target: Target) -> Traffic:
    """The traffic that brings every box to its tile."""
    low, high, block_of_box = _distinct_blocks(boxes)
    blocks = len(low)
    block_bytes = (high - low).prod(axis=1) * item_bytes
    stride = (max(int(boxes.tiles.max(initial=0)) + 1, layout.elements.end) + 1) // 2 * 2 + 2
    # A pair of a block and a tile is one number. Pairs of tiles, 2n and 2n + 1, differ in its last bit.
    demands = _distinct(block_of_box * stride + boxes.tiles)
    wanted, receiver = np.divmod(demands, stride)
    fan_out = np.bincount(wanted, minlength=blocks)
    lonely = np.bincount(wanted, ~_among(demands ^ 1, demands), blocks)

    block, holder, elements = _pieces(layout, low, high, stride)
    piece_bytes = elements * item_bytes
    words = -(-piece_bytes // _WORD_BYTES) * _WORD_BYTES
    own = _among(block * stride + holder, demands)
    owner_demand = np.searchsorted(demands, (block * stride + holder)[own])
    leaves = fan_out[block] > own
    # Twice as fast if every taker's partner takes the message too, or sends it; but not to just one tile.
    beside_holder = _among((block * stride + holder) ^ 1, demands) & ~own
    paired = (lonely[block] == beside_holder) & (fan_out[block] > 1)
    rate = target.exchange_bytes_per_cycle * np.where(paired, target.exchange_pair_speedup, 1)
    if np.count_nonzero(multicast := fan_out[block] > 1) > 1:  # each must wait until all its takers are free
        rate[multicast] *= target.multicast_efficiency
    piece_cycles = np.maximum(words / rate, target.message_cycles)

    def arriving(per_piece: Array) -> Array:
        """For each demand, the sum over its block's pieces that other tiles hold."""
        whole = np.bincount(block, per_piece, blocks)[wanted].astype(float)  # it is integer when empty
        whole[owner_demand] -= per_piece[own]
        return whole

    incoming = arriving(piece_bytes)
    kept = block_bytes[wanted] - incoming
    reordered = np.zeros(blocks, bool)
    if boxes.inner not in (None, layout.inner):
        reordered = (high - low)[:, boxes.inner] > 1
    has_fill = np.bincount(block, piece_bytes, blocks) < block_bytes
    staged = (incoming > 0) | (reordered | has_fill)[wanted]
    ones = np.ones(len(block))
    looping = np.zeros(len(demands))
    looping[owner_demand] = piece_cycles[own] * (incoming[owner_demand] > 0)
    looping[looping > target.copy_setup_cycles + kept / target.vector_bytes] = 0
    sent = Port(*(PerTile.tally(holder[leaves], x[leaves]) for x in (piece_bytes, ones, piece_cycles)))
    received = Port(
        *(PerTile.tally(receiver, x) for x in (incoming, arriving(ones), arriving(piece_cycles) + looping))
    )
    links = _links(block, holder, piece_bytes, wanted, receiver // target.tiles, blocks, target)
    if links:  # each IPU's own part of a block is exchanged as ever, and the rest takes the links
        ipus = stride // target.tiles + 1
        held, asked = block * ipus + holder // target.tiles, wanted * ipus + receiver // target.tiles
        takers = np.bincount(asked, minlength=blocks * ipus)[held]
        cycles, near = (np.bincount(held, x, blocks * ipus)[asked] for x in (piece_cycles, piece_bytes))
        cycles[owner_demand] -= piece_cycles[own]
        sent = replace(
            sent,
            cycles=PerTile.tally(holder, piece_cycles * (takers > own)),
            link_bytes=PerTile.tally(holder, words * (takers < fan_out[block])),
        )
        far = np.bincount(block, piece_bytes, blocks)[wanted] - near
        received = replace(
            received,
            cycles=PerTile.tally(receiver, cycles + looping),
            link_bytes=PerTile.tally(receiver, far),
        )
    return Traffic(
        sent,
        received,
        staged_bytes=PerTile.tally(receiver, -(-block_bytes // target.vector_bytes)[wanted] * staged)
        * target.vector_bytes,
        looped_bytes=PerTile.tally(receiver, kept * (looping > 0)),
        copied_bytes=PerTile.tally(receiver, kept * (staged & (looping == 0) & ~reordered[wanted])),
        reordered_bytes=PerTile.tally(holder[reordered[block]], piece_bytes[reordered[block]]),
        links=links,
    )


def _distinct_blocks(boxes: Boxes) -> tuple[Ints, Ints, Ints]:
    """The corners of each distinct block, and which of them each box is."""
    corners = np.hstack([boxes.low, boxes.high, np.zeros((len(boxes), 1), np.int64)])
    order = np.lexsort(corners.T)
    new = np.append(True, np.diff(corners[order], axis=0).any(axis=1))[: len(order)]
    block_of_box = np.empty(len(boxes), np.int64)
    block_of_box[order] = np.cumsum(new) - 1
    return boxes.low[order[new]], boxes.high[order[new]], block_of_box


def _pieces(layout: Layout, low: Ints, high: Ints, stride: int) -> tuple[Ints, Ints, Ints]:
    """Block, tile and elements, for every tile that holds a part of a block."""
    block = np.flatnonzero((high > low).all(axis=1))
    cell, elements = np.zeros_like(block), np.ones_like(block)
    for axis, cuts in enumerate(layout.cuts):
        start, stop = low[:, axis], high[:, axis]
        first = np.searchsorted(cuts, start, "right") - 1
        counts = (np.searchsorted(cuts, stop) - first)[block]
        along = np.arange(counts.sum()) + np.repeat(first[block] - (np.cumsum(counts) - counts), counts)
        block, cell, elements = (np.repeat(each, counts) for each in (block, cell, elements))
        cell = cell * (len(cuts) - 1) + along
        elements *= np.minimum(cuts[along + 1], stop[block]) - np.maximum(cuts[along], start[block])
    holder = layout.tiles.ravel()[cell]
    held = holder != EVERYWHERE
    pairs, pair_of_cell = np.unique(block[held] * stride + holder[held], return_inverse=True)
    return pairs // stride, pairs % stride, np.bincount(pair_of_cell, elements[held]).astype(np.int64)


def _distinct(keys: Ints) -> Ints:
    """In order. np.unique hashes them first, which takes several times as long."""
    ordered = np.sort(keys)
    return ordered.compress(np.append(True, ordered[1:] != ordered[:-1])[: len(keys)])


def _among(keys: Ints, ordered: Ints) -> Array:
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return np.asarray(ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys)


def _links(
    block: Ints, holder: Ints, piece_bytes: Ints, wanted: Ints, destination: Ints, blocks: int, target: Target
) -> dict[tuple[int, int], tuple[int, int]]:
    """A message crosses to each IPU once, and is multicast there."""
    links: dict[tuple[int, int], tuple[int, int]] = {}
    source = holder // target.tiles
    for to in np.flatnonzero(np.bincount(destination)).tolist():
        if (foreign := source != to).any():
            crossing = foreign & (np.bincount(wanted[destination == to], minlength=blocks) > 0)[block]
            loads = np.bincount(source[crossing], piece_bytes[crossing])
            senders = np.bincount(_distinct(holder[crossing]) // target.tiles)
            links |= {
                (ipu, to): (int(loads[ipu]), int(senders[ipu])) for ipu in np.flatnonzero(senders).tolist()
            }
    return links
