"""A matmul whose weights are quantised. It is planned like any other, with the blocks cut in whole groups."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import FLOAT, Array, device_bytes
from ipusim.kernels.numerics import Launch, Position
from ipusim.kernels.quantized import bind_quantized_matmul
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import Boxes, grid_spans
from ipusim.tile.compute import Banks, Codelet, Operand, Site, Workload, in_turn
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout, widths
from ipusim.tile.tensor import Tensor, full
from ipusim.tilelib import conv_plan
from ipusim.tilelib.conv import ConvPartial, carry_out, matmul_problem
from ipusim.tilelib.conv_grid import Grid
from ipusim.tilelib.widening import Packing

_INPUTS, _BATCH, _OUTPUTS = 0, 1, 3  # the axes of a matmul's grid of vertices


@dataclass(frozen=True)
class QuantizedPartial(Codelet):
    """The sums of `product`, from x [M, K] and the weights' codes, scales and perhaps zero points."""

    reads_by_address: ClassVar[bool] = True
    product: ConvPartial
    packing: Packing

    def bind(self, site: Site, *arrays: Array) -> Launch:
        (sums, x, *weights), packing = arrays, self.packing
        offset, (piece_stride, batch, _, outputs) = site.position
        strides = (outputs, batch) if packing.swapped else (batch, outputs)
        # Half partials round at each cut, so whole buffers must be cut there too.
        cuts = self.product.term_cuts[0] if len(sums) > 1 else (0, x.shape[1])
        launches = []
        for piece, (start, stop) in enumerate(pairwise(cuts)):
            groups = slice(start // packing.group, stop // packing.group)
            launches.append(
                bind_quantized_matmul(
                    sums[piece, :, 0].T if packing.swapped else sums[piece, :, 0],
                    x[:, start:stop],
                    [each[start:stop] if packing.backward else each[:, groups] for each in weights],
                    packing.bits,
                    packing.backward,
                    site.numerics,
                    Position(offset + piece * piece_stride, strides),
                    self.product.arithmetic.runs(self.product.plan.method, stop - start, ()),
                )
            )
        return in_turn(launches)

    def cycles(self, target: Target, work: Workload) -> Array:
        widening = self.packing.cycles(target, self.product.arithmetic.item_bytes, self._weights(work))
        return np.asarray(self.product.cycles(target, self._widened(work)) + work.total(widening))

    def preparation(self, target: Target, work: Workload) -> tuple[Array, Array]:
        cycles, _ = self.product.preparation(target, self._widened(work))
        item_bytes = self.product.arithmetic.item_bytes
        x_bytes = work.boxes[1].sizes * item_bytes * (item_bytes > device_bytes(work.dtypes[1]))
        return cycles, work.total(x_bytes + self.packing.panel_bytes(item_bytes, self._weights(work)))

    def banks(self, target: Target, work: Workload) -> Banks:
        """Only the sums are asked for a place. A panel can go wherever the product needs it."""
        return Banks(interleaved=self.product.banks(target, work).interleaved[:1])

    def flops(self, work: Workload) -> int:
        return self.product.flops(self._widened(work))

    def code(self, target: Target, work: Workload) -> tuple[Hashable, int]:
        key, size = self.product.code(target, work)
        return (key, self.packing.bits), size + target.vertex_code_bytes

    def describe(self) -> str:
        return f"{self.packing.bits}-bit {self.product.describe()}"

    def _weights(self, work: Workload) -> Array:
        return work.boxes[3].sizes * self.packing.group

    def _widened(self, work: Workload) -> Workload:
        """As the product sees it."""
        sums, x = work.boxes[:2]
        (_, batch, one, outputs), depth = sums.extents.T, x.extents[:, 1]
        blocks = np.column_stack([batch, one, depth]), np.column_stack([one, outputs, depth])
        boxes = (Boxes(sums.tiles, np.zeros_like(each), each) for each in blocks)
        return Workload((*work.dtypes[:2], work.dtypes[1]), (sums, *boxes))


def quantized_matmul(
    g: Graph,
    x: Tensor,
    weights: Sequence[Tensor],
    bits: int,
    *,
    backward: bool = False,
    partials: DTypeLike = FLOAT,
    memory_proportion: float = 0.6,
    name: str = "matmul",
) -> Tensor:
    """x [..., G * S] gives [..., N], or the other way round if `backward`.

    The `weights` are codes [N, G, S * bits / 8], scales [N, G], and perhaps as many zero points.
    """
    (rows, groups, code_bytes), (*leading, k) = weights[0].shape, x.shape
    group_bytes = code_bytes + sum(device_bytes(each.dtype) for each in weights[1:])
    packing = Packing(bits, code_bytes * 8 // bits, group_bytes, backward)
    m, n = math.prod(leading), groups * packing.group if backward else rows
    if not (m and n and k):
        return full((*leading, n), 0, x.dtype)
    problem = replace(matmul_problem(m, 1, k, n, x, weights[1], None, partials, name), packing=packing)
    plan = conv_plan.plan(problem, g.target, len(g.tiles), memory_proportion)
    packing, x = replace(packing, swapped=plan.swapped), x.reshape((m, k))

    def multiply(grid: Grid, sums: Operand, inputs: tuple[int, int], outputs: tuple[int, int]) -> None:
        x_rows, columns = (outputs, (0, n)) if plan.swapped else ((0, m), outputs)
        w_rows, (start, stop) = (inputs, columns) if backward else (columns, inputs)
        parts = [w.along(0, *w_rows).along(1, start // packing.group, stop // packing.group) for w in weights]
        operands = [_input(grid, packing, x.along(0, *x_rows).along(1, *inputs))]
        operands += _weights(grid, packing, parts)
        for operand, layout in operands:
            g.suggest(operand.tensor, lambda layout=layout: layout)  # type: ignore[misc]
        misplaced = [
            sum(each.tensor.size * device_bytes(each.tensor.dtype) for each, _ in kind) // grid.tiles.size
            for kind in (operands[:1], operands[1:])
            if not all(each.tensor.layout.serves_as(layout) for each, layout in kind)
        ]
        product = ConvPartial(grid.arithmetic, problem.window, plan, grid.term_cuts, tuple(misplaced))
        g.execute(name, QuantizedPartial(product, packing), sums, *(each for each, _ in operands))

    out = g.variable(problem.result, (1, m, n), name)
    carry_out(g, plan, out, (1, 0, 2), multiply, name)
    return out.reshape((*leading, n))


def _input(grid: Grid, packing: Packing, x: Tensor) -> tuple[Operand, Layout]:
    """With the layout that suits it."""
    boxes, layout = (
        (grid.weights, grid.weights_layout) if packing.swapped else (grid.input, grid.input_layout)
    )
    axes = [int(packing.swapped), 2]
    blocks = Boxes(boxes.tiles, boxes.low[:, axes], boxes.high[:, axes], 1, boxes.grouping)
    return Operand(x, blocks), layout.reshape(x.shape)


def _weights(grid: Grid, packing: Packing, weights: list[Tensor]) -> list[tuple[Operand, Layout]]:
    """A group's codes, scale and zero point lie together, on one of the tiles that use them."""
    axes = (_INPUTS, _OUTPUTS) if packing.backward else (_BATCH if packing.swapped else _OUTPUTS, _INPUTS)
    cuts = [each // packing.group if axis == axes[1] else each for axis, each in enumerate(grid.cuts)]
    spans, cells = [grid_spans(cuts)[axis] for axis in axes], [cuts[axis] for axis in axes]
    block_bytes = math.prod(int(widths(each).max()) for each in cells) * packing.group_bytes
    layout = mapping.shared_out(cells, grid.holders(grid.users(*axes), block_bytes), 1, 1)
    (codes, *others), boxes = weights, Boxes.grid(grid.tiles, spans)
    whole = 0, codes.shape[2]
    of_codes = Layout([*layout.cuts, np.array(whole)], layout.tiles[..., None], 2)
    packed = Operand(codes, Boxes.grid(grid.tiles, [*spans, whole]))
    return [(packed, of_codes), *((Operand(each, boxes), layout) for each in others)]
