"""Reductions over axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from ipusim import ops
from ipusim.dtypes import DOUBLE, is_float
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.registry import OnnxBuilder, Operand, converts

Axes: TypeAlias = tuple[int, ...]
Reduction: TypeAlias = Callable[[OnnxBuilder, Value, Axes], Value]


def _sum(b: OnnxBuilder, x: Value, axes: Axes) -> Value:
    return b(ops.ReduceSum(axes), x)


def _mean(b: OnnxBuilder, x: Value, axes: Axes) -> Value:
    if is_float(x.dtype):
        return b(ops.ReduceMean(axes), x)
    return b(ops.Div(), _sum(b, x, axes), math.prod(x.shape[axis] for axis in axes))


def _log_sum_exp(b: OnnxBuilder, x: Value, axes: Axes) -> Value:
    largest = b(ops.ReduceMax(axes), x)
    shift = b(ops.Where(), b.apply("isinf", largest), 0, largest)
    powers = b(ops.Exp(), b(ops.Sub(), x, shift))
    count = math.prod(x.shape[axis] for axis in axes)  # a mean fits half, where a sum may not
    logarithm = b(ops.Add(), b(ops.Log(), b(ops.ReduceMean(axes), powers)), math.log(count or 1))
    return b(ops.Add(), logarithm, shift) if count else largest


def _of_integers_too(reduction: Reduction) -> Reduction:
    """A root or a logarithm of integers is taken in floating point, and rounded towards zero."""

    def reduce(b: OnnxBuilder, x: Value, axes: Axes) -> Value:
        return b.cast(reduction(b, x if is_float(x.dtype) else b.cast(x, DOUBLE), axes), x.dtype)

    return reduce


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda b, x, axes: _sum(b, b(ops.Abs(), x), axes),
    "ReduceL2": _of_integers_too(lambda b, x, axes: root(b, _sum(b, magnitude(b, x, 2), axes), 2)),
    "ReduceLogSum": _of_integers_too(lambda b, x, axes: b(ops.Log(), _sum(b, x, axes))),
    "ReduceLogSumExp": _of_integers_too(_log_sum_exp),
    "ReduceMax": lambda b, x, axes: b(ops.ReduceMax(axes), x),
    "ReduceMean": _mean,
    "ReduceMin": lambda b, x, axes: b(ops.ReduceMin(axes), x),
    "ReduceProd": lambda b, x, axes: b(ops.ReduceProd(axes), x),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda b, x, axes: _sum(b, b(ops.Square(), x), axes),
}


def reduced_axes(b: OnnxBuilder, x: Value, axes: Operand | None, noop_with_empty_axes: int) -> Axes:
    """No axes mean all of them, unless the node says that they mean none."""
    along = () if axes is None else tuple(sorted(b.axes(axes, x.type.rank)))
    return along if along or noop_with_empty_axes else tuple(range(x.type.rank))


def reduce_over(
    operator: str,
    b: OnnxBuilder,
    x: Value,
    axes: Operand | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    along = reduced_axes(b, x, axes, noop_with_empty_axes)
    result = _REDUCTIONS[operator](b, x, along)
    return result if keepdims else _without(b, result, along)


def _arg_extreme(
    extreme: type[ops.ReduceMax | ops.ReduceMin],
    b: OnnxBuilder,
    x: Value,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Value:
    """The least or greatest position that holds the extreme. Where that is NaN, every position does."""
    axis = b.axis(axis, x)
    if not x.shape[axis]:
        raise Error(f"axis {axis} of {x.type} is empty")
    best = b(extreme((axis,)), x)
    misses = b(ops.Less() if extreme is ops.ReduceMax else ops.Greater(), x, best)
    pick, never = (ops.ReduceMax, 0) if select_last_index else (ops.ReduceMin, x.shape[axis] - 1)
    result = b(pick((axis,)), b(ops.Where(), misses, never, b.positions(x.shape, axis)))
    return result if keepdims else _without(b, result, (axis,))


def _without(b: OnnxBuilder, x: Value, axes: Axes) -> Value:
    return b.reshape(x, (extent for axis, extent in enumerate(x.shape) if axis not in axes))


for _name in _REDUCTIONS:
    converts(_name)(partial(reduce_over, _name))
arg_max = converts("ArgMax")(partial(_arg_extreme, ops.ReduceMax))
converts("ArgMin")(partial(_arg_extreme, ops.ReduceMin))


@converts("GlobalAveragePool")
def global_average_pool(b: OnnxBuilder, x: Value) -> Value:
    return b(ops.ReduceMean(tuple(range(2, x.type.rank))), x)


@converts("GlobalMaxPool")
def global_max_pool(b: OnnxBuilder, x: Value) -> Value:
    return b(ops.ReduceMax(tuple(range(2, x.type.rank))), x)


@converts("GlobalLpPool")
def global_lp_pool(b: OnnxBuilder, x: Value, *, p: float = 2) -> Value:
    return root(b, _sum(b, magnitude(b, x, p), tuple(range(2, x.type.rank))), p)


@converts("LpNormalization")
def lp_normalization(b: OnnxBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = root(b, _sum(b, magnitude(b, x, p), (b.axis(axis, x),)), p)
    return b(ops.Div(), x, b(ops.Where(), b(ops.Equal(), norm, 0), 1, norm))


def magnitude(b: OnnxBuilder, x: Value, p: float) -> Value:
    """|x| to the power p."""
    if not p > 0:
        raise Error(f"p must be positive, not {p}")
    return b(ops.Square(), x) if p == 2 else b(ops.Pow(), b(ops.Abs(), x), p)


def root(b: OnnxBuilder, x: Value, p: float) -> Value:
    """The last step of a norm. A root is infinitely steep at 0, where PyTorch gives a norm no slope."""

    def plain(x: Value) -> Value:
        return b(ops.Sqrt(), x) if p == 2 else b(ops.Pow(), x, 1 / p)

    if not b.training:
        return plain(x)
    is_zero = b(ops.Equal(), x, 0)
    return b(ops.Where(), is_zero, 0, plain(b(ops.Where(), is_zero, 1, x)))
