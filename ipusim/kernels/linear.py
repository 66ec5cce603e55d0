"""Matmul, convolution, pooling and scatter-add."""

import math
from functools import lru_cache
from typing import NamedTuple

from ipusim.dtypes import DOUBLE, FLOAT, HALF, INT32, INT64, LARGEST_HALF, Array, DType, describe, is_float
from ipusim.errors import Error, unknown
from ipusim.kernels import _native
from ipusim.kernels.elementwise import reading_first
from ipusim.kernels.expr import apply, cast, placeholder
from ipusim.kernels.numerics import Launch, Numerics, Position
from ipusim.kernels.patches import patches
from ipusim.kernels.program import compile_program, conversion, filler, lane
from ipusim.kernels.reduce import accumulator, identity, reducer
from ipusim.kernels.window import Window

_POOLS = {"max": "maximum", "sum": "add"}
_HALF_OVERFLOWS = {"nan": math.nan, "inf": math.inf, "saturate": LARGEST_HALF}


class Runs(NamedTuple):
    """A running sum is rounded to half after each run of products. Only the last may be stochastic."""

    length: int
    period: int  # after so many products a run ends, however short it is


def bind_matmul(
    out: Array,
    a: Array,
    b: Array,
    numerics: Numerics,
    position: Position | None = None,
    runs: Runs | None = None,
) -> Launch:
    """`out[..., M, N] <- a[..., M, K] @ b[..., K, N]`, rounded once or in `runs`. Batch axes of 1 broadcast.

    No widened copy of the weights is kept: widening a block into the cache costs about what reading twice
    the bytes from memory would.
    """
    if not (
        2 <= out.ndim == a.ndim == b.ndim
        and (a.shape[-2], a.shape[-1], b.shape[-1]) == (out.shape[-2], b.shape[-2], out.shape[-1])
        and all(
            i in (1, n) and j in (1, n) for i, j, n in zip(a.shape, b.shape, out.shape[:-2], strict=False)
        )
    ):
        raise _mismatch("matmul", out, a, b)
    multiplier = _multiplier(_partials(out, a, b, runs), a.dtype, b.dtype, out.dtype, numerics, runs)

    def bind(inputs: list[Array]) -> Launch:
        left, right = inputs
        (*left_batch, row, left_depth), (*right_batch, right_depth, column) = _strides(left), _strides(right)
        views = [(left, [*left_batch, row, 0, left_depth]), (right, [*right_batch, 0, column, right_depth])]
        return _native.bind_contraction(multiplier, out, position, a.shape[-1:], views, None)

    return reading_first(out, [a, b], bind)


def bind_conv(
    out: Array,
    x: Array,
    w: Array,
    window: Window,
    numerics: Numerics,
    position: Position | None = None,
    runs: Runs | None = None,
) -> Launch:
    """`out[N, G, Co, *field]` from `x[N, G, Ci, *field]` and `w[G, Co, Ci, *kernel]`.

    It is rounded once or in `runs`, which go through the channels of one tap before those of the next.
    """
    if not (
        out.ndim == x.ndim == 3 + len(window.kernel)
        and out.shape[:2] == x.shape[:2]
        and w.shape == (*out.shape[1:3], x.shape[2], *window.kernel)
    ):
        raise _mismatch("convolution", out, x, w)
    partials, field = _partials(out, x, w, runs), out.shape[3:]

    def terms(channel: int, *taps: int) -> list[int]:
        return [*taps, channel] if runs else [channel, *taps]

    def bind(inputs: list[Array]) -> Launch:
        image, weights = inputs
        view = patches(image, field, window, 0, partials)
        multiplier = _multiplier(
            partials, w.dtype, partials if view.padding else x.dtype, out.dtype, numerics, runs
        )
        batch, group, channel = view.leading
        views = [
            (weights, [0, *weights.strides[:2], *[0] * len(field), *terms(*weights.strides[2:])]),
            (view.source, [batch, group, 0, *view.outputs, *terms(channel, *view.taps)]),
        ]
        return _native.bind_contraction(multiplier, out, position, terms(*w.shape[2:]), views, view.padding)

    return reading_first(out, [x, w], bind)


def bind_pool(
    kind: str,
    out: Array,
    x: Array,
    window: Window,
    numerics: Numerics,
    position: Position | None = None,
    scale: float = 1.0,
) -> Launch:
    """`scale` times the `max` or `sum` of each window of `x[N, C, *field]`. Padding takes no part."""
    if kind not in _POOLS:
        raise unknown("kind of pool", kind, _POOLS)
    if not (out.ndim == x.ndim == 2 + len(window.kernel) and out.shape[:2] == x.shape[:2]):
        raise _mismatch("pool", out, x)
    op = _POOLS[kind]

    def bind(inputs: list[Array]) -> Launch:
        view = patches(inputs[0], out.shape[2:], window, identity(op, x.dtype), accumulator(op, x.dtype))
        recipe = reducer(op, x.dtype, out.dtype, numerics, scale, widened=view.padding is not None)
        views = [(view.source, [*view.leading, *view.outputs, *view.taps])]
        return _native.bind_reduction(recipe, out, position, window.kernel, views, view.padding)

    return reading_first(out, [x], bind)


def bind_scatter_add(table: Array, indices: Array, updates: Array, numerics: Numerics) -> Launch:
    """`table[:, indices[i]] += updates[:, i]` for each i in turn. A row outside the table is skipped."""
    if indices.dtype not in (INT32, INT64):
        raise Error(f"the indices of a scatter-add are int32 or int64, not {indices.dtype}")
    if (
        table.ndim != 3
        or indices.ndim != 1
        or updates.shape != (table.shape[0], len(indices), table.shape[2])
    ):
        raise _mismatch("scatter-add", table, indices, updates)
    program = _sum(table.dtype, updates.dtype, numerics)
    return reading_first(table, [indices, updates], lambda xs: _native.bind_scatter(program, table, *xs))


def _partials(out: Array, a: Array, b: Array, runs: Runs | None) -> DType:
    """The dtype in which products are summed."""
    if runs and (
        min(runs) < 1 or out.dtype != HALF or max(a.itemsize, b.itemsize) > 2 or not is_float(a.dtype)
    ):
        raise Error(f"{runs} cannot round the products of {a.dtype} and {b.dtype} to {out.dtype}")
    if not is_float(a.dtype) and not is_float(b.dtype):
        return INT64
    return DOUBLE if DOUBLE in (out.dtype, a.dtype, b.dtype) else FLOAT


@lru_cache(maxsize=256)
def _multiplier(
    partials: DType, left: DType, right: DType, out: DType, numerics: Numerics, runs: Runs | None
) -> _native.Multiplier:
    finish = compile_program(cast(placeholder(0, partials), out), numerics, (True,))
    widen = conversion(left, partials), conversion(right, partials)
    summing = filler(0, partials), _sum(partials, partials, numerics), finish
    return _native.Multiplier(partials, *widen, *summing, *runs or (0, 0), _HALF_OVERFLOWS[numerics.overflow])


@lru_cache(maxsize=256)
def _sum(total: DType, part: DType, numerics: Numerics) -> _native.Program:
    terms = [cast(placeholder(number, dtype), lane(total)) for number, dtype in enumerate((total, part))]
    return compile_program(cast(apply("add", *terms), total), numerics, (True, True))


def _strides(x: Array) -> list[int]:
    return [0 if extent == 1 else stride for extent, stride in zip(x.shape, x.strides, strict=True)]


def _mismatch(kernel: str, out: Array, *inputs: Array) -> Error:
    operands = " and ".join(describe(x.dtype, x.shape) for x in inputs)
    return Error(f"a {kernel} of {operands} does not give {describe(out.dtype, out.shape)}")
