"""A file's quantised weights, brought into the form that ops/quantized.py describes with their codes intact.

That takes only ordinary ops on constants, which the pass QuantizeWeights folds. DequantizeLinear leaves a
note of what it widens, so that a product or a look-up can read the codes in place of its result.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT32, UINT8, DType, is_float
from ipusim.ir import Role, Stored, Value
from ipusim.kernels.expr import integer_range
from ipusim.onnx_io.converters.views import repeat
from ipusim.onnx_io.evaluate import may_be_trained
from ipusim.onnx_io.registry import OnnxBuilder
from ipusim.onnx_io.tensors import bits as bits_of
from ipusim.ops.quantized import BITS, PRODUCT_DTYPES, looked_up, packed, padded, sources

_PARTS = (16, 32, 64, 128)  # a tile takes whole groups, so longer ones are divided into parts of such a size
_CODES_A_SCALE = 8  # about as many take the room of a scale and a zero point


@dataclass(frozen=True)
class QuantizedMatrix:
    """As DequantizeLinear takes it. The scale and the zero point have two axes, or are single numbers."""

    codes: Value
    scale: Value
    zero: Value | None
    axis: int
    """Along which a group lies; or -1 for either, if there is only one scale."""
    block_size: int
    """Or 0, for all of that axis."""

    def stored(self, b: OnnxBuilder) -> tuple[int, list[Value]]:
        """The bits of a code, and the codes, scales and zero points, with the groups along the rows."""
        rows, depth = self.codes.shape[1 - self.axis], self.codes.shape[self.axis]
        block = self.block_size or depth
        group = _group(block) if self.block_size else _group_of_row(depth)
        groups, width = -(-depth // group), bits_of(self.codes.dtype)
        bits = next(each for each in BITS if each >= width and group * each % 8 == 0)

        def by_group(x: Value) -> Value:
            x = b.move_axis(x, self.axis, 1) if x.shape else b.reshape(x, (1, 1))
            if x.shape[1] == 1:
                return b.broadcast(x, (rows, groups))
            return b.slice(repeat(b, x, 1, block // group), 1, range(groups))

        codes = padded(b, _unsigned(b, b.move_axis(self.codes, self.axis, 1), bits), groups * group)
        weights = [packed(b, b.reshape(codes, (rows, groups, group)), bits), by_group(self.scale)]
        zero = self.zero or b.constant(0, self.codes.dtype)
        known = b.known(zero := _unsigned(b, zero, bits))
        is_middle = known is not None and (known == 2 ** (bits - 1)).all()
        return bits, weights if is_middle else [*weights, by_group(zero)]


@dataclass
class _Notes:
    matrices: dict[Value, QuantizedMatrix] = field(default_factory=dict)
    stored: dict[Hashable, tuple[int, list[Value]]] = field(default_factory=dict)


def note_matrix(
    b: OnnxBuilder, result: Value, codes: Value, scale: Value, zero: Value | None, axis: int, block_size: int
) -> None:
    """Record that `result` is these codes dequantised, if they are a matrix of fixed weights."""
    is_narrow_integer = not is_float(codes.dtype) and codes.dtype.kind != "b" and codes.dtype.itemsize == 1
    if codes.type.rank != 2 or not (codes.type.size and is_narrow_integer and result.dtype in PRODUCT_DTYPES):
        return
    if zero and (zero.dtype, zero.type.size) != (codes.dtype, scale.type.size):
        return
    if not all(_is_fixed(b, each) for each in (codes, scale, zero) if each):
        return
    if scale.type.size == 1:
        shape, axis, block_size = [], -1, 0
    elif block_size > 0:
        shape, axis = list(scale.shape), b.axis(axis, codes)
    else:
        axis, block_size = 1 - b.axis(axis, codes), 0
        shape = [1, scale.type.size] if axis == 0 else [scale.type.size, 1]
    matrix = QuantizedMatrix(
        codes, b.reshape(scale, shape), zero and b.reshape(zero, shape), axis, block_size
    )
    b.graph.facts(_Notes).matrices[result] = matrix


def product_with(b: OnnxBuilder, x: Value, w: Value) -> Value | None:
    """x @ w, if w is a quantised matrix."""
    if not (found := _find(b, w, 0)) or x.dtype != w.dtype or x.shape[-1:] != w.shape[:1]:
        return None
    matrix, contracted = found
    bits, weights = _stored(b, matrix, w.dtype)
    if matrix.axis == contracted:
        return product(b, x, bits, weights)
    y = b(ops.QuantizedMatMul(bits, backward=True), x, *weights)
    return b.slice(y, y.type.rank - 1, range(w.shape[1]))


def rows_of(b: OnnxBuilder, table: Value, indices: Value) -> Value | None:
    """table[indices], if that is a quantised matrix whose groups lie along its rows."""
    if not (found := _find(b, table, 1)) or found[0].axis != found[1]:
        return None
    return looked_up(b, *_stored(b, found[0], table.dtype), indices, table.shape[1])


def product(b: OnnxBuilder, x: Value, bits: int, weights: Sequence[Value]) -> Value:
    """x times weights that are in the stored form, whose last group may be padded."""
    codes, *others = weights
    rows, groups, size = codes.shape
    block = size * 8 // bits
    parts = block // _group(block)
    codes = b.reshape(codes, (rows, groups * parts, size // parts))
    others = [repeat(b, each, 1, parts) for each in others]
    return b(ops.QuantizedMatMul(bits), padded(b, x, groups * block), codes, *others)


def freeze(*values: Value | None) -> None:
    """Scales are floating-point initialisers, which training would otherwise take for parameters."""
    for x in (each for value in values if value for each in sources(value)):
        if x.initializer:
            x.stored_as = Stored.BUFFER


def _find(b: OnnxBuilder, w: Value, axis: int) -> tuple[QuantizedMatrix, int] | None:
    """The matrix that w shows, and which of its axes is this one of w's."""
    notes = b.graph.facts(_Notes).matrices
    while w not in notes:
        if w.type.rank != 2 or w.dtype not in PRODUCT_DTYPES or not (node := w.producer):
            return None
        if not isinstance(node.op, ops.Identity | ops.Transpose | ops.Cast):
            return None
        w, axis = node.inputs[0], node.op.perm[axis] if isinstance(node.op, ops.Transpose) else axis
    return replace(notes[w], axis=axis) if notes[w].axis < 0 else notes[w], axis


def _stored(b: OnnxBuilder, matrix: QuantizedMatrix, dtype: DType) -> tuple[int, list[Value]]:
    """All its readers share one copy."""
    made, key = b.graph.facts(_Notes).stored, (matrix, dtype, b.settings.scope)
    if key not in made:
        made[key] = replace(matrix, scale=b.cast(matrix.scale, dtype)).stored(b)
    return made[key]


def _is_fixed(b: OnnxBuilder, x: Value) -> bool:
    return all(
        each.role is Role.CONSTANT and not (b.training and may_be_trained(each)) for each in sources(x)
    )


def _group(block: int) -> int:
    return block if block <= max(_PARTS) else max((x for x in _PARTS if block % x == 0), default=block)


def _group_of_row(depth: int) -> int:
    """The group that takes least room, where a row has one scale: long ones pad, short ones add scales."""
    return min(_PARTS, key=lambda group: -(-depth // group) * (group + _CODES_A_SCALE))


def _unsigned(b: OnnxBuilder, x: Value, bits: int) -> Value:
    """Adding one number to codes and zero points alike leaves their differences as they are."""
    if integer_range(x.dtype)[0] == 0:
        return b.cast(x, UINT8)
    return b.map(lambda x: (x.astype(INT32) + np.int32(2 ** (bits - 1))).astype(UINT8), x)
