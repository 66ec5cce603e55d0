"""Convolution, and the geometry that it shares with pooling."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT64, Array, Shape
from ipusim.errors import Error, unknown
from ipusim.ir import Type, Value
from ipusim.onnx_io.limits import MOST_WINDOW
from ipusim.onnx_io.registry import OnnxBuilder, check_rank, converts
from ipusim.ops.windows import Pads

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Axis(NamedTuple):
    """How a window moves along one spatial axis."""

    extent: int
    kernel: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def padded_by(self, total: int, auto_pad: str) -> "Axis":
        low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(low=low, high=total - low)

    def auto_padded(self, auto_pad: str) -> "Axis":
        if not auto_pad.startswith("SAME"):
            return self
        last_start = (self.extent - 1) // self.stride * self.stride
        return self.padded_by(max(0, last_start + self.span - self.extent), auto_pad)

    def rounded_up(self) -> "Axis":
        """Padded for one more, partial window, unless that would start in the padding."""
        last_start = -(-(self.low + self.extent + self.high - self.span) // self.stride) * self.stride
        if last_start >= self.low + self.extent:
            return self
        return self._replace(high=last_start + self.span - self.low - self.extent)


def window_axes(
    x: Value,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> list[Axis]:
    if auto_pad not in (*_AUTO_PADS, ""):
        raise unknown("auto_pad", auto_pad, _AUTO_PADS)
    rank = x.type.rank - 2
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    columns = (x.shape[2:], kernel, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
    if rank < 1 or any(len(column) != rank for column in columns):
        raise Error(f"the kernel, strides, dilations and pads must cover the spatial axes of {x.type}")
    if min(map(min, columns[1:4])) < 1:
        raise Error("kernel sizes, strides and dilations must be at least 1")
    if max(abs(n) for column in columns[1:] for n in column) > MOST_WINDOW:
        raise Error(f"its kernel, strides, dilations or pads are beyond the limit of {MOST_WINDOW:,}")
    return [Axis(*row) for row in zip(*columns, strict=True)]


def geometry(axes: Sequence[Axis]) -> tuple[Shape, Shape, Pads]:
    _, _, strides, dilations, lows, highs = zip(*axes, strict=True)
    return strides, dilations, tuple(zip(lows, highs, strict=True))


def _kernel(w: Value, declared: Sequence[int]) -> Shape:
    if declared and tuple(declared) != w.shape[2:]:
        raise Error(f"kernel_shape {declared} is not that of the weights, {w.type}")
    return w.shape[2:]


def biased(b: OnnxBuilder, y: Value, bias: Value | None) -> Value:
    return b(ops.Add(), y, b.per_channel(bias, y)) if bias else y


def conv_op(
    x: Value,
    w: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> ops.Conv:
    axes = window_axes(x, _kernel(w, kernel_shape), strides, dilations, pads, auto_pad)
    if group < 1:
        raise Error(f"it cannot have {group} groups")
    return ops.Conv(*geometry([axis.auto_padded(auto_pad) for axis in axes]), group)


@converts("Conv")
def conv(b: OnnxBuilder, x: Value, w: Value, bias: Value | None = None, **window: Any) -> Value:
    return biased(b, b(conv_op(x, w, **window), x, w), bias)


@converts("ConvTranspose")
def conv_transpose(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    """A convolution of x, spread out by the strides, with the kernel flipped and its channels swapped."""
    kernel = _kernel(w, kernel_shape)
    axes = window_axes(x, kernel, strides, dilations, pads, auto_pad)
    extras, targets = output_padding or [0] * len(axes), output_shape[-len(axes) :]
    if not targets and auto_pad.startswith("SAME"):
        targets = [axis.extent * axis.stride for axis in axes]
    if len(extras) != len(axes) or len(targets) not in (0, len(axes)) or group < 1:
        raise Error(f"output_padding, output_shape or group does not suit {x.type}")
    if max(map(abs, [*extras, *targets])) > MOST_WINDOW * max(1, *x.shape[2:]):
        raise Error(f"output_padding or output_shape is out of all proportion to {x.type}")
    margins = []
    for index, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        if targets:
            excess = (axis.extent - 1) * axis.stride + axis.span + extra - targets[index]
            axis = axis.padded_by(excess, auto_pad) if excess >= 0 else axis._replace(low=0, high=excess)
        margins.append((axis.span - 1 - axis.low, axis.span - 1 - axis.high + extra))

    inputs, outputs = w.shape[0] // group, w.shape[1]
    w = b(ops.Slice((range(w.shape[0]), range(outputs), *(range(n)[::-1] for n in kernel))), w)
    w = b(ops.Transpose((0, 2, 1, 3)), b.reshape(w, (group, inputs, outputs, math.prod(kernel))))
    spread, spacing, _ = geometry(axes)
    op = ops.Conv((1,) * len(axes), spacing, tuple(margins), group, input_dilations=spread)
    return biased(b, b(op, x, b.reshape(w, (group * outputs, inputs, *kernel))), bias)


def tap_positions(op: ops.Conv, kernel: Shape, field: Sequence[int], axis: int) -> Array:
    """Along one axis, where each tap of each window falls in the input, as [*kernel, *field]."""
    grid = np.indices((*kernel, *field), sparse=True)
    at = grid[axis] * op.dilations[axis] + grid[len(kernel) + axis] * op.strides[axis] - op.pads[axis][0]
    return np.broadcast_to(at, (*kernel, *field))


@converts("Col2Im")
def col2im(b: OnnxBuilder, x: Value, image_shape: Value, block_shape: Value, **window: Any) -> Value:
    """Each tap is added to its pixel. Those that fall in the padding go to a spare one."""
    check_rank(x, 3)
    image, kernel = tuple(b.ints(image_shape)), tuple(b.ints(block_shape))
    one_image, one_kernel = (b.full((1, 1, *shape), 0, x.dtype) for shape in (image, kernel))
    op = conv_op(one_image, one_kernel, **window)
    field, pixels = op.infer(one_image.type, one_kernel.type).shape[2:], math.prod(image)

    def targets() -> Array:
        at = [tap_positions(op, kernel, field, axis) for axis in range(len(image))]
        inside = np.all([(each >= 0) & (each < n) for each, n in zip(at, image, strict=True)], axis=0)
        return np.where(inside, np.ravel_multi_index(at, [n or 1 for n in image], mode="clip"), pixels)

    taps = b.table("taps", Type(INT64, (math.prod(kernel), math.prod(field))), targets)
    planes = x.shape[0], x.shape[1] // taps.shape[0]
    sums = b(
        ops.ScatterAdd(2), b.full((*planes, pixels + 1), 0, x.dtype), taps, b.reshape(x, planes + taps.shape)
    )
    return b.reshape(b.slice(sums, 2, range(pixels)), planes + image)
