"""Convolution and matmul: carry out a plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product, starmap

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import DOUBLE, FLOAT, HALF, Array, DType, Ints, Shape, device_bytes, is_float, is_fp8
from ipusim.errors import Error
from ipusim.kernels.linear import bind_conv, bind_matmul
from ipusim.kernels.numerics import Launch, Position
from ipusim.kernels.window import Window
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.compute import Access, Banks, Codelet, Operand, Site, Workload, in_turn
from ipusim.tile.graph import Graph
from ipusim.tile.tensor import Tensor, full
from ipusim.tilelib import conv_plan
from ipusim.tilelib.conv_cycles import (
    STREAMING,
    Arithmetic,
    Block,
    Cost,
    block_of,
    packing_cycles,
    slicing_cycles,
)
from ipusim.tilelib.conv_grid import Grid, lay_out
from ipusim.tilelib.conv_notation import read_plan
from ipusim.tilelib.conv_plan import Plan, Problem
from ipusim.tilelib.elementwise import scaled_add_to
from ipusim.tilelib.reduce import reduce_into
from ipusim.tilelib.windows import Padding, PerAxis, local_pads, local_window, window_over

_NO_WINDOW = Window((), (), (), (), ())


@dataclass(frozen=True)
class ConvPartial(Codelet):
    """sums [pieces, N, G, Co, *field] from x [N, G, Ci, *input_field] and w [G, Co, Ci, *kernel]."""

    arithmetic: Arithmetic
    window: Window
    plan: Plan
    term_cuts: tuple[Shape, ...]  # along the input channels and each axis of the kernel, between the pieces
    misplaced_bytes: tuple[int, ...]  # a tile's share of each operand that has another layout than the plan's

    def bind(self, site: Site, *arrays: Array) -> Launch:
        sums, x, w = arrays
        if len(sums) == 1:
            return self._bind_piece(site, 0, sums[0], x, w, site.corners[2][3:])
        launches = []  # half partials round at each cut, so whole buffers must be cut there too
        for piece, cell in enumerate(product(*(starmap(slice, pairwise(each)) for each in self.term_cuts))):
            channels, *taps = cell
            corner = tuple(each.start for each in taps)
            launches.append(
                self._bind_piece(site, piece, sums[piece], x[:, :, channels], w[:, :, *cell], corner)
            )
        return in_turn(launches)

    def _bind_piece(self, site: Site, piece: int, sums: Array, x: Array, w: Array, tap: Shape) -> Launch:
        offset, (stride, *strides) = site.position
        offset += piece * stride
        runs = self.arithmetic.runs(self.plan.method, w.shape[2], w.shape[3:])
        if self.window.kernel:
            window = local_window(self.window, w.shape[3:], site.corners[0][4:], tap, site.corners[1][3:])
            return bind_conv(sums, x, w, window, site.numerics, Position(offset, tuple(strides)), runs)
        # The host's matmul is fastest with the result in the order in which it is stored.
        if self.plan.swapped:
            order, a, b = (1, 2, 0), w, x.transpose(1, 2, 0)
        else:
            order, a, b = (1, 0, 2), x.transpose(1, 0, 2), w.transpose(0, 2, 1)
        position = Position(offset, tuple(strides[axis] for axis in order))
        return bind_matmul(sums.transpose(order), a, b, site.numerics, position, runs)

    def variants(self, *corners: Ints) -> list[Ints]:
        sums, x, w = corners
        return [local_pads(self.window, sums[:, 4:], w[:, 3:], x[:, 3:])]

    def cycles(self, target: Target, work: Workload) -> Array:
        return work.total(self._cost(work).compute)

    def preparation(self, target: Target, work: Workload) -> tuple[Array, Array]:
        _, cycles, scratch_bytes = self._cost(work)
        cycles = np.add(cycles, sum(packing_cycles(target, each) for each in self.misplaced_bytes))
        if self.plan.serial_outputs > 1:
            pieces = math.prod(len(each) - 1 for each in self.term_cuts)
            results = work.boxes[0].sizes / pieces / self.plan.serial_inputs
            cycles = cycles + slicing_cycles(target, results * device_bytes(work.dtypes[1]))
        return work.total(cycles), work.total(scratch_bytes)

    def banks(self, target: Target, work: Workload) -> Banks:
        if self.plan.method not in STREAMING:
            return Banks()
        has_wide_loads = target.amp_load_bytes_per_cycle > target.vector_bytes
        return Banks(interleaved=(0, 2) if has_wide_loads else (0,), apart=((0, 1),))

    def flops(self, work: Workload) -> int:
        x = self._blocks(work)
        spread = math.prod(self.window.input_dilations)
        return 2 * int((x.groups * x.inputs * x.outputs * x.taps * x.positions).sum()) // spread

    def code(self, target: Target, work: Workload) -> tuple[Hashable, int]:
        return (self.plan.method, math.prod(self.window.kernel) > 1, work.dtypes), target.conv_code_bytes

    def describe(self) -> str:
        return f"{'conv' if self.window.kernel else 'matmul'} [{self.plan}]"

    def _cost(self, work: Workload) -> Cost:
        return self.arithmetic.cost(self.plan.method, self._blocks(work))

    def _blocks(self, work: Workload) -> Block:
        sums, x, weights = (boxes.extents for boxes in work.boxes)
        field, seen = np.delete(sums, [0, 2, 3], axis=1), np.delete(x, [1, 2], axis=1)
        return block_of(
            self.window, list(weights.T[[0, 2, 2, 1]]), field, seen, weights[:, 3:], self.plan.outputs
        )


def matmul(
    g: Graph,
    a: Tensor,
    b: Tensor,
    *,
    dtype: DTypeLike | None = None,
    partials: DTypeLike = FLOAT,
    memory_proportion: float = 0.6,
    plan: str | None = None,
    name: str = "matmul",
) -> Tensor:
    """[..., M, K] x [..., K, N]. The leading axes broadcast. Half `partials` apply to half operands alone.

    The planner keeps the temporaries within `memory_proportion` of a tile, if it can. A `plan`, written as a
    profile prints it, takes the planner's place.
    """
    rank = max(a.rank, b.rank)
    left, right = (x.reshape((1,) * (rank - x.rank) + x.shape) for x in (a, b))
    stacks = list(zip(left.shape[:-2], right.shape[:-2], strict=True))
    if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2] or any(1 != m != n != 1 for m, n in stacks):
        raise Error(f"{name}: cannot multiply {a} by {b}")
    # An axis that only one operand has becomes more rows or more columns, and so shares the other's data.
    shared = [axis for axis, (m, n) in enumerate(stacks) if m == n]
    rows = [*(axis for axis, (m, n) in enumerate(stacks) if m != 1 == n), rank - 2]
    columns = [*(axis for axis, (m, n) in enumerate(stacks) if n != 1 == m), rank - 1]
    extents = [*(left.shape[axis] for axis in shared + rows), *(right.shape[axis] for axis in columns)]
    groups, m, n = (
        math.prod(x.shape[i] for i in axes) for x, axes in ((left, shared), (left, rows), (right, columns))
    )
    k = a.shape[-1]
    left = left.transpose(shared + rows + columns).reshape((groups, m, k))
    right = right.transpose(shared + columns + rows).reshape((groups, n, k))

    problem = matmul_problem(m, groups, k, n, a, b, dtype, partials, name)
    if not (groups and m and n and k):
        out = full((groups, m, n), 0, problem.result)
    else:
        out = g.variable(problem.result, (groups, m, n), name)
        chosen = _planned(g, problem, memory_proportion, plan)
        _convolve(g, chosen, out, (1, 0, 2), left.transpose((1, 0, 2)), right, name)
    return out.reshape(extents).transpose(np.argsort(shared + rows + columns).tolist())


def matmul_problem(
    m: int,
    groups: int,
    k: int,
    n: int,
    a: Tensor,
    b: Tensor,
    result: DTypeLike | None,
    partials: DTypeLike,
    name: str,
) -> Problem:
    return Problem(m, groups, k, n, (), (), _NO_WINDOW, *_dtypes(a, b, result, partials, name))


def conv(
    g: Graph,
    x: Tensor,
    w: Tensor,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    dtype: DTypeLike | None = None,
    partials: DTypeLike = FLOAT,
    memory_proportion: float = 0.6,
    plan: str | None = None,
    name: str = "conv",
) -> Tensor:
    """x [N, groups * Ci, ...] with w [groups * Co, Ci, *kernel], which gives [N, groups * Co, ...].

    There are 1 to 3 spatial axes. A stride, a dilation or a padding is one number, or one for each axis, and
    an axis may have a pair of paddings. "valid" is no padding, and "same" keeps the size at stride 1.
    `input_dilation` spreads x out with zeros, for a transposed convolution. The rest is as for `matmul`.
    """
    if (
        not (3 <= x.rank == w.rank and groups > 0 and x.shape[1] == groups * w.shape[1])
        or w.shape[0] % groups
    ):
        raise Error(f"{name}: cannot convolve {x} with {w} in {groups} groups")
    window, field = window_over(x, w.shape[2:], stride, padding, dilation, input_dilation)
    dtypes = _dtypes(x, w, dtype, partials, name)
    batch, inputs, outputs = x.shape[0], w.shape[1], w.shape[0] // groups
    shape = (batch, groups * outputs, *field)
    if not (math.prod(shape) and x.size and w.size):
        return full(shape, 0, dtypes[2])
    x, window = _without_skipped_inputs(x, window, field)
    problem = Problem(batch, groups, inputs, outputs, x.shape[2:], field, window, *dtypes)
    out = g.variable(problem.result, (batch, groups, outputs, *field), name)
    x, w = x.reshape((batch, groups, inputs, *x.shape[2:])), w.reshape((groups, outputs, *w.shape[1:]))
    _convolve(g, _planned(g, problem, memory_proportion, plan), out, tuple(range(out.rank)), x, w, name)
    return out.reshape(shape)


def _dtypes(
    x: Tensor, w: Tensor, result: DTypeLike | None, partials: DTypeLike, name: str
) -> tuple[DType, DType, DType]:
    """Of the operands, the partial sums and the result."""
    if x.dtype != w.dtype:
        raise Error(f"{name}: {x} and {w} must have one dtype")
    if np.dtype(partials) not in (HALF, FLOAT):
        raise Error(f"{name}: the partials must be half or float (float32), not {np.dtype(partials)}")
    result = np.dtype(result) if result is not None else HALF if is_fp8(x.dtype) else x.dtype
    if not is_float(x.dtype) or x.dtype == DOUBLE:
        return x.dtype, result, result
    return x.dtype, HALF if is_fp8(x.dtype) else np.dtype(partials) if x.dtype == HALF else FLOAT, result


def _without_skipped_inputs(x: Tensor, window: Window, field: Sequence[int]) -> tuple[Tensor, Window]:
    """Along an axis with one tap, a stride is a slice, as is a dilation with one output. So fetch no more."""
    skips, strides, dilations = [], list(window.strides), list(window.dilations)
    for axis, (taps, outputs) in enumerate(zip(window.kernel, field, strict=True)):
        skips.append(1)
        if (window.pads[axis], window.input_dilations[axis]) == (0, 1) and 1 in (taps, outputs):
            skips[axis] = strides[axis] if taps == 1 else dilations[axis]
            strides[axis] = dilations[axis] = 1
    window = replace(window, strides=tuple(strides), dilations=tuple(dilations))
    return x[:, :, *(slice(None, None, skip) for skip in skips)], window


def _planned(g: Graph, problem: Problem, memory_proportion: float, text: str | None) -> Plan:
    if text is None:
        return conv_plan.plan(problem, g.target, len(g.tiles), memory_proportion)
    return read_plan(text, problem, g.target, len(g.tiles))


def _convolve(g: Graph, plan: Plan, stored: Tensor, order: Shape, x: Tensor, w: Tensor, name: str) -> None:
    if plan.swapped:
        leading = (1, 0, *range(2, x.rank))
        x, w = w.transpose(leading), x.transpose(leading)

    def multiply(grid: Grid, sums: Operand, inputs: tuple[int, int], outputs: tuple[int, int]) -> None:
        image, weights = x.along(2, *inputs), w.along(1, *outputs).along(2, *inputs)
        g.suggest(image, lambda: grid.input_layout)
        g.suggest(weights, lambda: grid.weights_layout)
        misplaced = grid.misplaced_bytes(image.layout, weights.layout)
        codelet = ConvPartial(grid.arithmetic, plan.problem.window, plan, grid.term_cuts, misplaced)
        g.execute(name, codelet, sums, Operand(image, grid.input), Operand(weights, grid.weights))

    carry_out(g, plan, stored, order, multiply, name)


def carry_out(
    g: Graph,
    plan: Plan,
    stored: Tensor,
    order: Shape,
    multiply: Callable[[Grid, Operand, tuple[int, int], tuple[int, int]], None],
    name: str,
) -> None:
    """The result is `stored.transpose(order)`, and its temporaries are stored alike.

    `multiply` adds the step that makes the partial sums of one serial slice, given its input and output
    channels. Those are the plan's, which may have swapped the operands.
    """
    problem = plan.problem
    if plan.swapped:
        problem, order = problem.swapped, (order[2], order[1], order[0], *order[3:])
    _, in_grain, out_grain = conv_plan.grains(problem, g.target)
    in_cuts = mapping.even_cuts(problem.inputs, plan.serial_inputs, in_grain).tolist()
    out_cuts = mapping.even_cuts(problem.outputs, plan.serial_outputs, out_grain).tolist()

    def temporary(like: Tensor, pieces: int, label: str) -> Tensor:
        shape = (pieces, *(like.shape[order.index(axis)] for axis in range(like.rank)))
        partial_axes = () if problem.partials == HALF or pieces == 1 else (0,)
        variable = g.variable(problem.partials, shape, f"{name}/{label}", partial_axes=partial_axes)
        return variable.transpose((0, *(axis + 1 for axis in order)))

    def one_slice(out: Tensor, inputs: tuple[int, int], outputs: tuple[int, int]) -> None:
        part = replace(problem, inputs=inputs[1] - inputs[0], outputs=outputs[1] - outputs[0])
        grid = lay_out(part, plan, g.target, g.tiles)
        direct = grid.pieces == 1 and out.dtype == problem.partials
        sums = out[None] if direct else temporary(out, grid.pieces, "partials")
        g.suggest(sums, lambda: grid.sums_layout)
        multiply(grid, Operand(sums, grid.sums, Access.OUTPUT), inputs, outputs)
        if not direct:
            g.suggest(out[None], lambda: grid.result_layout)
            reduce_into(g, out[None], sums, "add", 1.0, f"{name}/reduce", is_planned=True)

    for outputs in pairwise(out_cuts):
        out = stored.transpose(order).along(2, *outputs)
        total = (
            out if plan.serial_inputs == 1 or out.dtype == problem.partials else temporary(out, 1, "total")[0]
        )
        for inputs in pairwise(in_cuts):
            term = temporary(out, 1, "term")[0] if inputs[0] else total
            one_slice(term, inputs, outputs)
            if term is not total:
                scaled_add_to(g, total, term, 1, name=f"{name}/accumulate")
        if total is not out:
            reduce_into(g, out, total, "add", 1.0, f"{name}/cast", is_planned=True)
