"""Pieces that several ops' shape rules and references share."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ipusim.dtypes import DOUBLE, FLOAT, Array, DType, Shape, is_float
from ipusim.ir import ShapeError, Type


def broadcast(*shapes: Shape) -> Shape:
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast") from None


def check_axes(x: Type, axes: Sequence[int]) -> None:
    if len(set(axes)) < len(axes) or not all(0 <= axis < x.rank for axis in axes):
        raise ShapeError(f"{x} has no axes {list(axes)}; give distinct axes below {x.rank}")


def check_one_dtype(*operands: Type) -> None:
    if any(x.dtype != operands[0].dtype for x in operands):
        raise ShapeError(f"operands {', '.join(map(str, operands))} must have one dtype")


def check_float(x: Type) -> None:
    if not is_float(x.dtype):
        raise ShapeError(f"{x} must be floating-point")


def reduced(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def normal_range(dtype: DType) -> tuple[float, float]:
    """The smallest normal number of a floating-point type, and its largest finite one."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(limits.smallest_normal), float(limits.max)


def widened(x: Array) -> Array:
    """In the dtype that sums of `x` are kept in."""
    return x.astype(FLOAT, copy=False) if is_float(x.dtype) and x.dtype != DOUBLE else x
