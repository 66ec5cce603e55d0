"""Reductions along any axes."""

from functools import lru_cache

import numpy as np

from ipusim.dtypes import BOOL, DOUBLE, INT64, Array, DType, describe, is_float
from ipusim.errors import Error, unknown
from ipusim.kernels import _native
from ipusim.kernels.elementwise import bind_map, reading_first
from ipusim.kernels.expr import Expr, apply, cast, integer_range, placeholder
from ipusim.kernels.numerics import Launch, Numerics, Position
from ipusim.kernels.program import compile_program, filler, lane, step_name

OPS = ("add", "square_add", "multiply", "maximum", "minimum", "bitwise_or")
_SELECTIONS = ("maximum", "minimum", "bitwise_or")


def bind_reduce(
    op: str, out: Array, x: Array, numerics: Numerics, position: Position | None = None, scale: float = 1.0
) -> Launch:
    """`out <- scale * op(x)` over the axes where `out` has extent 1, rounded once.

    Floats accumulate in float32, or in double if they are double. `bitwise_or` acts on the raw bits.
    """
    if op not in OPS:
        raise unknown("reduction", op, OPS)
    if out.ndim != x.ndim or any(n not in (1, m) for n, m in zip(out.shape, x.shape, strict=True)):
        raise Error(f"{describe(x.dtype, x.shape)} does not reduce to {describe(out.dtype, out.shape)}")
    if op == "bitwise_or":
        if out.dtype != x.dtype or scale != 1:
            raise Error("bitwise_or acts on raw bits, so it neither converts nor scales")
        out, x = out.view(f"u{x.itemsize}"), x.view(f"u{x.itemsize}")
    axes = [axis for axis in range(x.ndim) if out.shape[axis] != x.shape[axis]]
    if not axes:
        return bind_map(_of_one_element(op, x.dtype, out.dtype, scale), out, [x], numerics, position)
    recipe = reducer(op, x.dtype, out.dtype, numerics, scale)

    def bind(inputs: list[Array]) -> Launch:
        [x] = inputs
        strides = [*x.strides, *[x.strides[axis] for axis in axes]]
        return _native.bind_reduction(
            recipe, out, position, [x.shape[axis] for axis in axes], [(x, strides)], None
        )

    return reading_first(out, [x], bind)


def accumulator(op: str, dtype: DType) -> DType:
    return INT64 if dtype == BOOL and op not in _SELECTIONS else lane(dtype)


def identity(op: str, dtype: DType) -> float:
    if op not in ("maximum", "minimum"):
        return int(op == "multiply")
    if is_float(dtype):
        return -np.inf if op == "maximum" else np.inf
    low, high = (0, 1) if dtype == BOOL else integer_range(dtype)
    return low if op == "maximum" else high


@lru_cache(maxsize=1024)
def reducer(
    op: str, source: DType, target: DType, numerics: Numerics, scale: float, widened: bool = False
) -> _native.Reducer:
    """The steps that reduce values of `source`, which may have been `widened` to their accumulator."""
    total = accumulator(op, source)
    if op in _SELECTIONS and source == target and scale == 1:
        numerics = Numerics()  # nothing is rounded, and an infinite identity has to survive
    widen = None if widened or source == total else step_name("to_i64" if source == BOOL else "widen", source)
    return _native.Reducer(
        widen,
        step_name(f"fold_{op}", total),
        step_name(f"merge_{op}", total),
        total.itemsize,
        filler(identity(op, source), total),
        compile_program(_finish(placeholder(0, total), target, scale), numerics, (True,)),
    )


@lru_cache(maxsize=1024)
def _of_one_element(op: str, source: DType, target: DType, scale: float) -> Expr:
    x = placeholder(0, source)
    if op == "square_add":
        return _finish(apply("square", cast(x, accumulator(op, source))), target, scale)
    return _finish(x, target, scale)


def _finish(total: Expr, target: DType, scale: float) -> Expr:
    if scale != 1:
        total = apply("multiply", cast(total, lane(total.dtype) if is_float(total.dtype) else DOUBLE), scale)
    return cast(total, target)
