"""Products with quantised weights, which are widened a panel at a time and multiplied while in the cache."""

import numpy as np

from ipusim.dtypes import FLOAT, UINT8, Array, short_name
from ipusim.kernels import _native
from ipusim.kernels.elementwise import reading_first
from ipusim.kernels.linear import Runs, bind_matmul
from ipusim.kernels.numerics import Launch, Numerics, Position
from ipusim.kernels.program import conversion

_PANEL_WEIGHTS = 2**15  # for one row of x, so that a panel stays in the second-level cache
_MOST_PANEL_WEIGHTS = 2**19  # BLAS packs x again for each panel, so more rows want larger ones


def bind_quantized_matmul(
    out: Array,
    x: Array,
    weights: list[Array],
    bits: int,
    backward: bool,
    numerics: Numerics,
    position: Position,
    runs: Runs | None = None,
) -> Launch:
    """`out[M, N] <- x[M, K] @ w.T`, or `out[M, K] <- x[M, N] @ w` if `backward`.

    The `weights` are w's codes [N, G, bytes], its scales [N, G] and perhaps its zero points.
    """
    if len(weights) < 3:
        weights = [*weights, np.broadcast_to(np.array(2 ** (bits - 1), UINT8), weights[1].shape)]
    axis, depth = int(backward), x.shape[1]
    extent = weights[0].shape[axis]
    width = out.shape[1] // extent  # the columns of the result for each index along that axis
    length = min(max(min(_PANEL_WEIGHTS * len(x), _MOST_PANEL_WEIGHTS) // (depth * width), 1), extent)
    readers = [conversion(each.dtype, to) for each, to in zip(weights, (UINT8, FLOAT, FLOAT), strict=True)]
    step = f"dequantize{bits}.{short_name(x.dtype)}"

    def bind_panels(x: Array, weights: list[Array], start: int, count: int, length: int) -> Launch:
        columns, (offset, strides) = length * width, position
        outs = _panels(out, 1, start * width, count, columns)
        panel = np.empty((depth, columns) if backward else (columns, depth), x.dtype)  # it is never touched
        first = Position(offset + start * width * strides[1], strides)
        product = bind_matmul(outs[0], x, panel if backward else panel.T, numerics, first, runs)
        stored = [_panels(each, axis, start, count, length) for each in weights]
        return _native.bind_panels(product, outs, columns * strides[1], panel, step, stored, readers)

    def bind(inputs: list[Array]) -> Launch:
        count, rest = divmod(extent, length)
        spans = [(0, count, length), *[(extent - rest, 1, rest)] * bool(rest)]
        return _native.in_turn(tuple(bind_panels(inputs[0], inputs[1:], *span) for span in spans))

    return reading_first(out, [x, *weights], bind)


def _panels(x: Array, axis: int, start: int, count: int, length: int) -> Array:
    """A view of `count` consecutive slices along an axis, by a new first one."""
    part = x[(slice(None),) * axis + (slice(start, start + count * length),)]
    return np.moveaxis(part.reshape(*x.shape[:axis], count, length, *x.shape[axis + 1 :]), axis, 0)
