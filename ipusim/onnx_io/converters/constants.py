"""Operators whose result is known at compile time."""

import math

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, INT64, is_float
from ipusim.errors import Error
from ipusim.ir import Type, Value
from ipusim.onnx_io.limits import check_table
from ipusim.onnx_io.registry import OnnxBuilder, check_rank, converts
from ipusim.onnx_io.tensors import element_type


@converts("Constant")
def constant(
    b: OnnxBuilder,
    *,
    value: Value | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    forms = [(value_float, FLOAT), (value_floats, FLOAT), (value_int, INT64), (value_ints, INT64)]
    given = [b.constant(numbers, dtype) for numbers, dtype in forms if numbers is not None]
    given += [value] if value else []
    if len(given) != 1:
        raise Error(f"it must have one value, not {len(given)}")
    return given[0]


@converts("ConstantOfShape")
def constant_of_shape(b: OnnxBuilder, shape: Value, *, value: Value | None = None) -> Value:
    return b.broadcast(b.reshape(value, ()) if value else b.constant(0, FLOAT), b.ints(shape))


@converts("Shape")
def shape(b: OnnxBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.constant(x.shape[start:end], INT64)


@converts("Size")
def size(b: OnnxBuilder, x: Value) -> Value:
    return b.constant(x.type.size, INT64)


@converts("Range")
def arange(b: OnnxBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    """Worked out in double, which is as precise as any `stash_type`."""
    first, last, step = (b.number(b.cast(each, start.dtype)) for each in (start, limit, delta))
    if not step:
        raise Error("its step is 0")
    check_table(steps := (last - first) / step)
    count = math.ceil(max(steps, 0)) if is_float(start.dtype) else len(range(first, last, step))
    return b.table("range", Type(start.dtype, (count,)), lambda: first + step * np.arange(count))


@converts("EyeLike")
def eye_like(b: OnnxBuilder, like: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    check_rank(like, 2)
    rows, columns = (b.positions(like.shape, axis) for axis in (0, 1))
    ones = b(ops.Equal(), b(ops.Add(), rows, k), columns)
    return b.cast(ones, like.dtype if dtype is None else element_type(dtype))
