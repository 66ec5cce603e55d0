"""Matrix products, and the determinant."""

import numpy as np

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.converters.reductions import arg_max
from ipusim.onnx_io.limits import check_nodes
from ipusim.onnx_io.quantized_weights import product_with
from ipusim.onnx_io.registry import OnnxBuilder, check_rank, converts
from ipusim.ops import rules

_NODES_A_PIVOT = 40


@converts("MatMul")
def matmul(b: OnnxBuilder, x: Value, y: Value) -> Value:
    return product_with(b, x, y) or product(b, ops.MatMul(), x, y)


def product(b: OnnxBuilder, op: ops.MatMul, x: Value, y: Value) -> Value:
    """A vector stands for a row on the left and a column on the right."""
    is_row, is_column = x.type.rank == 1, y.type.rank == 1
    left = b.reshape(x, (1, *x.shape)) if is_row else x
    right = b.reshape(y, (*y.shape, 1)) if is_column else y
    result = b(op, left, right)
    *batch, rows, columns = result.shape
    return b.reshape(result, batch + [rows] * (not is_row) + [columns] * (not is_column))


@converts("Gemm")
def gemm(
    b: OnnxBuilder,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,  # in opset 6, a warning that the bias is smaller than the result
) -> Value:
    check_rank(y, 2)
    if b.opset < 29:
        check_rank(x, 2)
    result = matmul(b, b.move_axis(x, -1, -2) if transA and x.shape else x, b.move_axis(y, bool(transB), 0))
    if alpha != 1:
        result = b(ops.Mul(), result, alpha)
    if bias is None or beta == 0:
        return result
    if rules.broadcast(bias.shape, result.shape) != result.shape:
        raise Error(f"the bias {bias.type} does not broadcast to {result.type}")
    return b(ops.Add(), result, bias if beta == 1 else b(ops.Mul(), bias, beta))


@converts("Det")
def determinant(b: OnnxBuilder, x: Value) -> Value:
    """By Gaussian elimination, unrolled.

    Pivoting on columns too leaves the zero pivots of a singular matrix to the end, so its gradient is right.
    """
    if x.type.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise Error(f"{x.type} is not square")
    check_nodes(_NODES_A_PIVOT * x.shape[-1])
    rest, rows, columns = b.widened(x), x.type.rank - 2, x.type.rank - 1
    result = b.full((*x.shape[:-2], 1, 1), 1, rest.dtype)
    for _ in range(x.shape[-1]):
        i = arg_max(b, b(ops.ReduceMax((columns,)), b(ops.Abs(), rest)), axis=rows)
        top, rest = _taken_out(b, rest, rows, i)
        j = arg_max(b, b(ops.Abs(), top), axis=columns)
        (pivot, row), (column, rest) = (_taken_out(b, v, columns, j) for v in (top, rest))
        result = b.map(lambda y, p, i, j: y * np.where((i == 0) == (j == 0), p, -p), result, pivot, i, j)
        rest = b.map(lambda a, c, r, p: a - c / np.where(p == 0, 1, p) * r, rest, column, row, pivot)
    return b.cast(b.reshape(result, x.shape[:-2]), x.dtype)


def _taken_out(b: OnnxBuilder, x: Value, axis: int, index: Value) -> tuple[Value, Value]:
    """The slice at `index`, and the others, with the first in its place."""
    chosen = b(ops.Equal(), index, b.positions(x.shape, axis))
    others = b(ops.Where(), chosen, b.slice(x, axis, range(1)), x)
    taken = b(ops.ReduceSum((axis,)), b(ops.Where(), chosen, x, 0))
    return taken, b.slice(others, axis, range(1, x.shape[axis]))
