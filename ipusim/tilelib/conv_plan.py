"""The planner of convolutions, and of matmuls, which are convolutions with no spatial axes.

A plan cuts the channels into serial slices, done one after another, and each slice into a block for each
tile. Cutting the input channels or the kernel leaves partial sums to reduce. Of the plans whose temporaries
fit the memory proportion, it picks the one with the fewest cycles, pricing all of them at once in arrays.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, product
from numbers import Real
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape, device_bytes
from ipusim.errors import Error
from ipusim.kernels.window import Window
from ipusim.target import Target
from ipusim.tile.allocator import Regions
from ipusim.tile.mapping import (
    LEAST_BYTES,
    all_choices,
    all_splits,
    ceil_div,
    split_frontier,
    thinned,
    useful_splits,
)
from ipusim.tilelib.conv_cycles import STREAMING, Arithmetic, block_of, slicing_cycles, span_of
from ipusim.tilelib.reduce_cycles import cast_cycles, gathering_cycles, step_overhead
from ipusim.tilelib.widening import Packing

MOST_SLICES = 64
_SERIAL_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, MOST_SLICES)
_SHORT_KERNEL = 9  # taps, however small the field
_PATIENCE = 2  # the search ends once so many numbers of slices in a row bring no gain
_NEAR_ENOUGH = 1.03  # or once it is this close to the best that they could bring


@dataclass(frozen=True)
class Problem:
    """out [N, G, Co, *field] from x [N, G, Ci, *input_field] and w [G, Co, Ci, *kernel]."""

    batch: int
    groups: int
    inputs: int
    outputs: int
    input_field: Shape
    field: Shape
    window: Window
    dtype: DType
    partials: DType
    result: DType
    packing: Packing | None = None  # of a matmul's quantised weights

    @property
    def has_long_kernel(self) -> bool:
        """It has more taps than the result has positions, as in the gradient of a convolution's weights."""
        return math.prod(self.window.kernel) > max(math.prod(self.field), _SHORT_KERNEL)

    @property
    def can_swap(self) -> bool:
        """The kernel lies once over the whole input, as in a matmul, so either can serve as the weights."""
        window = self.window
        if self.packing and self.packing.backward:  # the batch is cut anywhere, which would break up groups
            return False
        is_plain = not any(window.pads) and {*window.dilations, *window.input_dilations} <= {1}
        return is_plain and self.input_field == window.kernel and math.prod(self.field) == 1

    @property
    def swapped(self) -> Problem:
        packing = self.packing and replace(self.packing, swapped=True)
        return replace(self, batch=self.outputs, outputs=self.batch, packing=packing)


class Pieces(NamedTuple):
    """The counts that a printed plan shows."""

    groups: int
    positions: int
    inputs: int
    taps: int
    outputs: int
    serial_inputs: int
    serial_outputs: int


AXES = ("groups", "positions", "in", "kernel", "out", "serial in", "serial out")  # the names of `Pieces`


@dataclass(frozen=True)
class Plan:
    """Numbers of pieces. `cycles` and `temporary_bytes` are the planner's own estimates."""

    groups: int
    positions: Shape  # along the batch, then each spatial axis
    inputs: int
    taps: Shape  # along each axis of the kernel
    outputs: int
    serial_inputs: int
    serial_outputs: int
    method: str
    cycles: int
    temporary_bytes: int
    swapped: bool  # the first operand serves as the weights
    problem: Problem = dataclasses.field(repr=False, compare=False)  # as it was posed, before any swap

    @property
    def tiles(self) -> int:
        return math.prod((self.groups, *self.positions, self.inputs, *self.taps, self.outputs))

    def __str__(self) -> str:
        """`conv_notation` reads this back."""
        positions, taps = math.prod(self.positions), math.prod(self.taps)
        pieces = Pieces(
            self.groups, positions, self.inputs, taps, self.outputs, self.serial_inputs, self.serial_outputs
        )
        parts = [f"{axis}/{count}" for axis, count in zip(AXES, pieces, strict=True) if count > 1]
        return " ".join([self.method, *["swapped"] * self.swapped, *parts])


class Grains(NamedTuple):
    """Groups and channels are cut only at multiples of these."""

    groups: int
    inputs: int
    outputs: int


def grains(problem: Problem, target: Target) -> Grains:
    """A block of weights stays whole, and so do the narrow groups that are stored side by side."""
    arithmetic = Arithmetic(target, problem.dtype, problem.partials)
    narrow = target.narrow_convolutions and math.prod(problem.window.kernel) > 1
    channels = max(problem.batch if problem.has_long_kernel else problem.inputs, problem.outputs)
    inputs, outputs = 1 if problem.has_long_kernel else arithmetic.depth, arithmetic.units or 1
    if packing := problem.packing:
        inputs = inputs if packing.backward else math.lcm(inputs, packing.group)
        outputs = math.lcm(outputs, packing.group) if packing.backward else outputs
    return Grains(max(arithmetic.depth // channels, 1) if narrow else 1, inputs, outputs)


def grains_in_slice(problem: Problem, target: Target, serial: tuple[int, int] = (1, 1)) -> list[int]:
    """Of the groups, and of the input and output channels: the most pieces that each can be cut into."""
    extents = problem.groups, problem.inputs, problem.outputs
    axes = zip(extents, grains(problem, target), (1, *serial), strict=True)
    return [ceil_div(ceil_div(extent, grain), slices) for extent, grain, slices in axes]


def check_memory_proportion(share: object) -> None:
    if not (isinstance(share, Real) and 0 <= float(share) <= 1):
        raise Error(f"memory_proportion must be a number from 0 to 1, not {share!r}")


@lru_cache(4096)
def plan(problem: Problem, target: Target, tiles: int, memory_proportion: float) -> Plan:
    return next(ranked_plans(problem, target, tiles, memory_proportion))


def ranked_plans(problem: Problem, target: Target, tiles: int, memory_proportion: float) -> Iterator[Plan]:
    """Those priced whose temporaries fit the proportion, by rising estimate of their cycles.

    If nothing fits, the limit doubles, up to two tiles, and is then dropped. Zero asks for the least.
    """
    check_memory_proportion(memory_proportion)
    searched, limit = _search(problem, target, tiles, memory_proportion * target.tile_bytes)
    left = {each: each.cycles_within(limit) for each in searched}
    while (cycles := left[best := min(left, key=lambda each: left[each].min())]).min() < math.inf:
        method, split = divmod(int(cycles.argmin()), cycles.shape[1])
        cycles[method, split] = math.inf
        yield best.plan(best.methods[method], split)


def _search(problem: Problem, target: Target, tiles: int, limit: float) -> tuple[list[Candidates], float]:
    """The candidates, and the limit on their temporaries once it is high enough for one of them."""
    ways = [problem, problem.swapped] if problem.can_swap else [problem]
    searched: list[Candidates] = []
    fastest = [math.inf] * _PATIENCE  # within the limit, after each number of slices
    for _, slicings in groupby(_serial_splits(ways, target), key=lambda each: math.prod(each[1])):
        level = [
            Candidates(problem, way == 1, serial, _worth_pricing(ways[way], serial, target, tiles), target)
            for way, serial in slicings
        ]
        searched += level
        fastest.append(min(fastest[-1], *(each.cycles_within(limit).min() for each in level)))
        # Slicing more only adds overhead, so no later plan is faster than this level's are without a limit.
        bound = min(each.cycles.min() for each in level)
        if fastest[-1] <= _NEAR_ENOUGH * bound or math.inf > fastest[-1] == fastest[-1 - _PATIENCE]:
            break
    least = min(each.temporary_bytes.min() for each in searched)
    while 0 < limit < least:
        limit = 2 * limit if 2 * limit <= 2 * target.tile_bytes else math.inf
    return searched, max(limit, least)


def _serial_splits(ways: list[Problem], target: Target) -> list[tuple[int, tuple[int, int]]]:
    """A way, with the slices of the input and of the output channels, by rising number of slices."""
    options = []
    for way, problem in enumerate(ways):
        _, most_in, most_out = grains_in_slice(problem, target)
        pairs = product(_SERIAL_SPLITS, repeat=2)
        options += [
            (way, (i, o)) for i, o in pairs if i <= most_in and o <= most_out and i * o in _SERIAL_SPLITS
        ]
    return sorted(options, key=lambda each: math.prod(each[1]))


class Splits(NamedTuple):
    """Ways to cut one serial slice among the tiles. Each array has an entry, or a row, for each way."""

    groups: Ints
    terms: Ints  # along the input channels, then each axis of the kernel
    outputs: Ints
    positions: Ints  # along the batch, then each spatial axis


def _worth_pricing(problem: Problem, serial: tuple[int, int], target: Target, tiles: int) -> Splits:
    in_slice = grains_in_slice(problem, target, serial)
    groups, outputs = (thinned(useful_splits(in_slice[axis], tiles)) for axis in (0, 2))
    terms = _term_splits((in_slice[1], *problem.window.kernel), problem.has_long_kernel, tiles)
    positions = split_frontier((problem.batch, *problem.field), tiles)
    counts = [groups, terms.prod(axis=1), outputs, positions.prod(axis=1)]
    choices = all_choices(counts, tiles).T
    used = math.prod(each[chosen] for each, chosen in zip(counts, choices, strict=True))
    choices = choices.compress(used >= _fewest_tiles(problem, serial, target, int(np.max(used))), axis=1)
    return Splits(
        *(each[chosen] for each, chosen in zip((groups, terms, outputs, positions), choices, strict=True))
    )


def _fewest_tiles(problem: Problem, serial: tuple[int, int], target: Target, most: int) -> float:
    """A split that leaves most tiles idle, and the others busy for long, is not worth pricing."""
    channels = problem.groups * problem.inputs * problem.outputs
    macs = channels * math.prod((problem.batch, *problem.field, *problem.window.kernel))
    at_peak = macs / math.prod(serial) / Arithmetic(target, problem.dtype, problem.partials).peak_macs
    return min(most / 4, at_peak / (4 * step_overhead(target)))


@lru_cache(4096)
def _term_splits(extents: Shape, has_long_kernel: bool, tiles: int) -> Ints:
    """Pieces along the input channels and each axis of the kernel. A short kernel keeps whole rows."""
    if has_long_kernel:
        splits = split_frontier(extents, tiles)
        totals = splits.prod(axis=1)
        return splits[np.isin(totals, thinned(totals))]
    return all_splits((*extents[:2], *[1] * len(extents[2:])), tiles)


class Candidates:
    """Parallel splits of one serial slice, each with its cost by every method."""

    def __init__(
        self, posed: Problem, swapped: bool, serial: tuple[int, int], splits: Splits, target: Target
    ) -> None:
        self.posed, self.swapped, self.serial, self.target = posed, swapped, serial, target
        self.problem = problem = posed.swapped if swapped else posed
        self.groups, self.terms, self.outputs, self.positions = splits
        self.arithmetic = Arithmetic(target, problem.dtype, problem.partials)
        window, grain = problem.window, grains(problem, target)
        extents = problem.groups, problem.inputs, problem.outputs
        in_slice = grains_in_slice(problem, target, serial)

        field = np.ceil((problem.batch, *problem.field) / self.positions)
        taps = np.ceil(window.kernel / self.terms[:, 1:])
        seen = np.minimum(span_of(window, field, taps), (problem.batch, *problem.input_field))
        pieces = self.groups, self.terms[:, 0], self.outputs
        channels = [
            np.minimum(np.ceil(count / split) * step, extent)
            for count, split, step, extent in zip(in_slice, pieces, grain, extents, strict=True)
        ]
        shortfall = -problem.inputs % grain.inputs  # of the last block of input channels, if they are cut
        channels.insert(2, channels[1] - shortfall * (channels[1] < problem.inputs))
        self.block = block_of(window, channels, field, seen, taps, self.outputs)
        self.methods = self.arithmetic.methods(*extents, window)
        self.cycles, self.temporary_bytes = self._costs()

    def cycles_within(self, limit: float) -> Array:
        return np.where(self.temporary_bytes <= limit, self.cycles, np.inf)

    def plan(self, method: str, split: int) -> Plan:
        inputs, *taps = self.terms[split].tolist()
        cell = self.methods.index(method), split
        return Plan(
            int(self.groups[split]),
            tuple(self.positions[split].tolist()),
            inputs,
            tuple(taps),
            int(self.outputs[split]),
            *self.serial,
            method=method,
            cycles=int(self.cycles[cell]),
            temporary_bytes=int(self.temporary_bytes[cell]),
            swapped=self.swapped,
            problem=self.posed,
        )

    def _costs(self) -> tuple[Array, Array]:
        """By method and split."""
        problem, block = self.problem, self.block
        input_bytes, weight_bytes, widening, panel_bytes = self._operands()
        depth = self.terms.prod(axis=1)
        results = np.ceil(block.sums / depth)
        around = self._fetching_cycles(input_bytes, weight_bytes) + self._finishing_cycles(results, depth)
        around = around + widening
        costs = [self.arithmetic.cost(method, block) for method in self.methods]
        setup = self.target.copy_setup_cycles
        cycles = np.array([around + x.compute + x.rearranging + setup * (x.rearranging > 0) for x in costs])

        partial_bytes = block.sums * device_bytes(problem.partials)
        # Serial slices of the input channels need a running sum, and the term to add to it.
        running_bytes = 2 * results * device_bytes(problem.partials) * (self.serial[0] > 1)
        operand_bytes = np.array([input_bytes + weight_bytes + panel_bytes + x.scratch_bytes for x in costs])
        needed = partial_bytes + running_bytes + np.maximum(operand_bytes, partial_bytes * (depth > 1))
        if interleaved := Regions.of(self.target).interleaved_bytes:
            # Partial sums that overflow their region use up the tile, however little else there is.
            overflow = np.outer([each in STREAMING for each in self.methods], partial_bytes > interleaved)
            needed = np.maximum(needed, overflow * (partial_bytes - interleaved + self.target.tile_bytes))
        return cycles * math.prod(self.serial), needed

    def _operands(self) -> tuple[Array, Array, Array | int, Array | int]:
        """The bytes of a tile's input and weights as stored, and the cycles and bytes to widen them."""
        elements = self.block.input_elements, self.block.weight_elements
        x, w = (each * device_bytes(self.problem.dtype) for each in elements)
        if not (packing := self.problem.packing):
            return x, w, 0, 0
        count, item_bytes = elements[not packing.swapped], self.arithmetic.item_bytes
        x, w = (packing.stored_bytes(count), w) if packing.swapped else (x, packing.stored_bytes(count))
        return x, w, packing.cycles(self.target, item_bytes, count), packing.panel_bytes(item_bytes, count)

    def _fetching_cycles(self, input_bytes: Array, weight_bytes: Array) -> Array:
        """The tiles that need a block hold it between them, and each multicasts its part."""
        target = self.target
        # Neighbouring tiles differ in their output channels, so with an even split a pair shares its input.
        paired = np.where(self.outputs % 2, 1, target.exchange_pair_speedup)
        rate = target.exchange_bytes_per_cycle * target.multicast_efficiency
        multicasts = sum(
            (sharers > 1) * np.minimum(sharers, np.ceil(size / LEAST_BYTES))
            for sharers, size in ((self.outputs, input_bytes), (self.positions.prod(axis=1), weight_bytes))
        )
        moving = (input_bytes / paired + weight_bytes) / rate + multicasts * target.multicast_gap_cycles
        return np.asarray(step_overhead(target) + moving)

    def _finishing_cycles(self, results: Array, depth: Array) -> Array:
        """From a tile's partial sums to its share of the result."""
        problem, target, sums = self.problem, self.target, self.block.sums
        cycles = np.where(
            depth > 1,
            np.minimum(*gathering_cycles(target, problem.partials, results, depth, sums)),
            (problem.result != problem.partials) * (target.launch_cycles + cast_cycles(target, sums)),
        )
        if self.swapped and problem.outputs > 1:
            # The result comes out transposed, and its reader undoes that.
            cycles += results * device_bytes(problem.result) / target.transpose_bytes_per_cycle
        if self.serial[1] > 1:
            cycles += slicing_cycles(target, results * device_bytes(problem.result))
        if self.serial[0] > 1:  # the slice is added to a running sum
            vectors = results * device_bytes(problem.partials) / target.vector_bytes
            cycles += target.launch_cycles + target.vertex["scaled_add"]["alike"] * vectors
        return cycles
