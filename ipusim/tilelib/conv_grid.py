"""From a plan to its vertices: the block of each operand that each tile takes, and the layouts that suit."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape, device_bytes
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import Boxes, Span, grid_spans
from ipusim.tile.layout import Layout, distinct, last_long_axis, widths
from ipusim.tilelib.conv_cycles import AMP, SLIC, UNFOLDED_AMP, VERTICAL_MAC, Arithmetic
from ipusim.tilelib.conv_plan import Plan, Problem, grains
from ipusim.tilelib.windows import input_span

# The axes of the grid of vertices are [Ci, *kernel, N, G, *field, Co]. Co is last, so tile pairs share input.
_INPUTS, _OUTPUTS = 0, -1


class _Order(NamedTuple):
    """How a vertex needs an operand stored: see `Layout`."""

    inner: int | None
    grouping: int


@dataclass(frozen=True)
class Grid:
    """For sums [pieces, N, G, Co, *field] from x [N, G, Ci, *input_field] and w [G, Co, Ci, *kernel]."""

    problem: Problem
    method: str
    arithmetic: Arithmetic
    tiles: Array
    cuts: list[Ints]

    @cached_property
    def term_cuts(self) -> tuple[Shape, ...]:
        """Along the input channels and each axis of the kernel. Each cell gives one partial sum."""
        return tuple(tuple(each.tolist()) for each in self.cuts[: self._batch])

    @property
    def pieces(self) -> int:
        return math.prod(self.tiles.shape[: self._batch])

    @cached_property
    def sums(self) -> Boxes:
        batch, groups, *field, outputs = grid_spans(self.cuts)[self._batch :]
        piece = np.arange(self.pieces).reshape(*self.tiles.shape[: self._batch], *[1] * (3 + len(field)))
        spans = [(piece, piece + 1), batch, groups, outputs, *field]
        return Boxes.grid(self.tiles, spans, self._sums_order.inner)

    @cached_property
    def input(self) -> Boxes:
        inputs, *taps = (spans := grid_spans(self.cuts))[: self._batch]
        batch, groups, *field, _ = spans[self._batch :]
        seen = zip(self.problem.input_field, field, taps, strict=True)
        spatial: list[Span] = [input_span(self.problem.window, axis, *each) for axis, each in enumerate(seen)]
        return Boxes.grid(self.tiles, [batch, groups, inputs, *spatial], *self._operand_order(groups_axis=1))

    @cached_property
    def weights(self) -> Boxes:
        inputs, *taps = (spans := grid_spans(self.cuts))[: self._batch]
        spans = [spans[self._groups], spans[_OUTPUTS], inputs, *taps]
        return Boxes.grid(self.tiles, spans, *self._operand_order(groups_axis=0))

    @cached_property
    def sums_layout(self) -> Layout:
        batch, groups, *field, outputs = self.cuts[self._batch :]
        tiles = np.moveaxis(self.tiles.reshape(-1, *self.tiles.shape[self._batch :]), _OUTPUTS, 3)
        return Layout([np.arange(self.pieces + 1), batch, groups, outputs, *field], tiles, *self._sums_order)

    @cached_property
    def result_layout(self) -> Layout:
        """The tiles that have a result's partial sums share it, in whole groups if those go round."""
        sums, vector = self.sums_layout, self._vector(self.problem.result)
        grouped = sums.elements.max() >= sums.grouping * self.pieces
        return mapping.collapsed(sums, (0,), max(sums.grouping * grouped, vector)).grouped(sums.grouping)

    @cached_property
    def input_layout(self) -> Layout:
        """Each input goes to the tiles whose outputs lie over it, which leaves only the halos to fetch."""
        batch, groups, *field, _ = self.cuts[self._batch :]
        cuts, users = [batch, groups, self.cuts[_INPUTS]], self._input_users
        for axis, (outputs, extent) in enumerate(zip(field, self.problem.input_field, strict=True)):
            scaled, kept = np.unique(outputs[:-1] * extent // outputs[-1], return_index=True)
            cuts.append(np.append(scaled, extent))
            users = users.take(kept, 3 + axis)
        return self._shared_out(cuts, users, self._operand_order(groups_axis=1))

    @cached_property
    def weights_layout(self) -> Layout:
        cuts = [self.cuts[self._groups], self.cuts[_OUTPUTS], *self.cuts[: self._batch]]
        return self._shared_out(cuts, self._weights_users, self._operand_order(groups_axis=0))

    def misplaced_bytes(self, x: Layout, w: Layout) -> tuple[int, ...]:
        """A tile's share of each operand whose layout is not the one that suits."""
        # Where an operand starts mostly settles it, and saves making the layout.
        suits = (
            x.tiles.flat[0] in self._input_users[(0,) * len(x.shape)] and x.serves_as(self.input_layout),
            w.tiles.flat[0] in self._weights_users[(0,) * len(w.shape)] and w.serves_as(self.weights_layout),
        )
        sizes = (math.prod(each.shape) for each, suited in zip((x, w), suits, strict=True) if not suited)
        return tuple(size * device_bytes(self.problem.dtype) // self.tiles.size for size in sizes)

    @property
    def _batch(self) -> int:
        return 1 + len(self.problem.field)

    @property
    def _groups(self) -> int:
        return self._batch + 1

    @property
    def _is_across_groups(self) -> bool:
        return self.method == VERTICAL_MAC or (self.method == SLIC and self.problem.inputs == 1)

    def _operand_order(self, groups_axis: int) -> _Order:
        if self._is_across_groups:
            return _Order(groups_axis, self.arithmetic.depth)
        if self.method == UNFOLDED_AMP and self.problem.has_long_kernel:
            # Its rows are long enough to fill the AMP, however few input channels a tile has.
            terms = tuple(int(widths(each).max()) for each in self.cuts[: self._batch])
            return _Order(2 + (last_long_axis(terms) or 0), self.arithmetic.depth)
        return _Order(2, self.arithmetic.depth)

    @property
    def _sums_order(self) -> _Order:
        problem = self.problem
        if problem.outputs > 1:
            return _Order(
                3, self.arithmetic.units if self.method in (AMP, UNFOLDED_AMP) else self.arithmetic.depth
            )
        if self._is_across_groups:
            return _Order(2, self.arithmetic.depth)
        return _Order(last_long_axis((1, problem.batch, 1, 1, *problem.field)), 0)

    def _vector(self, dtype: DType) -> int:
        return self.arithmetic.target.vector_bytes // device_bytes(dtype)

    @cached_property
    def _input_users(self) -> Array:
        return self.users(self._batch, self._groups, _INPUTS, *range(self._groups + 1, self.tiles.ndim - 1))

    @cached_property
    def _weights_users(self) -> Array:
        return self.users(self._groups, _OUTPUTS, *range(self._batch))

    def users(self, *axes: int) -> Array:
        """For each cell of these axes, the tiles that work on it."""
        moved = np.moveaxis(self.tiles, axes, range(len(axes)))
        return moved.reshape(*moved.shape[: len(axes)], -1)

    @staticmethod
    def holders(users: Array, block_bytes: int) -> Array:
        """A small block goes to only some of its users, since each holder costs every user a message."""
        count = min(mapping.ceil_div(block_bytes, mapping.LEAST_BYTES), users.shape[-1])
        return np.asarray(users.take(np.arange(count) * users.shape[-1] // count, -1))

    def _shared_out(self, cuts: list[Ints], users: Array, order: _Order) -> Layout:
        block_bytes = math.prod(int(widths(each).max()) for each in cuts) * device_bytes(self.problem.dtype)
        users = self.holders(users, block_bytes)
        grain = order.grouping or self._vector(self.problem.dtype)
        return mapping.shared_out(cuts, users, grain, order.inner).grouped(order.grouping)


@lru_cache(1024)
def lay_out(problem: Problem, plan: Plan, target: Target, tiles: range) -> Grid:
    """`problem` is one serial slice."""
    grain = grains(problem, target)
    batch_split, *field_splits = plan.positions
    axes = [
        (problem.inputs, plan.inputs, grain.inputs),
        *((extent, split, 1) for extent, split in zip(problem.window.kernel, plan.taps, strict=True)),
        (problem.batch, batch_split, 1),
        (problem.groups, plan.groups, grain.groups),
        *((extent, split, 1) for extent, split in zip(problem.field, field_splits, strict=True)),
        (problem.outputs, plan.outputs, grain.outputs),
    ]
    cuts = [distinct(mapping.even_cuts(*axis)) for axis in axes]  # a short slice may have fewer pieces
    shape = [len(each) - 1 for each in cuts]
    table = _chosen_tiles(math.prod(shape), tiles, target, zlib.crc32(repr(plan).encode()))
    arithmetic = Arithmetic(target, problem.dtype, problem.partials)
    return Grid(problem, plan.method, arithmetic, table.reshape(shape), cuts)


def _chosen_tiles(count: int, tiles: range, target: Target, seed: int) -> Ints:
    """Whole pairs, if there are enough. They start anywhere, so the spare tiles are not always the same."""
    first = tiles.start + tiles.start % target.tiles % 2
    pairs = (tiles.stop - first) // 2
    if count > 2 * pairs:
        return tiles.start + np.arange(count)
    # A short run does not wrap round, which would put the whole chip between its ends.
    starts = pairs if count > pairs else pairs - (count - 1) // 2
    return first + (seed % starts * 2 + np.arange(count)) % (2 * pairs)
