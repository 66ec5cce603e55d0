"""Random contents for a model's input, which its look-ups and losses will accept."""

import numpy as np

from ipusim import ops
from ipusim.dtypes import BOOL, Array, is_float
from ipusim.ir import Op, Type, Value
from ipusim.kernels.expr import integer_range
from ipusim.ops.loss import LabelledOp


def random_input(random: np.random.Generator, type: Type, value: Value) -> Array:
    """Integers are indices in range if something is looked up by them, and else ones, as suits a mask."""
    if is_float(type.dtype):
        return np.asarray(random.standard_normal(type.shape), type.dtype)
    if type.dtype != BOOL and (bound := _index_bound(value)):
        return np.asarray(
            random.integers(min(bound, integer_range(type.dtype)[1]), size=type.shape), type.dtype
        )
    return np.ones(type.shape, type.dtype)


def _index_bound(value: Value) -> int | None:
    bounds, stack = [], [value]
    while stack:
        x = stack.pop()
        for node in x.consumers:
            if isinstance(node.op, ops.CheckIndices):
                bounds.append(node.op.extent)
            elif (axis := _indexed_axis(node.op)) is not None and node.inputs[1] is x:
                bounds.append(node.inputs[0].shape[axis])
            elif isinstance(node.op, ops.View | ops.Cast):
                stack.append(node.output)
    return min(bounds, default=None)


def _indexed_axis(op: Op) -> int | None:
    """The axis of the op's first input that its second indexes."""
    match op:
        case ops.Gather(axis) | ops.ScatterAdd(axis):
            return axis
        case ops.GatherInRows() | ops.ScatterInRows() | LabelledOp():
            return -1
    return 0 if isinstance(op, ops.Scatter) else None
