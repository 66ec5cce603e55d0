"""The geometry that convolution and pooling share: which inputs a block of outputs sees."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ipusim.dtypes import Array, Ints, Shape
from ipusim.errors import Error
from ipusim.kernels.window import Window
from ipusim.tile.boxes import Span
from ipusim.tile.tensor import Tensor

PerAxis: TypeAlias = int | Sequence[int]  # one number serves every spatial axis
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | Literal["same", "valid"]


def window_over(
    x: Tensor, kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis, spread: PerAxis = 1
) -> tuple[Window, Shape]:
    """The window, and the spatial shape of its outputs. `spread` dilates x [N, C, ...] itself."""
    if not 1 <= (axes := x.rank - 2) <= 3:
        raise Error(f"a window needs a tensor [batch, channels, 1 to 3 spatial axes], not {x}")
    given = {"kernel": kernel, "stride": stride, "dilation": dilation, "input_dilation": spread}
    taps, strides, dilations, spreads = (_whole(name, each, axes, 1) for name, each in given.items())
    spans = [(size - 1) * step for size, step in zip(taps, dilations, strict=True)]
    pads = _pads(padding, spans)
    field = tuple(
        ((extent - 1) * spreads[axis] + sum(pads[axis]) - spans[axis]) // strides[axis] + 1
        for axis, extent in enumerate(x.shape[2:])
    )
    if min(field) < 0:
        raise Error(f"a window of {list(taps)} is larger than {x} with its padding")
    return Window(taps, strides, dilations, tuple(low for low, _ in pads), spreads), field


def _pads(padding: Padding, spans: Sequence[int]) -> list[Shape]:
    """Before and after each axis."""
    if not isinstance(padding, str):
        if len(sides := _each(padding, len(spans))) == len(spans):
            return [_whole("padding of an axis", each, 2) for each in sides]
    elif padding in ("same", "valid"):
        return [(span // 2, span - span // 2) if padding == "same" else (0, 0) for span in spans]
    raise Error(
        f'the padding must be "same", "valid", a number, or a number or a pair for each of {len(spans)} axes,'
        f" not {padding!r}"
    )


def _whole(name: str, given: PerAxis, count: int, least: float = -np.inf) -> Shape:
    numbers = _each(given, count)
    if len(numbers) != count or not all(isinstance(n, int | np.integer) and n >= least for n in numbers):
        kind = "positive whole number" if least > 0 else "whole number"
        raise Error(f"the {name} must be a {kind}, or {count} of them, not {given!r}")
    return tuple(map(int, numbers))


def _each(given: object, count: int) -> list[Any]:
    return list(given) if isinstance(given, Sequence | np.ndarray) else [given] * count


def input_span(window: Window, axis: int, extent: int, outputs: Span, taps: Span) -> tuple[Array, Array]:
    stride, dilation, pad = window.strides[axis], window.dilations[axis], window.pads[axis]
    first = outputs[0] * stride + taps[0] * dilation - pad
    last = (outputs[1] - 1) * stride + (taps[1] - 1) * dilation - pad
    spread = window.input_dilations[axis]
    low = np.clip(-(-first // spread), 0, extent)
    return low, np.clip(last // spread + 1, low, extent)


def local_window(window: Window, kernel: Shape, output: Shape, tap: Shape, input: Shape) -> Window:
    """The window between blocks that start at this output, this tap and this input."""
    return replace(window, kernel=kernel, pads=tuple(local_pads(window, output, tap, input).tolist()))


def local_pads(window: Window, output: ArrayLike, tap: ArrayLike, input: ArrayLike) -> Ints:
    """Of one such window, or of one for each row of the corners."""
    before = np.multiply(output, window.strides) + np.multiply(tap, window.dilations)
    return np.asarray(window.pads + np.multiply(input, window.input_dilations) - before, np.int64)
