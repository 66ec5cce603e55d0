"""Matrix multiplication."""

import math

import numpy as np

from ipusim.dtypes import Array, DType
from ipusim.errors import Error
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.ops.elementwise import cast_to
from ipusim.ops.rules import broadcast, check_one_dtype, widened
from ipusim.ops.views import Transpose, reshaped


@op
class MatMul(Op):
    """[..., M, K] x [..., K, N]. The leading axes broadcast."""

    to: DType | None = None  # the result's dtype if it is not the operands', as from FP8 or int8

    def infer(self, a: Type, b: Type) -> Type:
        check_one_dtype(a, b)
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
            raise ShapeError(f"cannot multiply {a} by {b}")
        return Type(self.to or a.dtype, (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def reference(self, a: Array, b: Array) -> Array:
        dtype = self.to or a.dtype
        return np.asarray(widened(a.astype(dtype)) @ widened(b.astype(dtype)), dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        x, w = node.inputs
        dy = as_operand(b, node, dy)
        dx = b(MatMul(), dy, _transposed(b, w))
        if shared := math.prod(w.shape[:-2]) == 1:
            # The batch joins the contraction, so nothing is summed after.
            x, dy = (reshaped(b, v, (math.prod(v.shape[:-1]), v.shape[-1])) for v in (x, dy))
        if _is_transposed(w):  # the gradient comes out in the order in which the weight is stored
            dw = _transposed(b, b(MatMul(), _transposed(b, dy), x))
        else:
            dw = b(MatMul(), _transposed(b, x), dy)
        return [dx, reshaped(b, dw, w.shape) if shared else dw]


def as_operand(b: Builder, node: Node, dy: Value) -> Value:
    """The gradient of a product, in the dtype of its factors."""
    dtype = node.inputs[0].dtype
    if dtype.itemsize == 1:
        raise Error(f"{node.name}: cannot train through {node.op.type} of {node.inputs[0].type}; use half")
    return cast_to(b, dy, dtype)


def _is_transposed(x: Value) -> bool:
    return x.producer is not None and x.producer.op == Transpose.last_two(x.type.rank)


def _transposed(b: Builder, x: Value) -> Value:
    return x.producer.inputs[0] if x.producer and _is_transposed(x) else b(Transpose.last_two(x.type.rank), x)
