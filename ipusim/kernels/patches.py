"""A window's input as a strided view of its patches. A convolution contracts that view; a pool reduces it."""

from typing import NamedTuple

from ipusim.dtypes import Array, DType, Shape
from ipusim.kernels import _native
from ipusim.kernels.program import conversion, filler
from ipusim.kernels.window import Window


class Patches(NamedTuple):
    """Strides in bytes: over `source`, or with a `padding` over the copy that it makes at each launch."""

    source: Array
    padding: _native.Padding | None
    leading: list[int]
    outputs: list[int]
    taps: list[int]


def patches(x: Array, field: Shape, window: Window, fill: float, padded_dtype: DType) -> Patches:
    """`field` is the output's spatial shape. Padding, if any is read, is `fill`."""
    lead = x.ndim - len(field)
    spans, starts, crop = [], [], [slice(None)] * lead
    for axis, outputs in enumerate(field):
        pad, gap = window.pads[axis], window.input_dilations[axis]
        span = max(
            0, (outputs - 1) * window.strides[axis] + (window.kernel[axis] - 1) * window.dilations[axis] + 1
        )
        first = max(0, -(pad // gap))  # element i lands at pad + i*gap, which must be in [0, span)
        spans.append(span)
        starts.append(pad + first * gap)
        crop.append(slice(first, max(first, -((pad - span) // gap))))
    x = x[tuple(crop)]

    padding, strides = None, list(x.strides)
    if list(x.shape[lead:]) != spans:
        shape, size = [*x.shape[:lead], *spans], padded_dtype.itemsize
        for axis in reversed(range(x.ndim)):
            strides[axis], size = size, size * shape[axis]
        interior = (
            sum(_times(strides[lead:], starts)),
            strides[:lead] + _times(strides[lead:], window.input_dilations),
        )
        programs = filler(fill, padded_dtype), conversion(x.dtype, padded_dtype)
        padding = _native.Padding(
            size // padded_dtype.itemsize, padded_dtype.itemsize, *programs, x, interior
        )
    spatial = strides[lead:]
    return Patches(
        x, padding, strides[:lead], _times(spatial, window.strides), _times(spatial, window.dilations)
    )


def _times(strides: list[int], factors: Shape | list[int]) -> list[int]:
    return [stride * factor for stride, factor in zip(strides, factors, strict=True)]
