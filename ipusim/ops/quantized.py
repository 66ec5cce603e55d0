"""Products with a weight that is stored as small integers, in groups that share a scale and a zero point.

    codes   u8 [N, G, S * bits / 8]   S codes of a group, end to end, with the first in the low bits
    scales     [N, G]                 in the dtype of the product
    zeros      [N, G]                 u8, or as the scales. Without them, each is the middle code

These stand for the matrix [N, G * S] of (code - zero) * scale.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from ipusim.dtypes import BFLOAT16, FLOAT, HALF, UINT8, Array
from ipusim.errors import Error
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.ops.elementwise import mapped
from ipusim.ops.gather import Gather
from ipusim.ops.linear import MatMul
from ipusim.ops.rules import check_one_dtype, widened
from ipusim.ops.views import Concat, Slice, margin, reshaped

BITS = (2, 4, 8)
PRODUCT_DTYPES = (HALF, BFLOAT16, FLOAT)


def pack(codes: Array, bits: int) -> Array:
    """Along the last axis, which must fill whole bytes."""
    count = 8 // bits
    return np.asarray(sum(codes[..., i::count].astype(UINT8) << i * bits for i in range(count)), UINT8)


def unpack(packed: Array, bits: int) -> Array:
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8)) & (2**bits - 1)
    return np.asarray(codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits))


@op
class QuantizedMatMul(Op):
    """x [..., G * S] by the quantised matrix, which gives [..., N]. It takes x, codes, scales and zeros."""

    bits: int
    backward: bool = False  # from [..., N] to [..., G * S], as the gradient goes
    pieces: int = 1  # of the result's last axis, which are computed one after another

    @property
    def output_axis(self) -> int:
        """Of the weights: the one along which the result's columns lie."""
        return int(self.backward)

    def group_size(self, codes: Type) -> int:
        return codes.shape[-1] * 8 // self.bits

    def infer(self, x: Type, codes: Type, scales: Type, zeros: Type | None = None) -> Type:
        if x.dtype not in PRODUCT_DTYPES:
            raise ShapeError(f"{x} must be half, bfloat16 or float")
        check_one_dtype(x, scales)
        if self.bits not in BITS or codes.dtype != UINT8 or codes.rank != 3:
            raise ShapeError(f"{codes} does not hold groups of {self.bits}-bit codes")
        for each in (scales, zeros or scales):
            if each.shape != codes.shape[:2] or each.dtype not in (x.dtype, UINT8):
                raise ShapeError(f"{each} is not one number for each group of {codes}")
        inputs, outputs = codes.shape[1] * self.group_size(codes), codes.shape[0]
        if self.backward:
            inputs, outputs = outputs, inputs
        if x.shape[-1:] != (inputs,):
            raise ShapeError(f"cannot multiply {x} by a matrix of {inputs} rows")
        return x.with_shape((*x.shape[:-1], outputs))

    def reference(self, x: Array, codes: Array, scales: Array, zeros: Array | None = None) -> Array:
        zero = 2 ** (self.bits - 1) if zeros is None else zeros[..., None]
        steps = unpack(codes, self.bits).astype(widened(x).dtype) - zero
        w = (steps * widened(scales)[..., None]).astype(x.dtype).reshape(len(codes), -1)
        return MatMul().reference(x, w if self.backward else w.T)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        weight = node.inputs[1:]
        if trained := [x.name for each in weight for x in sources(each) if x.is_trained]:
            raise Error(f"{node.name}: {trained[0]!r} belongs to a quantised weight; add it to frozen")
        return [b(QuantizedMatMul(self.bits, not self.backward), dy, *weight), *[None] * len(weight)]


def sources(x: Value) -> list[Value]:
    """What x derives from: inputs, variables, constants, and the results of nodes that read nothing."""
    seen, stack = {x: None}, [x]
    while stack:
        if node := stack.pop().producer:
            stack += (each for each in node.inputs if each not in seen)
            seen |= dict.fromkeys(node.inputs)
    return [each for each in seen if not (each.producer and each.producer.inputs)]


def padded(b: Builder, x: Value, extent: int) -> Value:
    """With zeros at the end of its last axis."""
    if not (missing := extent - x.shape[-1]):
        return x
    last = x.type.rank - 1
    return b(Concat(last), x, *margin(b, x, last, missing))


def packed(b: Builder, codes: Value, bits: int) -> Value:
    """`pack`, of a value."""
    if (count := 8 // bits) == 1:
        return codes
    last, extent = codes.type.rank - 1, codes.shape[-1]
    parts = (b(Slice.along(codes.shape, last, range(i, extent, count)), codes) for i in range(count))
    return mapped(b, lambda *parts: reduce(or_, (x << i * bits for i, x in enumerate(parts))), *parts)


def unpacked(b: Builder, x: Value, bits: int, extent: int | None = None) -> Value:
    """`unpack`, of a value. With an `extent`, only so many codes of each row."""
    if bits < 8:
        operands = reshaped(b, x, (*x.shape, 1)), b.constant(range(0, 8, bits), UINT8)
        codes = mapped(b, lambda byte, shift: (byte >> shift) & (2**bits - 1), *operands)
        x = reshaped(b, codes, (*x.shape[:-1], x.shape[-1] * 8 // bits))
    return x if extent is None else _first(b, x, extent)


def looked_up(b: Builder, bits: int, weights: Sequence[Value], indices: Value, width: int) -> Value:
    """Rows of a quantised matrix, without their padding. Only those are widened."""
    codes, *others = (b(Gather(0), each, indices) for each in weights)
    codes, dtype = unpacked(b, codes, bits), others[0].dtype

    def widen(code: Any, scale: Any, zero: Any = None) -> Any:
        return (code.astype(dtype) - (2 ** (bits - 1) if zero is None else zero.astype(dtype))) * scale

    rows = mapped(b, widen, codes, *(reshaped(b, each, (*each.shape, 1)) for each in others))
    return _first(b, reshaped(b, rows, (*indices.shape, rows.shape[-2] * rows.shape[-1])), width)


def _first(b: Builder, x: Value, extent: int) -> Value:
    return x if extent == x.shape[-1] else b(Slice.along(x.shape, x.type.rank - 1, range(extent)), x)
