"""Store the weights of matmuls quantised, in the form of ops/quantized.py.

That is every matrix that derives from parameters, is not trained, and would shrink, unless its node is kept
in float. Stacks of matrices, convolutions and buffers stay as they are, and so does an embedding unless it is
tied to a quantised head. The weights are read and rounded when a run first needs them.
"""

import math
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from ipusim import kernels, ops
from ipusim.dtypes import DOUBLE, FLOAT, UINT8, Array, device_bytes
from ipusim.errors import Error, SimulationWarning
from ipusim.ir import Builder, Data, Graph, Node, Role, Stored, Type, Value
from ipusim.ops.elementwise import cast_to
from ipusim.ops.quantized import PRODUCT_DTYPES, looked_up, pack, padded
from ipusim.ops.views import reshaped
from ipusim.passes.fold import folded, identity, is_pure
from ipusim.passes.prune import prune
from ipusim.passes.rewrite import Pattern, rewrite

GROUP = 32  # the widths of nearly all models are multiples of it, even once they are sharded


@dataclass
class _Parameters:
    data: set[Data] = field(default_factory=set)


def note_parameters(graph: Graph) -> None:
    """Before folding hides them among the other constants, such as a Fourier basis, which must stay exact."""
    stored = (x for x in graph.values.values() if x.initializer and x.stored_as is Stored.PARAMETER)
    graph.facts(_Parameters).data = {x.data for x in stored if x.data}


def quantize_weights(graph: Graph, bits: int | None, trains: bool) -> None:
    """A model's own quantised weights keep their codes, and are only brought into the stored form."""
    for each in (*graph.subgraphs(), graph):
        constants = _Constants(each)
        for node in each:
            if isinstance(node.op, ops.QuantizedMatMul):
                for index, x in enumerate(node.inputs[1:], 1):
                    each.set_input(node, index, constants.of(x) or x)
        if bits:
            quantizer = _Quantizer(bits, constants, graph)
            rewrite(each, [Pattern("QuantizeWeights", (ops.MatMul,), quantizer.product)], "QuantizeWeights")
            rewrite(each, [Pattern("QuantizeWeights", (ops.Gather,), quantizer.look_up)], "QuantizeWeights")
        if constants.any_made:
            prune(each)
    made = (node.op for node in graph.all_nodes())
    if bits and not any(isinstance(op, ops.QuantizedMatMul) and op.bits <= bits for op in made):
        if trains:
            raise Error(
                "weight_bits quantises only weights that are not trained, and only those of matmuls; "
                "freeze some of those, or leave it out"
            )
        message = f"weight_bits={bits} changes nothing: no matmul has a fixed floating-point weight to shrink"
        warnings.warn(message, SimulationWarning, stacklevel=1)


class _Constants:
    """Folds whatever the size of the result. Values that derive alike, in any program, give one constant."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._of: dict[Value, Value | None] = {}
        self._made: dict[Hashable, Value] = {}
        self.any_made = False

    def of(self, x: Value) -> Value | None:
        """None unless x derives from constants alone."""
        if x.role is Role.CONSTANT:
            return x
        if x not in self._of:
            self._of[x] = self._fold(x)
        return self._of[x]

    def _fold(self, x: Value) -> Value | None:
        if not (node := x.producer) or len(node.outputs) > 1 or not _derives_from_constants(x):
            return None
        operands = [each for each in map(self.of, node.inputs) if each]
        key = node.op, *map(identity, operands)
        if key not in self._made:
            self._made[key] = folded(self._graph, f"{x.name}/stored", node.op, *operands)
            self.any_made = True
        return self._made[key]


def _derives_from_constants(x: Value) -> bool:
    seen, stack = {x}, [x]
    while stack:
        if (value := stack.pop()).role is not Role.CONSTANT:
            if not (value.producer and value.producer.inputs and is_pure(value.producer)):
                return False
            stack += (each for each in value.producer.inputs if each not in seen)
            seen.update(value.producer.inputs)
    return True


class _Quantizer:
    def __init__(self, bits: int, constants: _Constants, main: Graph) -> None:
        self._bits, self._constants = bits, constants
        self._parameters, self._kept = main.facts(_Parameters).data, main.kept_in_float
        self._stored: dict[tuple[Value, bool], list[Value]] = {}
        """By the matrix, and whether its rows lie along the contraction."""

    def product(self, b: Builder, node: Node) -> Value | None:
        left, right = node.inputs
        if node.op != ops.MatMul() or node.name in self._kept:
            return None
        if weights := self._weights(b, right, by_rows=False):
            return reshaped(b, self._multiplied(b, left, weights), node.output.shape)
        if weights := self._weights(b, left, by_rows=True):
            swap = ops.Transpose.last_two(right.type.rank)
            return reshaped(b, b(swap, self._multiplied(b, b(swap, right), weights)), node.output.shape)
        return None

    def look_up(self, b: Builder, node: Node) -> Value | None:
        """An embedding that is tied to a quantised head reads the same codes."""
        assert isinstance(node.op, ops.Gather)
        matrix, by_rows = _untransposed(node.inputs[0], by_rows=node.op.axis == 0)
        if node.inputs[0].type.rank != 2 or not (table := self._constants.of(matrix)):
            return None
        if not (weights := self._stored.get((table, by_rows))):
            return None
        rows = looked_up(b, self._bits, weights, node.inputs[1], node.inputs[0].shape[1 - node.op.axis])
        rows, last = cast_to(b, rows, table.dtype), rows.type.rank - 1
        return b(ops.Transpose((last, *range(last))), rows) if node.op.axis else rows

    def _multiplied(self, b: Builder, x: Value, weights: list[Value]) -> Value:
        op, (codes, scales, _) = ops.QuantizedMatMul(self._bits), weights
        operand = cast_to(b, x, scales.dtype)
        y = b(op, padded(b, operand, codes.shape[1] * op.group_size(codes.type)), *weights)
        return cast_to(b, y, x.dtype)

    def _weights(self, b: Builder, w: Value, by_rows: bool) -> list[Value] | None:
        if math.prod(w.shape[:-2]) != 1 or w.dtype not in (*PRODUCT_DTYPES, DOUBLE):
            return None
        w, by_rows = _untransposed(w, by_rows)
        if not (matrix := self._constants.of(w)):
            return None
        assert matrix.data
        if self._parameters.isdisjoint(matrix.data.origins()):
            return None
        if (matrix, by_rows) not in self._stored:
            self._stored[matrix, by_rows] = _stored(b.graph, matrix, by_rows, self._bits)
            self._constants.any_made = True
        return self._stored[matrix, by_rows]


def _untransposed(w: Value, by_rows: bool) -> tuple[Value, bool]:
    """The matrix that w shows, and whether `by_rows` holds of that one."""
    while (node := w.producer) and isinstance(node.op, ops.Identity | ops.Reshape | ops.Transpose):
        [x], rank = node.inputs, w.type.rank
        if isinstance(node.op, ops.Transpose) and node.op.perm[-2:] == (rank - 1, rank - 2):
            by_rows = not by_rows
        elif x.shape[-2:] != w.shape[-2:]:
            break
        w = x
    return w, by_rows


def _stored(graph: Graph, matrix: Value, by_rows: bool, bits: int) -> list[Value]:
    """Its codes, scales and zero points; or nothing, if they would be no smaller."""
    rows, depth = matrix.shape[-2:] if by_rows else matrix.shape[:-3:-1]
    group = min(GROUP, depth + depth % (8 // bits)) or GROUP
    shape = rows, -(-depth // group)
    scale = FLOAT if matrix.dtype == DOUBLE else matrix.dtype
    if math.prod(shape) * (group * bits // 8 + device_bytes(scale) + 1) >= rows * depth * device_bytes(scale):
        return []
    source, name = matrix.data, matrix.name
    assert source

    @cache  # a run keeps these arrays anyway, and so the weights are read once for all three
    def quantized() -> tuple[Array, ...]:
        w = source.load()
        w = w.reshape(w.shape[-2:]).astype(scale, copy=False)
        return quantize(w if by_rows else w.T, bits, group, name)

    def part(index: int) -> Array:
        return quantized()[index]

    types = Type(UINT8, (*shape, group * bits // 8)), Type(scale, shape), Type(UINT8, shape)
    weights = []
    for index, (label, type) in enumerate(zip(("codes", "scales", "zeros"), types, strict=True)):
        data = Data(partial(part, index), deferred=True, remote=source.remote)
        data.stored = False
        weights.append(graph.add_value(f"{name}/{label}", type, Role.CONSTANT, data))
    return weights


def quantize(w: Array, bits: int, group: int, name: str) -> tuple[Array, Array, Array]:
    """Round each group of a row to the nearest of even steps that span it, and of which one is zero."""
    (rows, depth), top = w.shape, 2**bits - 1
    numbers = np.zeros((rows, depth + -depth % group), FLOAT)
    kernels.cast(w, FLOAT, numbers[:, :depth])
    numbers = numbers.reshape(rows, -1, group)
    low, high = numbers.min(axis=2, initial=0), numbers.max(axis=2, initial=0)
    if not np.isfinite(needed := high / top - low / top).all():
        raise Error(f"weight_bits cannot quantise {name!r}, which holds an infinity or a NaN")
    scales = needed.astype(w.dtype)
    scales = np.where(scales < needed, np.nextafter(scales, np.array(np.inf, w.dtype)), scales)
    steps = np.where(scales > 0, scales.astype(FLOAT), 1)
    zeros = np.rint(-low / steps)
    np.rint(np.divide(numbers, steps[..., None], out=numbers), out=numbers)
    numbers += zeros[..., None]
    return pack(numbers.clip(0, top, out=numbers).astype(UINT8), bits), scales, zeros.astype(UINT8)
