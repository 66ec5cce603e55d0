"""Follow the queries through a node.

A tensor has them along an axis if an index there, modulo their number, is the query. So the axis may also
hold heads, as it does where they share their keys.
"""

import math
from typing import TypeAlias

from ipusim import ops
from ipusim.ir import Node, Value

Axes: TypeAlias = list[int | None]
"""For each operand. None is for one that every piece needs whole."""


def operand_axes(node: Node, axis: int, queries: int) -> Axes | None:
    """The axis along which to cut each operand, to make a piece of the result. None if no cuts do that."""
    if len(node.outputs) != 1 or node.after or node.before or node.output.shape[axis] % queries:
        return None
    y, dtypes = node.output, [x.dtype for x in node.inputs]
    aligned = [_aligned(x, axis - y.type.rank) for x in node.inputs]
    match node.op:
        case ops.Elementwise() if node.op.expression(dtypes).random_keys() is not None:
            return aligned
        case ops.Broadcast() | ops.Identity() | ops.Reduce():
            return aligned
        case ops.Softmax(along) | ops.SoftmaxGrad(along) | ops.Concat(along) if along != axis:
            return aligned
        case ops.ShardSlice(axis=along) if along != axis:
            return aligned
        case ops.Slice(ranges) if ranges[axis] == range(node.inputs[0].shape[axis]):
            return aligned
        case ops.Transpose(perm):
            return [perm[axis]]
        case ops.Reshape():
            shape, stride = node.inputs[0].shape, math.prod(y.shape[axis + 1 :])
            alike = (
                i for i, n in enumerate(shape) if n % queries == 0 and math.prod(shape[i + 1 :]) == stride
            )
            return None if (found := next(alike, None)) is None else [found]
        case ops.MatMul():
            left, right = aligned
            return [None if axis == y.type.rank - 1 else left, None if axis == y.type.rank - 2 else right]
        case ops.Gather(first):
            count = node.inputs[1].type.rank
            if first <= axis < first + count:
                return [None, axis - first]
            return [axis if axis < first else axis - count + 1, None]
    return None


def result_axis(node: Node, x: Value, axis: int, queries: int) -> int | None:
    """The axis along which the result has the queries that the operand x has along `axis`."""
    index = node.inputs.index(x)
    for candidate in range(node.output.type.rank if node.outputs else 0):
        if (axes := operand_axes(node, candidate, queries)) and axes[index] == axis:
            return candidate
    return None


def summed_axes(node: Node, x: Value, axis: int) -> Axes | None:
    """If the node sums over this axis of x, the summed axis of each operand."""
    if isinstance(node.op, ops.MatMul):
        axes: Axes = [node.inputs[0].type.rank - 1, node.inputs[1].type.rank - 2]
    elif isinstance(node.op, ops.ReduceSum) and axis in node.op.axes:
        axes = [axis]
    else:
        return None
    return axes if axes[node.inputs.index(x)] == axis and not (node.after or node.before) else None


def _aligned(x: Value, from_end: int) -> int | None:
    axis = x.type.rank + from_end
    return axis if axis >= 0 and x.shape[axis] > 1 else None
