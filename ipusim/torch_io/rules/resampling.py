"""`interpolate` and `grid_sample`: the filters of ONNX's converters, at PyTorch's coordinates.

The translation ignores scale factors that do not give a whole size, and the decompositions look up every
corner of every pixel, where views along one axis at a time will do.
"""

from functools import partial
from typing import Any

import numpy as np

from ipusim.dtypes import DOUBLE, FLOAT, Array, is_float
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.converters.indexing import take
from ipusim.onnx_io.converters.resize import Axis, Filter, blended, cubic, linear
from ipusim.onnx_io.converters.sampling import sampled
from ipusim.torch_io.registry import TorchBuilder, aten, translates

# Up to this height and width together, PyTorch's kernel ignores a factor that keeps or doubles an extent.
_SMALL_IMAGE = 128


def _steps(b: TorchBuilder, x: Value, factors: tuple[Any, ...]) -> list[tuple[int, int, int, float]]:
    """For each axis, shrinking ones first: its number, extent and new size, and the input for each result.

    One overload has a list of factors, and the other an argument for each.
    """
    given = factors[0] if isinstance(factors[0], list | tuple) else (factors * 3)[: x.type.rank - 2]
    axes = zip(range(2, x.type.rank), x.shape[2:], b.result.shape[2:], given, strict=True)
    steps = [(axis, n, size, 1 / factor if factor else n / size) for axis, n, size, factor in axes]
    return sorted(steps, key=lambda each: -each[3])


def nearest(shift: float, b: TorchBuilder, x: Value, size: object, *factors: Any) -> Value:
    is_small_image = not shift and x.type.rank == 4 and sum(b.result.shape[2:]) <= _SMALL_IMAGE
    for axis, extent, count, step in _steps(b, x, factors):
        step = extent / count if is_small_image and count in (extent, 2 * extent) else step
        sources = ((np.arange(count) + shift) * FLOAT.type(step)).astype(FLOAT)
        x = take(b, x, axis, np.minimum(np.floor(sources), extent - 1))
    return x


def filtered(blend: Filter, b: TorchBuilder, x: Value, size: object, corners: bool, *factors: Any) -> Value:
    if not is_float(x.dtype):
        raise Error(f"interpolating {x.dtype} is not supported, but for the nearest; cast it to float first")
    real: Any = np.float64 if x.dtype == DOUBLE else np.float32
    for axis, extent, count, step in _steps(b, x, factors):
        if corners:
            step = (extent - 1) / (count - 1) if count > 1 else 0
        if count == extent and (step == 1 or blend.radius == 1 or blend.antialias):
            continue
        shift = 0 if corners and not blend.antialias else 0.5
        sources = (np.arange(count, dtype=real) + shift) * step - shift
        x = blended(b, x, axis, *blend.taps(Axis(extent, count, 1 / (step or 1)), sources))
    return x


def _lanczos(distance: Array) -> Array:
    return np.asarray(np.sinc(distance) * np.sinc(distance / 3) * (distance < 3))


_FILTERS = {
    (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d): (1, linear, False),
    (aten.upsample_bicubic2d,): (2, partial(cubic, a=-0.75), False),
    (aten._upsample_bilinear2d_aa,): (1, linear, True),
    (aten._upsample_bicubic2d_aa,): (2, partial(cubic, a=-0.5), True),
    (aten._upsample_lanczos2d_aa,): (3, _lanczos, True),
}
for _operators, (_radius, _weight, _antialias) in _FILTERS.items():
    translates(*_operators)(partial(filtered, Filter(_radius, _weight, _antialias, _antialias)))  # type: ignore[arg-type]
for _rank in (1, 2, 3):
    translates(getattr(aten, f"upsample_nearest{_rank}d"))(partial(nearest, 0))
    translates(getattr(aten, f"_upsample_nearest_exact{_rank}d"))(partial(nearest, 0.5))


@translates(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(b: TorchBuilder, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    """ONNX brings each tap into the image. PyTorch brings the point, so ties and slopes differ."""
    kind, beyond = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]

    def place(extent: int, share: Any) -> Any:
        span, first = extent - corners, 0 if corners else -0.5
        at = (share + 1) * (span / 2) + first
        if kind == "cubic" or beyond == "zeros":
            return at
        if beyond == "reflection" and span:
            within = abs(at - first) % (2 * span)
            at = np.minimum(within, 2 * span - within) + first
        return np.where(at <= 0, 0, np.where(at >= extent - 1, extent - 1, at))

    shares = (b.widened(b.pick(grid, grid.type.rank - 1, axis)) for axis in range(grid.shape[-1])[::-1])
    places = [b.map(partial(place, n), share) for n, share in zip(x.shape[2:], shares, strict=True)]
    return sampled(b, x, places, kind, beyond, corners)
