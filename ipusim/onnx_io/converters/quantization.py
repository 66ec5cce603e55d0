"""Quantised tensors, and products of them.

The IPU multiplies no integers quickly. But half holds every difference of two bytes, and float every sum of
256 of their products, so integer products run exactly on the matrix units, 256 terms at a time.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF, INT32, UINT8, DType, is_float
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.kernels.expr import integer_range
from ipusim.onnx_io.converters import linear, windows
from ipusim.onnx_io.converters.arithmetic import cast_to
from ipusim.onnx_io.converters.views import repeat
from ipusim.onnx_io.quantized_weights import note_matrix
from ipusim.onnx_io.registry import OnnxBuilder, check_rank, converts
from ipusim.onnx_io.tensors import element_type

_EXACT_TERMS = 256  # 256 * 255 * 255 < 2**24


def _aligned(b: OnnxBuilder, x: Value, parameter: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point, shaped to broadcast against `_in_blocks(x)`."""
    if parameter.type.size == 1:
        return b.reshape(parameter, ())
    extent = x.shape[axis := b.axis(axis, x)]
    if block_size < 1:
        return b.reshape(parameter, (extent, *[1] * (x.type.rank - 1 - axis)))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if parameter.shape != (*before, -(-extent // block_size), *after):
        raise Error(f"{parameter.type} has not one element for each block of {block_size} of {x.type}")
    if extent % block_size:
        return b.slice(repeat(b, parameter, axis, block_size), axis, range(extent))
    return b.reshape(parameter, (*before, extent // block_size, 1, *after))


def _in_blocks(b: OnnxBuilder, x: Value, axis: int, block_size: int) -> Value:
    if block_size < 1 or x.shape[axis := b.axis(axis, x)] % block_size:
        return x
    return b.reshape(x, (*x.shape[:axis], x.shape[axis] // block_size, block_size, *x.shape[axis + 1 :]))


def _rounded(b: OnnxBuilder, x: Value, zero: Value | None, dtype: DType, saturate: int = 1) -> Value:
    """Finish quantising x, which has been scaled: round it, add the zero point, and saturate."""
    x = b.cast(x, FLOAT) if is_float(dtype) else b.apply("rint", b.cast(x, FLOAT))
    x = b(ops.Add(), x, b.cast(zero, FLOAT)) if zero else x
    if is_float(dtype):
        return cast_to(b, x, dtype, saturate)
    if dtype.kind == "b":
        raise Error("it cannot quantise to bool")
    return b.map(lambda x: np.clip(x, *integer_range(dtype)).astype(dtype), x)


@converts("QuantizeLinear")
def quantize(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero else element_type(output_dtype) if output_dtype else UINT8
    working = element_type(precision) if precision else scale.dtype if is_float(scale.dtype) else FLOAT
    scale = b.cast(_aligned(b, x, scale, axis, block_size), working)
    ratio = b(ops.Div(), b.cast(_in_blocks(b, x, axis, block_size), working), scale)
    return b.reshape(
        _rounded(b, ratio, zero and _aligned(b, x, zero, axis, block_size), dtype, saturate), x.shape
    )


@converts("DequantizeLinear")
def dequantize(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    working = HALF if dtype == HALF and x.dtype.itemsize == 1 else FLOAT

    def formula(code: Any, scale: Any, zero: Any = None) -> Any:
        steps = code.astype(working) if zero is None else code.astype(working) - zero.astype(working)
        return (steps * scale.astype(working)).astype(dtype)

    parameters = (_aligned(b, x, each, axis, block_size) for each in (scale, zero) if each)
    result = b.reshape(b.map(formula, _in_blocks(b, x, axis, block_size), *parameters), x.shape)
    note_matrix(b, result, x, scale, zero, axis, block_size)
    return result


def _centred(b: OnnxBuilder, x: Value, zero: Value | None, dtype: DType) -> Value:
    if x.dtype not in (np.int8, np.uint8):
        raise Error(f"it multiplies 8-bit integers, not {x.type}")
    if zero is None or ((known := b.known(zero)) is not None and not known.any()):
        return b.cast(x, dtype)
    return b.map(lambda x, zero: x.astype(dtype) - zero.astype(dtype), x, zero)


def _in_pieces(
    b: OnnxBuilder, depth: int, most: int, product: Callable[[OnnxBuilder, range], Value]
) -> Value:
    """The sum of the products over pieces of the contracted axis."""
    exact = b.with_settings(partials=FLOAT)
    pieces = (range(start, min(start + most, depth)) for start in range(0, max(depth, 1), most))
    return reduce(partial(b, ops.Add()), (b.cast(product(exact, piece), INT32) for piece in pieces))


def _per_row(b: OnnxBuilder, parameter: Value) -> Value:
    if parameter.type.size == 1:
        return b.reshape(parameter, ())
    return b.reshape(parameter, (*parameter.shape, 1)) if parameter.type.rank == 1 else parameter


@converts("MatMulInteger")
def matmul_integer(
    b: OnnxBuilder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    inner = max(w.type.rank - 2, 0)
    if not x.shape or x.shape[-1:] != w.shape[inner : inner + 1]:
        raise Error(f"cannot multiply {x.type} by {w.type}")

    def product(b: OnnxBuilder, piece: range) -> Value:
        left = _centred(b, b.slice(x, x.type.rank - 1, piece), x_zero and _per_row(b, x_zero), HALF)
        return linear.product(b, ops.MatMul(FLOAT), left, _centred(b, b.slice(w, inner, piece), w_zero, HALF))

    return _in_pieces(b, x.shape[-1], _EXACT_TERMS, product)


def _per_filter(b: OnnxBuilder, parameter: Value, w: Value) -> Value:
    return b.reshape(parameter, (parameter.type.size, *[1] * (w.type.rank - 1)))


@converts("ConvInteger")
def conv_integer(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **window: Any,
) -> Value:
    op = windows.conv_op(x, w, **window)
    x_zero, w_zero = x_zero and b.reshape(x_zero, ()), w_zero and _per_filter(b, w_zero, w)
    depth, channels = w.shape[1], _EXACT_TERMS // max(math.prod(w.shape[2:]), 1)
    if not channels:  # one channel's kernel has too many terms already
        return b(op, _centred(b, x, x_zero, INT32), _centred(b, w, w_zero, INT32))
    grouped = b.reshape(x, (x.shape[0], op.groups, depth, *x.shape[2:]))

    def product(b: OnnxBuilder, piece: range) -> Value:
        image = b.reshape(b.slice(grouped, 2, piece), (x.shape[0], op.groups * len(piece), *x.shape[2:]))
        operands = _centred(b, image, x_zero, HALF), _centred(b, b.slice(w, 1, piece), w_zero, HALF)
        return b(replace(op, to=FLOAT), *operands)

    return _in_pieces(b, depth, channels, product)


def _requantized(b: OnnxBuilder, sums: Value, scales: tuple[Value, Value, Value], zero: Value) -> Value:
    factor = b.map(lambda x, w, y: x.astype(FLOAT) * w.astype(FLOAT) / y.astype(FLOAT), *scales)
    return _rounded(b, b(ops.Mul(), b.cast(sums, FLOAT), factor), zero, zero.dtype)


@converts("QLinearMatMul")
def quantized_matmul(
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    scales = _per_row(b, x_scale), w_scale, b.reshape(y_scale, ())
    return _requantized(b, matmul_integer(b, x, w, x_zero, w_zero), scales, b.reshape(y_zero, ()))


@converts("QLinearConv")
def quantized_conv(
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    check_rank(w_scale, 0, 1)
    sums = windows.biased(b, conv_integer(b, x, w, x_zero, w_zero, **window), bias)
    scales = b.reshape(x_scale, ()), b.per_channel(w_scale, sums), b.reshape(y_scale, ())
    return _requantized(b, sums, scales, b.reshape(y_zero, ()))
