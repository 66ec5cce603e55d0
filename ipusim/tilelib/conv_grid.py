"""From a plan to its vertices: the block of each operand that each tile takes, and the layouts that suit."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise, product

import numpy as np

from ipusim.dtypes import Array, Ints, device_bytes
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import Boxes, Span, grid_spans
from ipusim.tile.layout import Layout, distinct
from ipusim.tilelib.conv_plan import Plan, Problem, grains
from ipusim.tilelib.windows import input_span


@dataclass(frozen=True)
class Grid:
    """Vertices by pieces of [Ci, kernel rows, N, G, *field, Co]. Co is last, so tile pairs share input."""

    problem: Problem
    tiles: Array
    cuts: list[Ints]
    grain: int

    @cached_property
    def pieces(self) -> tuple[tuple[range, range], ...]:
        """The input channels and kernel rows behind each partial sum."""
        channels, rows = ([range(*bounds) for bounds in pairwise(cuts.tolist())] for cuts in self.cuts[:2])
        return tuple(product(channels, rows))

    @cached_property
    def sums(self) -> Boxes:
        _, _, batch, groups, *field, outputs = grid_spans(self.cuts)
        piece = np.arange(len(self.pieces)).reshape(*self.tiles.shape[:2], *[1] * (self.tiles.ndim - 2))
        return Boxes.grid(self.tiles, [(piece, piece + 1), batch, groups, outputs, *field], inner=3)

    @cached_property
    def input(self) -> Boxes:
        inputs, _, batch, groups, *field, _ = grid_spans(self.cuts)
        seen = zip(self.problem.input_field, field, self._taps(), strict=True)
        spans = [input_span(self.problem.window, axis, *each) for axis, each in enumerate(seen)]
        return Boxes.grid(self.tiles, [batch, groups, inputs, *spans], inner=2)

    @cached_property
    def weights(self) -> Boxes:
        inputs, _, _, groups, *_, outputs = grid_spans(self.cuts)
        return Boxes.grid(self.tiles, [groups, outputs, inputs, *self._taps()], inner=2)

    @cached_property
    def sums_layout(self) -> Layout:
        _, _, batch, groups, *field, outputs = self.cuts
        tiles = np.moveaxis(self.tiles, -1, 4)
        pieces = np.arange(len(self.pieces) + 1)
        return Layout([pieces, batch, groups, outputs, *field], tiles.reshape(-1, *tiles.shape[2:]), 3)

    @cached_property
    def input_layout(self) -> Layout:
        """Each input goes to the tiles whose outputs lie over it, which leaves only the halos to fetch."""
        inputs, _, batch, groups, *field, _ = self.cuts
        tiles = np.moveaxis(self.tiles, (0, 1), (2, -1))
        cuts = [batch, groups, inputs]
        for axis, (outputs, extent) in enumerate(zip(field, self.problem.input_field, strict=True)):
            scaled, kept = np.unique(outputs[:-1] * extent // outputs[-1], return_index=True)
            cuts.append(np.append(scaled, extent))
            tiles = tiles.take(kept, 3 + axis)
        return mapping.shared_out(cuts, tiles.reshape(*tiles.shape[:-2], -1), self.grain, 2)

    @cached_property
    def weights_layout(self) -> Layout:
        inputs, rows, _, groups, *_, outputs = self.cuts
        kernel = [
            rows if axis == 0 else np.array([0, n]) for axis, n in enumerate(self.problem.window.kernel)
        ]
        cuts = [groups, outputs, inputs, *kernel]
        users = np.moveaxis(self.tiles, (3, -1, 0, 1), range(4)).reshape(
            *(len(each) - 1 for each in cuts), -1
        )
        return mapping.shared_out(cuts, users, self.grain, 2)

    def _taps(self) -> list[Span]:
        rows = grid_spans(self.cuts)[1]
        return [rows if axis == 0 else (0, extent) for axis, extent in enumerate(self.problem.window.kernel)]


@lru_cache(1024)
def lay_out(problem: Problem, plan: Plan, target: Target, tiles: range) -> Grid:
    """`problem` is one serial slice."""
    in_grain, out_grain = grains(problem, target)
    batch_split, *field_splits = plan.positions
    axes = [
        (problem.inputs, plan.inputs, in_grain),
        (math.prod(problem.window.kernel[:1]), plan.taps, 1),
        (problem.batch, batch_split, 1),
        (problem.groups, plan.groups, 1),
        *((extent, split, 1) for extent, split in zip(problem.field, field_splits, strict=True)),
        (problem.outputs, plan.outputs, out_grain),
    ]
    cuts = [distinct(mapping.even_cuts(*axis)) for axis in axes]  # a short slice may have fewer pieces
    shape = [len(each) - 1 for each in cuts]
    # Problems start on different pairs of tiles, so that the spare tiles are not always the same ones.
    start = zlib.crc32(repr(problem).encode()) % max(len(tiles) // 2, 1) * 2
    table = tiles.start + (start + np.arange(math.prod(shape))) % len(tiles)
    return Grid(problem, table.reshape(shape), cuts, target.vector_bytes // device_bytes(problem.dtype))
