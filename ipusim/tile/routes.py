"""The geometry of an exchange: which tiles need each block of a tensor, and which hold its parts.

      block 0       block 1          Vertices that have the same box want one *block*.
    +---------+-+-------------+      A *demand* is a block and a tile that needs it.
    | tile 4  | :   tile 5    |      A *piece* is all that one tile holds of one block: here
    +---------+-+-------------+      (0, tile 4), (0, tile 5) and (1, tile 5).

The blocks are laid over the layout's cells, so the work is in proportion to the pieces, and not to bytes.
"""

from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.tile._counting import find, overlay
from ipusim.tile.boxes import Boxes
from ipusim.tile.layout import Layout, distinct


class Demands(NamedTuple):
    block: Ints
    tile: Ints


class Pieces(NamedTuple):
    block: Ints
    tile: Ints
    elements: Ints


class Routes:
    """Demands and pieces are both sorted by block, and then by tile."""

    def __init__(self, layout: Layout, boxes: Boxes) -> None:
        low, high, block_of_box = _distinct_blocks(boxes)
        self.extents = high - low
        """Of each block."""
        tiles = max(int(boxes.tiles.max(initial=0)), int(layout.tiles.max(initial=0))) + 1
        self.demands = Demands(*np.divmod(distinct(block_of_box * tiles + boxes.tiles), tiles))
        pieces = Pieces(*overlay(layout.cuts, layout.tiles.ravel(), low, high))
        order = np.argsort(pieces.block * tiles + pieces.tile, kind="stable")  # the blocks stay in place
        self.pieces = Pieces(pieces.block, pieces.tile[order], pieces.elements[order])
        self.takers = np.bincount(self.demands.block, minlength=len(low))
        """How many tiles need each block."""
        self._first_demand = np.append(0, self.takers.cumsum())
        holders_demand = self._demand(self.pieces.block, self.pieces.tile)
        self.is_own = holders_demand >= 0
        """For each piece, whether its holder needs the block too."""
        self._own_pieces = np.flatnonzero(self.is_own)
        self._own_demands = holders_demand[self._own_pieces]

    def needs(self, block: Ints, tile: Ints) -> Array:
        return self._demand(block, tile) >= 0

    def per_block(self, per_piece: Array) -> Array:
        return np.bincount(self.pieces.block, per_piece, len(self.extents))

    def held(self, per_piece: Array) -> Array:
        """For each demand, the number of the piece that its own tile holds, or 0."""
        held = np.zeros(len(self.demands.block))
        held[self._own_demands] = per_piece[self._own_pieces]
        return held

    def arriving(self, per_piece: Array) -> Array:
        """For each demand, the sum over its block's pieces that other tiles hold."""
        return np.asarray(self.per_block(per_piece)[self.demands.block] - self.held(per_piece))

    def _demand(self, block: Ints, tile: Ints) -> Ints:
        return find(self._first_demand, self.demands.tile, block, tile)


def _distinct_blocks(boxes: Boxes) -> tuple[Ints, Ints, Ints]:
    """The corners of each distinct block, and which of them each box is."""
    corners = np.vstack([boxes.low.T, boxes.high.T, np.zeros((1, len(boxes)), np.int64)])
    corners = corners.astype(np.min_scalar_type(-corners.max(initial=1) - 1))  # narrow keys sort by radix
    order = np.lexsort(corners)
    corners = corners.take(order, axis=1)
    new = np.ones(len(boxes), bool)
    new[1:] = (corners[:, 1:] != corners[:, :-1]).any(axis=0)
    block_of_box = np.empty(len(boxes), np.int64)
    block_of_box[order] = new.cumsum() - 1
    return boxes.low.take(order[new], axis=0), boxes.high.take(order[new], axis=0), block_of_box
