"""Read an image between its pixels, at coordinates that the model computes."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT64, Array, is_float
from ipusim.errors import Error
from ipusim.ir import Op, Type, Value
from ipusim.onnx_io.converters import windows
from ipusim.onnx_io.converters.indexing import gather_at
from ipusim.onnx_io.converters.resize import cubic
from ipusim.onnx_io.registry import OnnxBuilder, check_choice, check_rank, check_shape, converts

_TAPS = {"nearest": range(1), "linear": range(2), "cubic": range(-1, 3)}
_ADD = ops.Add()


def _taps(
    b: OnnxBuilder, at: Value, extent: int, mode: str, padding: str, corners: bool
) -> list[tuple[Value, Value]]:
    """Along one axis, the index and the weight of each pixel that takes part."""

    def index(pixel: Any) -> Any:
        if padding == "reflection":
            period = max(2 * extent - 2 * corners, 1)
            pixel = np.minimum(pixel % period, period - (not corners) - pixel % period)
        return np.where(np.isnan(pixel), 0, np.clip(pixel, 0, extent - 1)).astype(INT64)

    def weight(offset: int, pixel: Any, at: Any) -> Any:
        distance = pixel - at if offset > 0 else at - pixel  # `abs` would have no slope at a pixel's centre
        share = cubic(distance, -0.75) if mode == "cubic" else 1 - distance * (mode == "linear")
        return np.where((pixel >= 0) & (pixel < extent), share, 0) if padding == "zeros" else share

    base = b.apply("rint" if mode == "nearest" else "floor", at)
    pixels = {offset: b(ops.Add(), base, offset) for offset in _TAPS[mode]}
    return [(b.map(index, pixel), b.map(partial(weight, n), pixel, at)) for n, pixel in pixels.items()]


def _sample(
    b: OnnxBuilder, x: Value, images: Value, taps: Sequence[Sequence[tuple[Value, Value]]], combine: Op = _ADD
) -> Value:
    """Of x [N, C, ...]: the channels, as the last axis, at each point of the images that are named."""
    if not is_float(x.dtype) or 0 in x.shape[2:]:
        raise Error(f"cannot sample {x.type}, which is empty or not floating-point")
    table, terms = b.move_axis(x, 1, -1), []
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner, strict=True)
        share = b.cast(reduce(partial(b, ops.Mul()), weights), x.dtype)
        terms.append(
            b(ops.Mul(), gather_at(b, table, [images, *indices]), b.reshape(share, (*share.shape, 1)))
        )
    return reduce(partial(b, combine), terms)


@converts("GridSample")
def grid_sample(
    b: OnnxBuilder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    check_choice("mode", mode := mode.removeprefix("bi"), _TAPS)
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    check_rank(x, 3, 4, 5)
    rank = x.type.rank - 2
    check_rank(grid, rank + 2)
    check_shape(grid, (x.shape[0], *grid.shape[1:-1], rank))
    places = []
    for axis, extent in enumerate(x.shape[2:]):
        share = b.widened(b.pick(grid, rank + 1, rank - 1 - axis))  # from -1 to 1, the last axis first
        places.append(b(ops.Add(), b(ops.Mul(), share, (extent - bool(align_corners)) / 2), (extent - 1) / 2))
    return sampled(b, x, places, mode, padding_mode, bool(align_corners))


def sampled(
    b: OnnxBuilder, x: Value, places: Sequence[Value], mode: str, padding: str, corners: bool
) -> Value:
    """There is a place for each spatial axis of x. They count in pixels, and are [N, ...]."""
    taps = [_taps(b, at, n, mode, padding, corners) for at, n in zip(places, x.shape[2:], strict=True)]
    return b.move_axis(_sample(b, x, b.positions(places[0].shape, 0), taps), -1, 1)


@converts("AffineGrid")
def affine_grid(b: OnnxBuilder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """Not by its definition in `onnx`, which squeezes away a batch of one."""
    if len(sizes := b.ints(size)) not in (4, 5) or min(sizes) < 0:
        raise Error(f"its size must be [N, C, H, W] or [N, C, D, H, W], not {sizes}")
    batch, _, *field = sizes
    rank = len(field)
    check_shape(theta, (batch, rank, rank + 1))
    columns = b.reshape(theta, (batch, *[1] * rank, rank, rank + 1))
    grid = b.pick(columns, rank + 2, rank)
    for axis, extent in enumerate(field):  # theta takes the last axis first
        along = Type(theta.dtype, (extent, *[1] * (rank - axis)))
        centres = b.table("centres", along, partial(_pixel_centres, extent, bool(align_corners)))
        grid = b(ops.Add(), grid, b(ops.Mul(), b.pick(columns, rank + 2, rank - 1 - axis), centres))
    return grid


def _pixel_centres(extent: int, corners: bool) -> Array:
    """Where the image spans -1 to 1. A lone pixel is both corners, and onnxruntime takes the last."""
    return np.linspace(1, -1, extent)[::-1] * (1 if corners else 1 - 1 / max(extent, 1))


@converts("RoiAlign")
def roi_align(
    b: OnnxBuilder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    transform = coordinate_transformation_mode or ("half_pixel" if b.opset >= 16 else "output_half_pixel")
    check_choice("coordinate transformation", transform, ("half_pixel", "output_half_pixel"))
    check_choice("mode", mode, ("avg", "max"))
    check_rank(x, 4)
    check_shape(rois, (count := batch_indices.type.size, 4))
    if min(sampling_ratio, output_height, output_width) < 1:
        raise Error("its sizes must be positive. With sampling_ratio=0, each box would decide a shape")
    shape = count, output_height, sampling_ratio, output_width, sampling_ratio
    boxes = b.map(lambda v: v * spatial_scale - 0.5 * (transform == "half_pixel"), b.widened(rois))
    taps = []
    for axis, extent in enumerate(x.shape[2:]):
        low, high = (b.reshape(b.pick(boxes, 1, i - axis), (count, 1, 1, 1, 1)) for i in (1, 3))
        side = b(ops.Sub(), high, low)
        side = side if transform == "half_pixel" else b(ops.Max(), side, 1)
        points = shape[1 + 2 * axis] * sampling_ratio
        along = (1, *(n if (i - 1) // 2 == axis else 1 for i, n in enumerate(shape) if i))
        steps = b.reshape(b.cast(b.positions((points,), 0), boxes.dtype), along)
        at = b(ops.Add(), low, b(ops.Mul(), b(ops.Add(), steps, 0.5), b(ops.Div(), side, points)))
        near = b.map(partial(_is_near, extent), at)
        nearest = _taps(b, _clipped(b, at, extent), extent, "linear", "border", False)
        taps.append([(index, b(ops.Where(), near, weight, 0)) for index, weight in nearest])
    images = b.reshape(b(ops.CheckIndices(x.shape[0]), batch_indices), (count, 1, 1, 1, 1))
    samples = _sample(b, x, images, taps, _ADD if mode == "avg" else ops.Max())
    pooled = b((ops.ReduceMean if mode == "avg" else ops.ReduceMax)((2, 4)), samples)
    return b.move_axis(b.reshape(pooled, (count, output_height, output_width, x.shape[1])), -1, 1)


def _is_near(extent: int, at: Any) -> Any:
    return (at >= -1) & (at <= extent)


def _clipped(b: OnnxBuilder, at: Value, extent: int) -> Value:
    return b.map(lambda at: np.clip(at, 0, extent - 1), at)


@converts("MaxRoiPool")
def max_roi_pool(
    b: OnnxBuilder, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    """Each box takes a copy of its image, and each bin masks what lies outside it. An empty bin gives 0."""
    check_rank(x, 4)
    check_shape(rois, (count := rois.type.size // 5, 5))
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise Error(f"it cannot pool to {list(pooled_shape)}")
    y = b(ops.Gather(0), x, b.cast(b.pick(rois, 1, 0), INT64))
    corners = b.map(lambda v: np.sign(v) * np.floor(abs(v * spatial_scale) + 0.5), b.widened(rois))
    for axis, bins in enumerate(pooled_shape):  # each turn pools axis 2 and puts it last
        shape = count, x.shape[1], y.shape[3], bins, y.shape[2]
        low, high = (b.reshape(b.pick(corners, 1, i - axis), (count, 1, 1, 1, 1)) for i in (2, 4))
        places = (b.cast(b.positions(shape, i), corners.dtype) for i in (3, 4))
        inside = b.map(partial(_is_in_bin, bins), low, high, *places)
        lines = b.reshape(b.move_axis(y, 2, -1), (*shape[:3], 1, shape[4]))
        y = b.pick(b(ops.ReduceMax((4,)), b(ops.Where(), inside, lines, -math.inf)), 4, 0)
    return b(ops.Where(), b(ops.Equal(), y, -math.inf), 0, y)


def _is_in_bin(bins: int, low: Any, high: Any, bin: Any, pixel: Any) -> Any:
    width = np.maximum(high - low + 1, 1) / bins
    return (pixel >= low + np.floor(bin * width)) & (pixel < low + np.ceil((bin + 1) * width))


@converts("DeformConv")
def deformable_conv(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    offset_group: int = 1,
    **window: Any,
) -> Value:
    """Each tap is sampled into a channel of its own, and a convolution of one point sums them."""
    op = windows.conv_op(x, w, **window)
    batch, _, *field = op.infer(x.type, w.type).shape
    kernel, rank, count = w.shape[2:], len(field), math.prod(w.shape[2:])
    if offset_group < 1 or x.shape[1] % offset_group:
        raise Error(f"the channels of {x.type} do not make {offset_group} groups")
    check_shape(offset, (batch, offset_group * count * rank, *field))
    shape = (batch * offset_group, count, *field)
    offset, taps = b.widened(b.reshape(offset, (*shape[:2], rank, *field))), []
    for axis, extent in enumerate(x.shape[2:]):
        regular = b.table(
            "taps", Type(offset.dtype, shape[1:]), partial(windows.tap_positions, op, kernel, field, axis)
        )
        taps.append(
            _taps(b, b(ops.Add(), b.pick(offset, 2, axis), regular), extent, "linear", "zeros", False)
        )
    groups = b.reshape(x, (shape[0], x.shape[1] // offset_group, *x.shape[2:]))
    samples = _sample(b, groups, b.positions(shape, 0), taps)
    samples = b(ops.Mul(), samples, b.reshape(mask, (*shape, 1))) if mask else samples
    columns = b.reshape(b.move_axis(samples, -1, 1), (batch, x.shape[1] * count, *field))
    w = b.reshape(w, (w.shape[0], w.shape[1] * count, *[1] * rank))
    return windows.conv(b, columns, w, bias, group=op.groups)
