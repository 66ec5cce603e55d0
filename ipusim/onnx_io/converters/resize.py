"""Resize, one axis at a time. Each tap of the filter is a view if the scale is whole, and else a look-up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ipusim import ops
from ipusim.dtypes import FLOAT, Array, is_float
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.converters.indexing import take
from ipusim.onnx_io.limits import check_table
from ipusim.onnx_io.registry import OnnxBuilder, Operand, check_choice, converts

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MOST_SEPARATE_TAPS = 4  # more are fetched together, and reduced


class Axis(NamedTuple):
    extent: int
    size: int  # of the result
    scale: float
    start: float = 0.0  # of the crop, as a share of the extent
    end: float = 1.0

    def sources(self, transform: str) -> Array:
        """Where each result lies in the input. In float32, so that ties fall as in onnxruntime."""
        at: NDArray[np.float32] = np.arange(self.size, dtype=np.float32)
        scale, last = self.scale, self.extent - 1
        match transform:
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "align_corners" | "pytorch_half_pixel" if self.size == 1:
                return at
            case "align_corners":
                return at * last / (self.size - 1)
            case "tf_crop_and_resize" if self.size == 1:
                return at + (self.start + self.end) * last / 2
            case "tf_crop_and_resize":
                return self.start * last + at * (self.end - self.start) * last / (self.size - 1)
            case "half_pixel_symmetric":
                return (at + 0.5) / scale - 0.5 + (self.extent - self.size / self.scale) / 2
        return (at + 0.5) / scale - 0.5


def linear(distance: Array) -> Array:
    return 1 - distance


def cubic(distance: Array, a: float) -> Array:
    """Keys' kernel, for distances of up to 2. Traced values do as well as arrays."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return np.where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


@dataclass(frozen=True)
class Filter:
    radius: int
    weight: Callable[[Array], Array]  # of a distance of up to the radius
    antialias: bool
    exclude_outside: bool

    def taps(self, axis: Axis, sources: Array) -> tuple[Array, Array]:
        """Indices and weights, as [taps, results]."""
        stretch = max(1, 1 / axis.scale) if self.antialias else 1
        check_table(2 * self.radius * stretch * axis.size)
        reach = math.ceil(self.radius * stretch)
        indices = np.floor(sources).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self.weight(np.minimum(abs(indices - sources) / stretch, self.radius))
        if self.exclude_outside:
            weights *= (indices >= 0) & (indices < axis.extent)
        totals = weights.sum(axis=0)
        return indices.clip(0, axis.extent - 1), weights / np.where(totals == 0, 1, totals)


@converts("Resize", since=11)
def resize(
    b: OnnxBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Operand | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    check_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    check_choice("coordinate transformation", transform := coordinate_transformation_mode, _TRANSFORMS)
    along = b.axes(axes or range(x.type.rank), x.type.rank)
    plans = _plans(b, [x.shape[axis] for axis in along], scales, sizes, keep_aspect_ratio_policy)
    if crops := transform == "tf_crop_and_resize":
        if (bounds := b.array(roi or [])).size != 2 * len(along) or not np.isfinite(bounds).all():
            raise Error(f"a crop needs a start and an end for each of {len(along)} axes")
        ends = bounds.reshape(2, -1).T.tolist()
        plans = [plan._replace(start=start, end=end) for plan, (start, end) in zip(plans, ends, strict=True)]

    y = x if mode == "nearest" or is_float(x.dtype) else b.cast(x, FLOAT)
    radius, weight = (1, linear) if mode == "linear" else (2, partial(cubic, a=cubic_coeff_a))
    blend = Filter(radius, weight, bool(antialias), bool(exclude_outside))
    outside = []
    for axis, plan in sorted(zip(along, plans, strict=True), key=lambda each: each[1].scale):
        if (plan.size, plan.scale, plan.start, plan.end) == (plan.extent, 1, 0, 1):
            continue
        sources, trailing = plan.sources(transform), [1] * (x.type.rank - 1 - axis)
        if crops and (beyond := (sources < 0) | (sources > plan.extent - 1)).any():
            outside.append(b.constant(beyond.reshape(-1, *trailing)))
            sources = sources.clip(0, plan.extent - 1)
        if mode == "nearest" or not plan.size:
            y = take(b, y, axis, _ROUNDINGS[nearest_mode](sources).clip(0, plan.extent - 1))
        else:
            y = blended(b, y, axis, *blend.taps(plan, sources))
    for mask in outside:
        y = b(ops.Where(), mask, b.cast(b.constant(extrapolation_value, FLOAT), y.dtype), y)
    if y.dtype == x.dtype or x.dtype.kind == "b":
        return b.cast(y, x.dtype)
    return b.map(
        lambda y: np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype), y
    )


def _plans(
    b: OnnxBuilder, extents: list[int], scales: Operand | None, sizes: Value | None, policy: str
) -> list[Axis]:
    check_choice("aspect ratio policy", policy, ("stretch", "not_larger", "not_smaller"))
    by_size = sizes is not None and sizes.type.size > 0
    given = b.array(sizes if sizes and by_size else [] if scales is None else scales).ravel()
    if len(given) != len(extents) or not (np.isfinite(given) & (given >= 0 if by_size else given > 0)).all():
        raise Error(
            f"it needs a positive scale or a size for each of {len(extents)} axes, not {given.tolist()}"
        )
    if by_size:
        ratios = np.where(given == extents, 1, given / np.maximum(extents, 1))
        if policy != "stretch":
            ratios[:] = ratios.min() if policy == "not_larger" else ratios.max()
            given = np.floor(ratios * extents + 0.5)
    else:
        with np.errstate(over="ignore"):
            ratios, given = given, np.floor(given.astype(FLOAT) * np.array(extents, FLOAT))
    check_table(given.max(initial=0).item())
    if any(size and not extent for size, extent in zip(given, extents, strict=True)):
        raise Error("an empty axis cannot be resized")
    return list(map(Axis, extents, map(int, given), map(float, ratios)))


def blended(b: OnnxBuilder, x: Value, axis: int, indices: Array, weights: Array) -> Value:
    used = weights.any(axis=1) if weights.any() else [0]
    indices, weights = indices[used], weights[used]
    weights = weights.reshape(*weights.shape, *[1] * (x.type.rank - 1 - axis))
    if len(indices) > _MOST_SEPARATE_TAPS:
        products = b(ops.Mul(), take(b, x, axis, indices), b.constant(weights, x.dtype, "weights"))
        return b.pick(b(ops.ReduceSum((axis,)), products), axis, 0)
    taps = zip(indices, weights, strict=True)
    terms = (b(ops.Mul(), take(b, x, axis, at), b.constant(share, x.dtype, "weights")) for at, share in taps)
    return reduce(partial(b, ops.Add()), terms)


@converts("Upsample")
@converts("Resize", since=10)
def upsample(
    b: OnnxBuilder,
    x: Value,
    scales: Operand | None = None,
    *,
    mode: str = "nearest",
    height_scale: float = 1.0,  # these two are the scales of opset 6
    width_scale: float = 1.0,
) -> Value:
    """These opsets leave the coordinates open, so they are onnxruntime's.

    It rounds up along an axis that shrinks, and copies a tensor whose shape stays the same.
    """
    factors = b.array([1.0, 1.0, height_scale, width_scale] if scales is None else scales)
    resized = partial(resize, b, coordinate_transformation_mode="asymmetric")
    if mode == "nearest":
        shrunk = resized(x, scales=np.minimum(factors, 1).tolist(), nearest_mode="ceil")
        y = resized(shrunk, scales=np.maximum(factors, 1).tolist(), nearest_mode="floor")
    else:
        y = resized(x, scales=factors.tolist(), mode="linear" if mode == "bilinear" else mode)
    return x if y.shape == x.shape else y
