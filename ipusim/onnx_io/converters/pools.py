"""Pooling."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT64, Array
from ipusim.errors import Error
from ipusim.ir import Type, Value
from ipusim.onnx_io.converters.reductions import magnitude, root
from ipusim.onnx_io.converters.views import pad
from ipusim.onnx_io.converters.windows import Axis, geometry, window_axes
from ipusim.onnx_io.limits import check_nodes
from ipusim.onnx_io.registry import OnnxBuilder, converts


def pool_axes(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> tuple[list[Axis], list[Axis]]:
    """With the padding that the node asks for, and with that which its last windows need."""
    given = [
        axis.auto_padded(auto_pad)
        for axis in window_axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    ]
    return given, [axis.rounded_up() if ceil_mode else axis for axis in given]


@converts("MaxPool")
def max_pool(
    b: OnnxBuilder, x: Value, *, kernel_shape: Sequence[int], storage_order: int = 0, **window: Any
) -> list[Value]:
    _, axes = pool_axes(x, kernel_shape=kernel_shape, **window)
    y = b(ops.MaxPool(tuple(kernel_shape), *geometry(axes)), x)
    return [y, _winners(b, x, y, axes, storage_order)] if b.wants(1) else [y]


def _winners(b: OnnxBuilder, x: Value, y: Value, axes: Sequence[Axis], column_major: int) -> Value:
    """Where in the flattened x each maximum first occurs. Each tap is a strided view of the padded x."""
    field, kernel = x.shape[2:], [axis.kernel for axis in axes]
    check_nodes(4 * math.prod(kernel))
    numbers = b.table(
        "pixels",
        Type(INT64, (1, 1, *field)),
        lambda: np.arange(math.prod(field)).reshape(field, order="F" if column_major else "C"),
    )
    margins = [0, 0, *(axis.low for axis in axes), 0, 0, *(axis.high for axis in axes)]
    padded, result = (pad(b, x, margins), pad(b, numbers, margins, -1)), b.full(y.shape, 0, INT64)
    for tap in reversed(list(np.ndindex(*kernel))):
        starts = (index * axis.dilation for index, axis in zip(tap, axes, strict=True))
        steps = zip(starts, axes, y.shape[2:], strict=True)
        ranges = [range(start, start + count * axis.stride, axis.stride) for start, axis, count in steps]
        seen, at = (b(ops.Slice((*map(range, each.shape[:2]), *ranges)), each) for each in padded)
        result = b.map(_earlier_winner, seen, y, at, result)
    planes = b.reshape(b.positions((math.prod(x.shape[:2]),), 0), (*x.shape[:2], *[1] * len(field)))
    return b(ops.Add(), result, b(ops.Mul(), planes, math.prod(field)))


def _earlier_winner(seen: Any, largest: Any, at: Any, later: Any) -> Any:
    return np.where(((seen == largest) | (seen != seen)) & (at >= 0), at, later)


@converts("LpPool")
def lp_pool(b: OnnxBuilder, x: Value, *, kernel_shape: Sequence[int], p: float = 2, **window: Any) -> Value:
    _, axes = pool_axes(x, kernel_shape=kernel_shape, **window)
    mean = b(ops.AveragePool(tuple(kernel_shape), *geometry(axes)), magnitude(b, x, p))
    return root(b, b(ops.Mul(), mean, math.prod(kernel_shape)), p)


@converts("AveragePool")
def average_pool(
    b: OnnxBuilder, x: Value, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **window: Any
) -> Value:
    """Our op counts all padding, so a window with taps that should not count is scaled back up."""
    axes, full = pool_axes(x, kernel_shape=kernel_shape, **window)
    if count_include_pad and any(a.dilation > 1 and f.high > a.high for a, f in zip(axes, full, strict=True)):
        raise Error(
            "ONNX's reference and onnxruntime disagree on a dilated window that overhangs, with "
            "count_include_pad; pad the input instead of using ceil_mode"
        )
    y = b(ops.AveragePool(tuple(kernel_shape), *geometry(full)), x)
    if full == axes and (count_include_pad or not any(axis.low or axis.high for axis in axes)):
        return y
    type = Type(y.dtype, y.shape[2:])

    def correction() -> Array:
        shares = (
            _counted_share(*each, bool(count_include_pad)) for each in zip(axes, type.shape, strict=True)
        )
        return np.asarray(1 / reduce(np.multiply.outer, shares))

    return b(ops.Mul(), y, b.table(f"{b.name}/correction", type, correction))


def _counted_share(axis: Axis, windows: int, with_padding: bool) -> Array:
    taps = np.add.outer(np.arange(windows) * axis.stride, np.arange(axis.kernel) * axis.dilation) - axis.low
    first, end = (-axis.low, axis.extent + axis.high) if with_padding else (0, axis.extent)
    return np.asarray(((taps >= first) & (taps < end)).mean(axis=1))
