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


class _Move(NamedTuple):
    """An operand that has its tiles already."""

    layout: Layout
    item_bytes: int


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
    inbound, outbound = (tuple(_moves(each, shape)) for each in (read, written))
    return _cheapest(g.target, g.tiles, cost, shape, dtype, tuple(axes), usual, inbound, outbound)


def exchange_cycles(target: Target, port_bytes: Array) -> Array:
    """An estimate of a sync and an exchange, from the bytes that the busiest tile sends or receives."""
    latency = target.sync_cycles + target.exchange_latency_cycles + target.exchange_turnaround_cycles
    return np.asarray(latency + port_bytes / target.exchange_bytes_per_cycle)


def _is_within(layout: Layout, tiles: range) -> bool:
    return tiles.start <= layout.elements.first and layout.elements.end <= tiles.stop


def _moves(operands: Sequence[Tensor], shape: Shape) -> list[_Move]:
    """What is broadcast is small, and travels whichever layout is chosen."""
    whole = (x.reshape(shape) for x in operands if x.size == math.prod(shape) and not x.has_repeats)
    return [
        _Move(x.layout, device_bytes(x.dtype)) for x in whole if x.layout.is_complete and x.layout.elements
    ]


@lru_cache(4096)
def _cheapest(
    target: Target,
    tiles: range,
    cost: Cost,
    shape: Shape,
    dtype: DType,
    axes: tuple[int, ...],
    usual: Layout | None,
    inbound: tuple[_Move, ...],
    outbound: tuple[_Move, ...],
) -> Layout:
    def moving(block: Array, to: Layout | None) -> Array | int:
        phases = ([x for x in moves if x.layout is not to] for moves in (inbound, outbound))
        return sum(_moving_cycles(target, moves, block) for moves in phases if moves)

    inner = last_long_axis(shape) if usual is None or usual.inner is None else usual.inner
    grouping = usual.grouping if usual else 0
    grain = grouping or mapping.finest_grain(dtype)
    grids = mapping.row_grids(shape, axes, inner, grain, len(tiles))
    cycles = cost(target, Share(grids.rows, grids.length, grids.pieces, inner in axes))
    cycles = cycles + moving(grids.rows * grids.length, None)
    cycles = cycles + _code_price(grids.splits, inbound + outbound)
    best = int(np.argmin(cycles))
    if usual is not None:
        share = share_of(usual, axes)
        staying = cost(target, share) + moving(share.rows * share.length, usual)
        if staying <= cycles[best] + _least_gain(target, staying):
            return usual
    return mapping.grid(shape, tuple(grids.splits[best].tolist()), tiles, inner, grain).grouped(grouping)


def _least_gain(target: Target, cycles: Array) -> Array:
    """A new layout takes code and buffers, which two more trips of a plain loop, or 2%, do not repay."""
    return np.asarray(np.maximum(2 * target.workers * target.vertex["add"]["float"], 0.02 * cycles))


def _code_price(splits: Ints, moves: Sequence[_Move]) -> Array | int:
    """Each message takes code, and a grid that cuts across an operand's cells needs very many."""
    if not moves:
        return 0
    ratios = [splits / x.layout.tiles.shape for x in moves]
    messages = sum(np.ceil(each).prod(axis=1) + np.ceil(1 / each).prod(axis=1) for each in ratios)
    return np.asarray(_MESSAGE_PRICE * np.maximum(messages - mapping.USUAL_MESSAGES, 0))


def _moving_cycles(target: Target, moves: Sequence[_Move], block: Array) -> Array:
    held = PerTile.sum(x.layout.elements * x.item_bytes for x in moves).max()
    return exchange_cycles(target, np.maximum(held, block * sum(x.item_bytes for x in moves)))


@lru_cache(4096)
def share_of(layout: Layout, axes: tuple[int, ...]) -> Share:
    """A tile that holds several pieces of a row counts each as a row."""
    rows = elements = layout.elements.max()
    if axes:
        held = holdings(layout, axes)
        rows = PerTile.tally(held.tiles, np.delete(held.extents, axes, 1).prod(axis=1)).max()
    pieces = math.prod(layout.tiles.shape[axis] for axis in axes)
    return Share(np.array(rows), np.array(elements / max(rows, 1)), np.array(pieces), layout.inner in axes)
