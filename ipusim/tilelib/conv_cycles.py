"""Cycles of the vertices that multiply and accumulate, after PopLibs' cycle estimators.

The same formulas price the planner's candidates and the vertices of the plan that it picks.

    AMP            a block of weights, input by output channels, stays in the unit while positions stream by
    unfolded AMP   the same, once the kernel's taps have been made into more input channels
    SLIC           a few taps of one row slide over a vector of channels, which may be of several groups
    MAC            a dot product for each output, with the vector along the input channels
    vertical MAC   the same, with the vector across the groups
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import BFLOAT16, FLOAT, HALF, Array, DType, Shape, device_bytes, is_float
from ipusim.errors import Error
from ipusim.kernels.linear import Runs
from ipusim.kernels.window import Window
from ipusim.target import Target
from ipusim.tilelib.reduce_cycles import cast_cycles

MAC, VERTICAL_MAC, SLIC, AMP, UNFOLDED_AMP = "MAC", "vertical MAC", "SLIC", "AMP", "unfolded AMP"
METHODS = (AMP, UNFOLDED_AMP, SLIC, MAC, VERTICAL_MAC)
STREAMING = (SLIC, AMP, UNFOLDED_AMP)  # these load an input, and load and store partial sums, in one cycle

_SLIC_STRIDES = (1, 2)


class Block(NamedTuple):
    """The share of one tile. Each array has an entry for every vertex, or for every candidate."""

    groups: Array
    inputs: Array  # channels
    last_inputs: Array  # those of the last block along that axis, which is the one that may need padding
    outputs: Array  # channels
    taps: Array
    kernel_rows: Array  # along its first axis
    kernel_width: Array  # along its last
    positions: Array  # of the output
    input_positions: Array
    spanned: Array  # those, and the padding under the kernel
    reached: Array  # the positions at which one tap meets an input, and not the zeros round or between them
    rows: Array  # runs of those along the last spatial axis
    stride: int  # along that axis
    sharers: Array | int  # the tiles that take the same input

    @property
    def sums(self) -> Array:
        return np.asarray(self.groups * self.outputs * self.positions)

    @property
    def input_elements(self) -> Array:
        return np.asarray(self.groups * self.inputs * self.input_positions)

    @property
    def weight_elements(self) -> Array:
        return np.asarray(self.groups * self.inputs * self.outputs * self.taps)


def span_of(window: Window, field: Array, kernel: Array) -> Array:
    """Along the batch and each spatial axis, the inputs that this part of the kernel passes over."""
    reach = (field[:, 1:] - 1) * window.strides + (kernel - 1) * window.dilations
    return np.column_stack([field[:, 0], reach // window.input_dilations + 1])


def block_of(
    window: Window, channels: Sequence[Array], field: Array, seen: Array, kernel: Array, sharers: Array | int
) -> Block:
    """`channels` has the groups, inputs, last inputs and outputs.

    The `field` and the inputs `seen` start with the batch.
    """
    reached = np.minimum(np.ceil(field / (1, *window.input_dilations)), seen)
    return Block(
        channels[0],
        channels[1],
        channels[2],
        channels[3],
        taps=kernel.prod(axis=1),
        kernel_rows=kernel[:, :1].prod(axis=1),
        kernel_width=kernel[:, -1:].prod(axis=1),
        positions=field.prod(axis=1),
        input_positions=seen.prod(axis=1),
        spanned=span_of(window, field, kernel).prod(axis=1),
        reached=reached.prod(axis=1),
        rows=reached[:, :-1].prod(axis=1),
        stride=math.prod(window.strides[-1:]),
        sharers=sharers,
    )


class Cost(NamedTuple):
    compute: Array
    rearranging: Array | int = 0  # cycles to bring the operands into the vertex's form
    scratch_bytes: Array | int = 0  # to hold that form


class _Pipeline(NamedTuple):
    """What the AMP takes for one block of weights."""

    position: int  # worker cycles
    start: int  # worker cycles
    supervisor: int = 0  # tile cycles, beyond those that every type takes


@dataclass(frozen=True)
class Arithmetic:
    target: Target
    dtype: DType
    partials: DType

    @property
    def item_bytes(self) -> int:
        """Of an operand as it is multiplied. The IPU has no bfloat16, so a tile widens that to float."""
        return device_bytes(FLOAT if self.dtype == BFLOAT16 else self.dtype)

    @property
    def units(self) -> int:
        """The output channels in a block of weights; 0 if the AMP cannot take this dtype."""
        if not is_float(self.dtype):
            return 0
        if self.item_bytes == 1:
            if not self.target.amp_units_fp8:
                raise Error(f"{self.target.name} has no FP8 arithmetic; c600 has")
            return self.target.amp_units_fp8
        if self.item_bytes == 2:
            return (
                self.target.amp_units_half_partials if self.partials == HALF else self.target.amp_units_half
            )
        return self.target.amp_units_float

    @property
    def depth(self) -> int:
        """The input channels in a block of weights."""
        return self.target.amp_unit_bytes // self.item_bytes

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.item_bytes if is_float(self.dtype) else 1

    @property
    def peak_macs(self) -> float:
        """On a tile, in a cycle."""
        return self.units * self.depth / self._pipeline.position or 1

    def methods(self, groups: int, inputs: int, outputs: int, window: Window) -> list[str]:
        """Those that the library has for a problem with these groups, and channels in each."""
        if not self.target.narrow_convolutions:
            return [MAC, AMP] if self.units and (groups == 1 or 2 * inputs >= self.depth) else [MAC]
        slides, narrow = math.prod(window.kernel) > 1, inputs < self.lanes
        rows_suit_slic = slides and window.strides[-1] in _SLIC_STRIDES and window.dilations[-1] == 1
        usable = {
            MAC: True,
            VERTICAL_MAC: groups > 1 and (slides or narrow),
            SLIC: self.units and self.item_bytes < 4 and rows_suit_slic and inputs <= self.lanes,
            AMP: self.units,
            UNFOLDED_AMP: self.units and slides,
        }
        return [method for method, can in usable.items() if can]

    def runs(self, method: str, inputs: int, kernel: Shape) -> Runs | None:
        """Where half partials round: whenever the vertex stores them, to load its next weights."""
        if self.partials != HALF or method not in STREAMING:
            return None  # a dot product stays in a float accumulator to its end
        if method == SLIC:
            return Runs(self.target.slic_taps * inputs, kernel[-1] * inputs)
        taps_share_weights = method == UNFOLDED_AMP or 2 * inputs <= self.depth
        return Runs(self.depth, inputs * math.prod(kernel) if taps_share_weights else inputs)

    def cost(self, method: str, block: Block) -> Cost:
        formulas = {
            MAC: self._horizontal_mac,
            VERTICAL_MAC: self._vertical_mac,
            SLIC: self._slic,
            AMP: self._amp,
            UNFOLDED_AMP: self._unfolded_amp,
        }
        compute, rearranging, scratch_bytes = formulas[method](block)
        if self.item_bytes > device_bytes(self.dtype):
            widened = block.input_elements + block.weight_elements
            rearranging = rearranging + cast_cycles(self.target, widened)
            scratch_bytes = scratch_bytes + widened * self.item_bytes
        return Cost(compute, rearranging, scratch_bytes)

    @property
    def _pipeline(self) -> _Pipeline:
        target = self.target
        if self.item_bytes == 4:
            return _Pipeline(target.amp_position_cycles_float, target.amp_worker_cycles_float)
        if self.item_bytes == 2:
            return _Pipeline(target.amp_position_cycles_half, target.amp_worker_cycles_half)
        return _Pipeline(
            target.amp_position_cycles_half, target.amp_worker_cycles_fp8, target.amp_fp8_block_cycles
        )

    def _amp(self, block: Block) -> Cost:
        target, pipeline, slides = self.target, self._pipeline, block.taps > 1
        stacked = self._stacked_rows(block)
        taps = block.taps / np.maximum(block.kernel_rows, 1) * np.ceil(block.kernel_rows / stacked)
        loads = block.groups * np.ceil(block.inputs / self.depth) * np.ceil(block.outputs / self.units) * taps
        loading = target.amp_unit_bytes * self.units / target.amp_load_bytes_per_cycle
        supervisor = target.amp_block_cycles + pipeline.supervisor + slides * target.amp_tap_cycles
        restarts = slides * target.amp_row_cycles * np.ceil(block.rows / target.workers)
        streaming = pipeline.position * np.ceil(block.reached / target.workers)
        per_load = loading + supervisor + target.workers * (pipeline.start + restarts + streaming)
        # A 1 x 1 vertex that reaches every sum can write its first products, and need not add them to zeros.
        always_zeroes = self.item_bytes == 4 or bool(target.amp_zeroes_halves)
        zeroes = always_zeroes | slides | (block.reached < block.positions)
        return Cost(
            target.amp_setup_cycles + zeroes * self._zeroing(block) + loads * per_load,
            self._padding(block, self.lanes if target.narrow_convolutions else self.depth),
        )

    def _stacked_rows(self, block: Block) -> Array:
        """Two or four rows of the kernel share a block of weights. In Poplar 1.0 they must fill it."""
        fits = np.less_equal if self.target.narrow_convolutions else np.equal
        rows = np.where(fits(4 * block.inputs, self.depth), 4, 1 + fits(2 * block.inputs, self.depth))
        return np.where(block.kernel_rows > 1, rows, 1)

    def _unfolded_amp(self, block: Block) -> Cost:
        """The exchange delivers each input as often as taps read it."""
        one = np.ones_like(block.taps)
        unfolded = block._replace(
            inputs=block.inputs * block.taps, taps=one, kernel_rows=one, reached=block.positions
        )
        repeats, extra = (
            np.maximum(block.taps * block.positions - once, 0)
            * block.groups
            * block.inputs
            * device_bytes(self.dtype)
            for once in (block.spanned, block.input_positions)
        )
        return Cost(self._amp(unfolded).compute, repeats / self.target.exchange_bytes_per_cycle, extra)

    def _slic(self, block: Block) -> Cost:
        """A vector holds one channel of several groups, or several of one. A stride skips no input."""
        target = self.target
        channels = np.minimum(2 ** np.ceil(np.log2(np.maximum(block.inputs, block.outputs))), self.lanes)
        vectors = np.ceil(block.groups * channels / self.lanes)
        vectors *= np.ceil(block.inputs / channels) * np.ceil(block.outputs / channels)
        windows = block.taps / block.kernel_width * np.ceil(block.kernel_width / target.slic_taps)
        loading = target.slic_taps * self.lanes * target.vector_bytes / target.amp_load_bytes_per_cycle
        storing = self.lanes * device_bytes(self.partials) / target.vector_bytes
        streaming = max(block.stride, storing) * np.ceil(block.positions / target.workers)
        restarts = target.slic_row_cycles * np.ceil(block.rows / target.workers)
        per_load = loading + target.amp_block_cycles + target.workers * (restarts + streaming)
        return Cost(target.amp_setup_cycles + vectors * windows * per_load, self._padding(block, channels))

    def _horizontal_mac(self, block: Block) -> Cost:
        taps = block.taps * (self.target.mac_tap_cycles + np.ceil(block.inputs / self.lanes))
        return Cost(self._dot_products(block, block.groups, taps), self._padding(block, self.lanes))

    def _vertical_mac(self, block: Block) -> Cost:
        return Cost(self._dot_products(block, np.ceil(block.groups / self.lanes), block.taps * block.inputs))

    def _dot_products(self, block: Block, per_output: Array, worker_cycles: Array) -> Array:
        target = self.target
        dots = per_output * np.ceil(block.outputs * block.reached / target.workers)
        busiest_worker = target.mac_worker_cycles + dots * (target.mac_dot_cycles + worker_cycles)
        return np.asarray(target.amp_setup_cycles + target.workers * busiest_worker)

    def _zeroing(self, block: Block) -> Array:
        return np.asarray(block.sums * device_bytes(self.partials) / self.target.vector_bytes)

    def _padding(self, block: Block, channels: Array | int) -> Array:
        """Of the input, to a multiple of `channels`. The tiles that take it share the work."""
        short_rows = (block.last_inputs % channels > 0) * block.groups * block.input_positions
        return np.asarray(short_rows / block.sharers * self.target.padding_cycles)


def packing_cycles(target: Target, share_bytes: int) -> float:
    """An operand in another layout than the plan's is copied into messages, and out of them again."""
    return target.rearrange_cycles + 2 * share_bytes / target.vector_bytes


def slicing_cycles(target: Target, result_bytes: Array) -> Array:
    """One serial slice runs on buffers of its own, so its results are then sent and copied into the whole."""
    per_byte = 1 / target.exchange_bytes_per_cycle + 1 / target.vector_bytes
    return np.asarray(target.copy_setup_cycles + result_bytes * per_byte)
