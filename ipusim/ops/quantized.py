"""Products with a weight that is stored as small integers, in groups that share a scale and a zero point.

    codes   u8 [N, G, S * bits / 8]   S codes of a group, end to end, with the first in the low bits
    scales     [N, G]                 in the dtype of the product
    zeros      [N, G]                 u8, or as the scales. Without them, each is the middle code

These stand for the matrix [N, G * S] of (code - zero) * scale.
"""

import numpy as np

from ipusim.dtypes import UINT8, Array
from ipusim.errors import Error
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.ops.linear import MatMul
from ipusim.ops.rules import check_float, check_one_dtype, widened

BITS = (2, 4, 8)


def pack(codes: Array, bits: int) -> Array:
    """Along the last axis, which must fill whole bytes."""
    count = 8 // bits
    return np.asarray(sum(codes[..., i::count].astype(UINT8) << i * bits for i in range(count)), UINT8)


def unpack(packed: Array, bits: int) -> Array:
    codes = (packed[..., None] >> np.arange(0, 8, bits, UINT8)) & (2**bits - 1)
    return np.asarray(codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits))


@op
class QuantizedMatMul(Op):
    """x [..., G * S] by the quantised matrix, which gives [..., N]. It takes x, codes, scales and zeros."""

    bits: int
    backward: bool = False  # from [..., N] to [..., G * S], as the gradient goes

    def group_size(self, codes: Type) -> int:
        return codes.shape[-1] * 8 // self.bits

    def infer(self, x: Type, codes: Type, scales: Type, zeros: Type | None = None) -> Type:
        check_float(x)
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
        if trained := [each.name for each in weight if each.is_trained]:
            raise Error(f"{node.name}: {trained[0]!r} belongs to a quantised weight; add it to frozen")
        return [b(QuantizedMatMul(self.bits, not self.backward), dy, *weight), *[None] * len(weight)]
