"""Cycles of the vertices that multiply and accumulate, after PopLibs' cycle estimators.

The same formulas price the planner's candidates and the vertices of the plan that it picks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import HALF, Array, DType, device_bytes, is_float
from ipusim.errors import Error
from ipusim.kernels.window import Window
from ipusim.target import Target

MAC, VERTICAL_MAC, AMP, UNFOLDED_AMP = "MAC", "vertical MAC", "AMP", "unfolded AMP"

_UNIT_BYTES = 32  # the weights of one AMP unit: one output channel's 8 floats, 16 halves or 32 FP8s
_ROW_WORKER_CYCLES = 25  # to start each row of the field under a kernel
_DOT_WORKER_CYCLES = 7  # to start and finish a dot product
# By bytes of an operand: cycles a position; and for a block of weights, worker and further supervisor cycles.
_PIPELINE = {4: (8, 22, 0), 2: (4, 19, 0), 1: (4, 32, 85)}


class Block(NamedTuple):
    """The share of one tile. Each field has an entry for every vertex, or for every candidate."""

    groups: Array
    inputs: Array  # channels
    outputs: Array  # channels
    taps: Array
    kernel_rows: Array  # along its first axis
    positions: Array  # of the output
    input_positions: Array
    reached: Array  # the positions at which one tap meets an input, and not the zeros round or between them
    rows: Array  # runs of those along the last spatial axis
    sharers: Array | int  # the tiles that take the same input


def block_of(
    window: Window, channels: Sequence[Array], field: Array, seen: Array, kernel: Array, sharers: Array | int
) -> Block:
    """`channels` is groups, inputs and outputs. The `field` and the inputs `seen` start with the batch."""
    reached = np.minimum(np.ceil(field / (1, *window.input_dilations)), seen)
    return Block(
        channels[0],
        channels[1],
        channels[2],
        taps=kernel.prod(axis=1),
        kernel_rows=kernel[:, :1].prod(axis=1),
        positions=field.prod(axis=1),
        input_positions=seen.prod(axis=1),
        reached=reached.prod(axis=1),
        rows=reached[:, :-1].prod(axis=1),
        sharers=sharers,
    )


class Cost(NamedTuple):
    compute: Array
    rearranging: Array | int = 0  # cycles to bring the input into the vertex's form
    scratch_bytes: Array | int = 0  # to hold that form


@dataclass(frozen=True)
class Arithmetic:
    target: Target
    dtype: DType
    partials: DType

    @property
    def units(self) -> int:
        """The output channels in a block of weights; 0 if the AMP cannot take this dtype."""
        if not is_float(self.dtype):
            return 0
        if self.dtype.itemsize == 1:
            if not self.target.amp_units_fp8:
                raise Error(f"{self.target.name} has no FP8 arithmetic; c600 has")
            return self.target.amp_units_fp8
        if self.dtype.itemsize == 2:
            return (
                self.target.amp_units_half_partials if self.partials == HALF else self.target.amp_units_half
            )
        return self.target.amp_units_float

    @property
    def depth(self) -> int:
        """The input channels in a block of weights."""
        return _UNIT_BYTES // device_bytes(self.dtype)

    @property
    def peak_macs(self) -> float:
        """On a tile, in a cycle."""
        return self.units * self.depth / _PIPELINE[device_bytes(self.dtype)][0] or 1

    def methods(self, groups: int, inputs: int, taps: int) -> list[str]:
        """Those that the library has for a problem with these groups, and channels in each."""
        if self.target.narrow_convolutions:
            amp = [AMP, *[UNFOLDED_AMP] * (taps > 1)]
            return [MAC, *[VERTICAL_MAC] * (groups > 1), *(amp if self.units else [])]
        return [MAC, AMP] if self.units and (groups == 1 or 2 * inputs >= self.depth) else [MAC]

    def cost(self, method: str, block: Block) -> Cost:
        lanes = self.target.vector_bytes // device_bytes(self.dtype) if is_float(self.dtype) else 1
        if method == MAC:  # the vector runs along the input channels
            taps = block.taps * (self.target.mac_tap_cycles + np.ceil(block.inputs / lanes))
            return Cost(
                self._mac(block, block.groups * (_DOT_WORKER_CYCLES + taps)), self._padding(block, lanes)
            )
        if method == VERTICAL_MAC:  # and here across the groups
            terms = block.taps * block.inputs
            return Cost(self._mac(block, np.ceil(block.groups / lanes) * (_DOT_WORKER_CYCLES + terms)))
        if method == AMP:
            return Cost(self._amp(block), self._padding(block, self.depth))
        # With few channels, it pays to unfold the kernel into them, and so fill the AMP. The exchange then
        # delivers each input as often as taps read it.
        one = np.ones_like(block.taps)
        unfolded = block._replace(
            inputs=block.inputs * block.taps, taps=one, kernel_rows=one, reached=block.positions
        )
        repeats = np.maximum(block.taps * block.positions - block.input_positions, 0)
        extra_bytes = block.groups * block.inputs * repeats * device_bytes(self.dtype)
        return Cost(self._amp(unfolded), extra_bytes / self.target.exchange_bytes_per_cycle, extra_bytes)

    def _amp(self, block: Block) -> Array:
        target, slides = self.target, block.taps > 1
        per_position, worker_setup, supervisor = _PIPELINE[device_bytes(self.dtype)]
        # Two or four rows of the kernel share a block of weights, if their channels just fill it.
        stacked = 1 + (2 * block.inputs == self.depth) + 3 * (4 * block.inputs == self.depth)
        taps = block.taps / np.maximum(block.kernel_rows, 1) * np.ceil(block.kernel_rows / stacked)
        loads = block.groups * np.ceil(block.inputs / self.depth) * np.ceil(block.outputs / self.units) * taps
        loading = _UNIT_BYTES * self.units / target.amp_load_bytes_per_cycle + target.amp_block_cycles
        restarts = slides * _ROW_WORKER_CYCLES * np.ceil(block.rows / target.workers)
        busiest_worker = worker_setup + restarts + per_position * np.ceil(block.reached / target.workers)
        sums = block.groups * block.outputs * block.positions
        zeroing = (
            (slides | (block.reached < block.positions))
            * sums
            * device_bytes(self.partials)
            / target.vector_bytes
        )
        return np.asarray(
            target.amp_setup_cycles
            + zeroing
            + loads * (loading + supervisor + target.workers * busiest_worker)
        )

    def _mac(self, block: Block, per_output: Array) -> Array:
        rounds = np.ceil(block.outputs * block.reached / self.target.workers)
        return np.asarray(self.target.amp_setup_cycles + self.target.workers * (20 + rounds * per_output))

    def _padding(self, block: Block, channels: int) -> Array:
        """Of the input, to a multiple of `channels`. The tiles that take it share the work."""
        short_rows = (block.inputs % channels > 0) * block.groups * block.input_positions
        return np.asarray(short_rows / block.sharers * self.target.padding_cycles)


def slicing_cycles(target: Target, result_bytes: Array) -> Array:
    """One serial slice runs on buffers of its own, so its results are then sent and copied into the whole."""
    per_byte = 1 / target.exchange_bytes_per_cycle + 1 / target.vector_bytes
    return np.asarray(target.copy_setup_cycles + result_bytes * per_byte)
