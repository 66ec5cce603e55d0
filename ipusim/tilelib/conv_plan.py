"""The planner of convolutions, and of matmuls, which are convolutions with no spatial axes.

A plan cuts the channels into serial slices, done one after another, and each slice into a block for each
tile. Cutting the input channels or the kernel leaves partial sums to reduce. Of the plans whose temporaries
fit the memory proportion, it picks the one with the fewest cycles, pricing all of them at once in arrays.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, product
from numbers import Real

import numpy as np

from ipusim.dtypes import Array, DType, Shape, device_bytes
from ipusim.errors import Error
from ipusim.kernels.window import Window
from ipusim.target import Target
from ipusim.tile.mapping import all_choices, ceil_div, split_frontier, thinned, useful_splits
from ipusim.tilelib.conv_cycles import Arithmetic, block_of, slicing_cycles
from ipusim.tilelib.reduce_cycles import cast_cycles, gathering_cycles, step_overhead

_SERIAL_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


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


@dataclass(frozen=True)
class Plan:
    """Numbers of pieces. `cycles` and `temporary_bytes` are the planner's own estimates."""

    groups: int
    positions: Shape  # along the batch, then each spatial axis
    inputs: int
    taps: int  # along the kernel's first axis
    outputs: int
    serial_inputs: int
    serial_outputs: int
    method: str
    cycles: int
    temporary_bytes: int
    swapped: bool = False  # the first operand of a matmul serves as the weights

    @property
    def tiles(self) -> int:
        return self.groups * math.prod(self.positions) * self.inputs * self.taps * self.outputs

    def __str__(self) -> str:
        pieces = {
            "groups": self.groups,
            "positions": math.prod(self.positions),
            "in": self.inputs,
            "kernel": self.taps,
            "out": self.outputs,
            "serial in": self.serial_inputs,
            "serial out": self.serial_outputs,
        }
        parts = [f"{name}/{count}" for name, count in pieces.items() if count > 1]
        return " ".join([self.method, *["swapped"] * self.swapped, *parts])


def grains(problem: Problem, target: Target) -> tuple[int, int]:
    """Input and output channels are cut only between blocks of weights."""
    arithmetic = Arithmetic(target, problem.dtype, problem.partials)
    return arithmetic.depth, arithmetic.units or 1


@lru_cache(4096)
def plan(problem: Problem, target: Target, tiles: int, memory_proportion: float) -> Plan:
    """If nothing fits, the limit doubles, up to two tiles, and is then dropped. Zero asks for the least."""
    if not (isinstance(memory_proportion, Real) and 0 <= float(memory_proportion) <= 1):
        raise Error(f"memory_proportion must be a number from 0 to 1, not {memory_proportion!r}")
    ways = [problem]
    if not problem.field:
        ways.append(replace(problem, batch=problem.outputs, outputs=problem.batch))
    limit = memory_proportion * target.tile_bytes
    searched: list[_Candidates] = []
    for _, level in groupby(_serial_splits(ways, target), key=lambda each: each[1] * each[2]):
        # Slicing more only adds overhead, so the level after the first that fits is the last worth a look.
        fitted = any(each.temporary_bytes.min() <= limit for each in searched)
        if fitted and all(each.serial == (1, 1) for each in searched):
            break
        searched += (_Candidates(ways[way], way == 1, (i, o), target, tiles) for way, i, o in level)
        if fitted:
            break
    least = min(each.temporary_bytes.min() for each in searched)
    while 0 < limit < least:
        limit = 2 * limit if 2 * limit <= 2 * target.tile_bytes else math.inf
    limit = max(limit, least)
    fitting = (each.best_within(limit) for each in searched if each.temporary_bytes.min() <= limit)
    return min(fitting, key=lambda each: each.cycles)


def _serial_splits(ways: list[Problem], target: Target) -> list[tuple[int, int, int]]:
    """(way, slices of the input channels, slices of the output channels), by rising number of slices."""
    options = []
    for way, problem in enumerate(ways):
        most_in, most_out = map(ceil_div, (problem.inputs, problem.outputs), grains(problem, target))
        pairs = product(_SERIAL_SPLITS, repeat=2)
        options += [
            (way, i, o) for i, o in pairs if i <= most_in and o <= most_out and i * o in _SERIAL_SPLITS
        ]
    return sorted(options, key=lambda each: each[1] * each[2])


class _Candidates:
    """Every parallel split of one serial slice, with its cost."""

    def __init__(
        self, problem: Problem, swapped: bool, serial: tuple[int, int], target: Target, tiles: int
    ) -> None:
        self.problem, self.swapped, self.serial, self.target = problem, swapped, serial, target
        self.arithmetic = Arithmetic(target, problem.dtype, problem.partials)
        in_grain, out_grain = grains(problem, target)
        in_grains = ceil_div(ceil_div(problem.inputs, in_grain), serial[0])
        out_grains = ceil_div(ceil_div(problem.outputs, out_grain), serial[1])
        kernel = problem.window.kernel

        positions = split_frontier((problem.batch, *problem.field), tiles)
        counts = [
            useful_splits(n, tiles) for n in (problem.groups, in_grains, math.prod(kernel[:1]), out_grains)
        ]
        counts = [*map(thinned, counts), positions.prod(axis=1)]
        choices = all_choices(counts, tiles)
        self.groups, self.inputs, self.taps, self.outputs = (counts[i][choices[:, i]] for i in range(4))
        self.positions = positions[choices[:, 4]]

        field = np.ceil((problem.batch, *problem.field) / self.positions)
        taps = np.tile(np.array(kernel, float), (len(field), 1))
        taps[:, :1] = np.ceil(taps[:, :1] / self.taps[:, None])
        window, seen = problem.window, field.copy()
        reach = (field[:, 1:] - 1) * window.strides + (taps - 1) * window.dilations
        seen[:, 1:] = np.minimum(reach // window.input_dilations + 1, problem.input_field)
        channels = [
            np.ceil(problem.groups / self.groups),
            np.minimum(np.ceil(in_grains / self.inputs) * in_grain, problem.inputs),
            np.minimum(np.ceil(out_grains / self.outputs) * out_grain, problem.outputs),
        ]
        self.block = block_of(window, channels, field, seen, taps, self.outputs)
        self.methods = self.arithmetic.methods(problem.groups, problem.inputs, math.prod(kernel))
        self.cycles, self.temporary_bytes = self._costs()

    def _costs(self) -> tuple[Array, Array]:
        """By method and split."""
        problem, target, block = self.problem, self.target, self.block
        channel_bytes = block.groups * block.inputs * device_bytes(problem.dtype)
        input_bytes = channel_bytes * block.input_positions
        weight_bytes = channel_bytes * block.outputs * block.taps
        sums = block.groups * block.outputs * block.positions
        partial_bytes = sums * device_bytes(problem.partials)

        # Neighbouring tiles differ in their output channels, so with an even split a pair shares its input.
        paired = np.where(self.outputs % 2, 1, target.exchange_pair_speedup)
        fetched = input_bytes / paired + weight_bytes
        cycles = step_overhead(target) + fetched / (
            target.exchange_bytes_per_cycle * target.multicast_efficiency
        )
        depth = self.inputs * self.taps
        results = np.ceil(sums / depth)
        cycles += np.where(
            depth > 1,
            np.minimum(*gathering_cycles(target, problem.partials, results, depth, sums)),
            (problem.result != problem.partials) * (target.launch_cycles + cast_cycles(target, sums)),
        )
        if self.swapped and problem.outputs > 1:
            # The result comes out transposed, and its reader undoes that.
            cycles += results * device_bytes(problem.result) / target.transpose_bytes_per_cycle
        if self.serial[1] > 1:
            cycles += slicing_cycles(target, results * device_bytes(problem.result))
        held = partial_bytes
        if self.serial[0] > 1:  # a running sum, and the slice to be added to it
            result_bytes = results * device_bytes(problem.partials)
            cycles += target.launch_cycles + 3 * result_bytes / target.vector_bytes
            held = held + 2 * result_bytes
        costs = [self.arithmetic.cost(method, block) for method in self.methods]
        operand_bytes = np.array([input_bytes + weight_bytes + each.scratch_bytes for each in costs])
        return (
            np.array([cycles + each.compute + each.rearranging for each in costs]) * math.prod(self.serial),
            held + np.maximum(operand_bytes, partial_bytes * (depth > 1)),
        )

    def best_within(self, limit: float) -> Plan:
        fitting = np.where(self.temporary_bytes <= limit, self.cycles, np.inf)
        method, best = np.unravel_index(fitting.argmin(), fitting.shape)
        return Plan(
            int(self.groups[best]),
            tuple(self.positions[best].tolist()),
            int(self.inputs[best]),
            int(self.taps[best]),
            int(self.outputs[best]),
            *self.serial,
            method=self.methods[method],
            cycles=int(self.cycles[method, best]),
            temporary_bytes=int(self.temporary_bytes[method, best]),
            swapped=self.swapped,
        )
