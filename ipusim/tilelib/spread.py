"""Which tiles do a piece of work: those that hold its operands, or a grid that repays moving them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape, device_bytes
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import holdings
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout, last_long_axis
from ipusim.tile.pertile import PerTile
from ipusim.tile.tensor import Tensor

_MESSAGE_PRICE = 24  # cycles that a choice must save for each message beyond the usual number


class Share(NamedTuple):
    """The fullest tile's part of a tensor, with an entry for each layout that is weighed.

    A row is all the elements along the axes that the work reduces. With no such axes, it is one element.
    """

    rows: Array  # of which the tile has a piece
    length: Array  # of each piece
    pieces: Array  # of a whole row
    along_rows: bool  # the elements of a piece are neighbours in memory


Cost: TypeAlias = Callable[[Target, Share], Array]
"""The cycles of some work. Choices are cached by it, so it should be a frozen dataclass."""


class _Placed(NamedTuple):
    """An operand of the full size that has its tiles already."""

    layout: Layout
    item_bytes: int


class _Operands(NamedTuple):
    """All that decides the exchange of some operands, before the work or after it."""

    placed: tuple[_Placed, ...]
    is_fetched: bool  # one that is broadcast has its tiles already, so it travels if the work is spread
    repeated: tuple[int, ...]  # the axes along which the unmapped ones are broadcast

    @staticmethod
    def of(tensors: Sequence[Tensor], shape: Shape) -> _Operands:
        placed, is_fetched, repeated = {}, False, set()
        for x in tensors:
            if x.size != math.prod(shape) or x.has_repeats:
                stored = x.broadcast(shape).before_broadcast()
                if stored.layout.is_complete:
                    is_fetched |= bool(stored.layout.elements)
                else:
                    repeated |= {axis for axis, extent in enumerate(stored.shape) if extent != shape[axis]}
            elif x.layout.is_complete and x.layout.elements:
                placed[x.key] = _Placed(x.reshape(shape).layout, device_bytes(x.dtype))
        return _Operands(tuple(placed.values()), is_fetched, tuple(sorted(repeated)))

    def cycles(self, target: Target, splits: Ints, block: Array, to: Layout | None = None) -> Array:
        """Of their exchange, for blocks with so many pieces along each axis. `to` is their layout, if any."""
        moved = [x for x in self.placed if x.layout is not to]
        is_spread = splits.prod(axis=-1) > 1
        is_needed = (
            bool(moved) | (self.is_fetched & is_spread) | (splits[..., self.repeated] > 1).any(axis=-1)
        )
        held = PerTile.sum(x.layout.elements * x.item_bytes for x in moved).max()
        port_bytes = np.maximum(held, block * sum(x.item_bytes for x in moved))
        return np.asarray(is_needed * exchange_cycles(target, port_bytes))


def cheapest_layout(
    g: Graph,
    cost: Cost,
    shape: Shape,
    dtype: DType,
    axes: Sequence[int],
    usual: Layout | None,
    read: Sequence[Tensor] = (),
    written: Sequence[Tensor] = (),
) -> Layout:
    """The layout for work on a tensor of `shape`, by its cost and that of moving its operands.

    It is the `usual` one, such as an operand's own, unless a grid is clearly cheaper. An unmapped operand
    moves for nothing, since the caller can give it the layout that is chosen.
    """
    if not math.prod(shape):
        return mapping.unmapped(shape)
    if usual is not None and not _is_within(usual, g.tiles):  # spread over more than this work may use
        return usual
    inbound, outbound = _Operands.of(read, shape), _Operands.of(written, shape)
    return _cheapest(g.target, g.tiles, cost, shape, dtype, tuple(axes), usual, inbound, outbound)


def exchange_cycles(target: Target, port_bytes: Array) -> Array:
    """An estimate of a sync and an exchange, from the bytes that the busiest tile sends or receives."""
    latency = target.sync_cycles + target.exchange_latency_cycles + target.exchange_turnaround_cycles
    return np.asarray(latency + port_bytes / target.exchange_bytes_per_cycle)


def _is_within(layout: Layout, tiles: range) -> bool:
    return tiles.start <= layout.elements.first and layout.elements.end <= tiles.stop


@lru_cache(4096)
def _cheapest(
    target: Target,
    tiles: range,
    cost: Cost,
    shape: Shape,
    dtype: DType,
    axes: tuple[int, ...],
    usual: Layout | None,
    inbound: _Operands,
    outbound: _Operands,
) -> Layout:
    def moving(splits: Ints, block: Array, to: Layout | None = None) -> Array:
        return np.asarray(
            inbound.cycles(target, splits, block, to) + outbound.cycles(target, splits, block, to)
        )

    inner = last_long_axis(shape) if usual is None or usual.inner is None else usual.inner
    grouping = usual.grouping if usual else 0
    grain = grouping or mapping.finest_grain(dtype)
    grids = mapping.row_grids(shape, axes, inner, grain, len(tiles))
    cycles = cost(target, Share(grids.rows, grids.length, grids.pieces, inner in axes))
    cycles = cycles + moving(grids.splits, grids.rows * grids.length)
    cycles = cycles + _code_price(grids.splits, inbound.placed + outbound.placed)
    best = int(np.argmin(cycles))
    if usual is not None:
        share = share_of(usual, axes)
        staying = cost(target, share) + moving(np.array(usual.tiles.shape), share.rows * share.length, usual)
        if staying <= cycles[best] + _least_gain(target, staying):
            return usual
    splits = tuple(grids.splits[best].tolist())
    offset = _offset(inbound.placed[0].layout, math.prod(splits), tiles) if inbound.placed else 0
    return mapping.grid(shape, splits, tiles, inner, grain, offset).grouped(grouping)


def _offset(source: Layout, count: int, tiles: range) -> int:
    """Where a grid of `count` tiles starts: near its source, so that small grids do not pile up."""
    middle = int(source.tiles.flat[source.tiles.size // 2]) - tiles.start
    return max(min(middle - count // 2, len(tiles) - count), 0) // 2 * 2  # tiles take messages in pairs


def _least_gain(target: Target, cycles: Array) -> Array:
    """A new layout takes code and buffers, which two more trips of a plain loop, or 2%, do not repay."""
    return np.asarray(np.maximum(2 * target.workers * target.vertex["add"]["float"], 0.02 * cycles))


def _code_price(splits: Ints, moves: Sequence[_Placed]) -> Array | int:
    """Each message takes code, and a grid that cuts across an operand's cells needs very many."""
    if not moves:
        return 0
    ratios = [splits / x.layout.tiles.shape for x in moves]
    messages = sum(np.ceil(each).prod(axis=1) + np.ceil(1 / each).prod(axis=1) for each in ratios)
    return np.asarray(_MESSAGE_PRICE * np.maximum(messages - mapping.USUAL_MESSAGES, 0))


@lru_cache(4096)
def share_of(layout: Layout, axes: tuple[int, ...]) -> Share:
    """A tile that holds several pieces of a row counts each as a row."""
    rows = elements = layout.elements.max()
    if axes:
        held = holdings(layout, axes)
        rows = PerTile.tally(held.tiles, np.delete(held.extents, axes, 1).prod(axis=1)).max()
    pieces = math.prod(layout.tiles.shape[axis] for axis in axes)
    return Share(np.array(rows), np.array(elements / max(rows, 1)), np.array(pieces), layout.inner in axes)
