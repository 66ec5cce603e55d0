"""Reductions and running totals.

The translation to ONNX applies `dtype` too late or not at all, and fails on tensors without axes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipusim import ops
from ipusim.dtypes import BOOL
from ipusim.ir import Op, Value
from ipusim.onnx_io.converters import cumulative
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, translates
from ipusim.torch_io.rules.operands import Dims, as_value, axes_of, with_an_axis, with_slope

Kind = Callable[[tuple[int, ...]], Op]

_PLAIN: dict[Kind, tuple[Any, ...]] = {
    ops.ReduceSum: (aten.sum,),
    ops.ReduceMean: (aten.mean,),
    ops.ReduceProd: (aten.prod,),
    ops.ReduceMax: (aten.amax, aten.max.default),
    ops.ReduceMin: (aten.amin, aten.min.default),
}
_OF_BOOLS: dict[Kind, Kind] = {ops.ReduceSum: ops.ReduceMax, ops.ReduceProd: ops.ReduceMin}


def _reduce(
    kind: Kind, b: TorchBuilder, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Value:
    """The result's type says what `keepdim` and `dtype` do."""
    kind = _OF_BOOLS.get(kind, kind) if b.result.dtype == BOOL else kind
    return b(kind(axes_of(x, dim)), as_value(b, x))


for _kind, _operators in _PLAIN.items():
    translates(*_operators)(partial(_reduce, _kind))


@translates(aten.any)
def any_(b: TorchBuilder, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """Here an empty list of dims means none."""
    return b(ops.ReduceMax(() if dim in ([], ()) else axes_of(x, dim)), b.cast(x, BOOL))


def _extreme(kind: Kind, b: TorchBuilder, x: Value, dim: int | None, keepdim: bool) -> tuple[Value, Value]:
    """The first of several that tie, or the first NaN, gets the whole gradient. ONNX's ties share it."""
    x = b.reshape(x, (x.type.size,)) if dim is None else with_an_axis(b, x)
    axis = b.axis(dim or 0, x)
    best, positions, last = b(kind((axis,)), x), b.positions(x.shape, axis), x.shape[axis] - 1
    candidates = b.map(lambda x, best, i: np.where((x == best) | (x != x), i, last), x, best, positions)
    first = b(ops.ReduceMin((axis,)), candidates)
    return with_slope(b, best, lambda d, x, i, first: np.where(i == first, d, 0), x, positions, first), first


translates(aten.max.dim)(partial(_extreme, ops.ReduceMax))
translates(aten.min.dim)(partial(_extreme, ops.ReduceMin))
translates(aten.argmax)(lambda *arguments: _extreme(ops.ReduceMax, *arguments)[1])
translates(aten.argmin)(lambda *arguments: _extreme(ops.ReduceMin, *arguments)[1])


@translates(aten.var.correction)
def variance(b: TorchBuilder, x: Value, dim: Dims, *, correction: float | None, keepdim: bool) -> Value:
    """The decomposition leads back here."""
    axes, x = axes_of(x, dim), b.widened(x)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = count - (1 if correction is None else correction)
    biased = b(ops.ReduceMean(axes), b(ops.Square(), b(ops.Sub(), x, b(ops.ReduceMean(axes), x))))
    return b(ops.Mul(), biased, count / freedom if freedom > 0 else math.inf)


@translates(aten.std.correction)
def deviation(b: TorchBuilder, x: Value, dim: Dims, **options: Any) -> Value:
    """The decomposition is infinitely steep at 0, where PyTorch has no slope."""
    return b(ops.Sqrt(), variance(b, x, dim, **options))


@decomposes(aten.std_mean.correction)
def deviation_and_mean(x: Tensor, dim: Any, *, correction: float | None, keepdim: bool) -> Any:
    return torch.std(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@decomposes(aten.var_mean.correction)
def variance_and_mean(x: Tensor, dim: Any, *, correction: float | None, keepdim: bool) -> Any:
    return torch.var(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@translates(aten.linalg_vector_norm)
def norm(b: TorchBuilder, x: Value, p: float, dim: Dims, keepdim: bool, *, dtype: object) -> Value:
    """PyTorch gives no slope to a norm of 0, nor to an element that is 0. Its decomposition gives NaN."""
    axes, x = axes_of(x, dim), b.widened(as_value(b, x))
    if p == 0:
        return b(ops.ReduceSum(axes), b.map(lambda x: (x != 0).astype(x.dtype), x))
    if p == 2:
        return b(ops.Sqrt(), b(ops.ReduceSum(axes), b(ops.Square(), x)))
    sizes = b(ops.Abs(), x)
    if p == 1 or math.isinf(p):
        return b((ops.ReduceSum if p == 1 else ops.ReduceMax if p > 0 else ops.ReduceMin)(axes), sizes)

    def slope(d: Any, x: Any, y: Any) -> Any:
        return np.where((x == 0) | (y == 0), 0, d * np.sign(x) * (abs(x) / y) ** (p - 1))

    y = b(ops.Pow(), b(ops.ReduceSum(axes), b(ops.Pow(), sizes, p)), 1 / p)
    return with_slope(b, y, slope, x, y)


def _running(
    total: Callable[..., Value], b: TorchBuilder, x: Value, dim: int, *, dtype: object = None
) -> Value:
    """Their decompositions take memory in the square of the length."""
    return total(b, with_an_axis(b, as_value(b, x)), dim)


translates(aten.cumsum)(partial(_running, cumulative.running_sum))
translates(aten.cumprod)(partial(_running, cumulative.running_product))
translates(aten.logcumsumexp)(partial(_running, cumulative.running_log_sum_exp))


def _running_extreme(is_better: Any, b: TorchBuilder, x: Value, dim: int) -> tuple[Value, Value]:
    """The last of several that tie, and NaN beats all."""
    x = with_an_axis(b, x)
    axis = b.axis(dim, x)
    extent, at = x.shape[axis], b.broadcast(b.positions(x.shape, axis), x.shape)
    for level in range((extent - 1).bit_length()):
        cuts = range(2**level), range(extent - 2**level)
        earlier = [b(ops.Concat(axis), *(b.slice(y, axis, cut) for cut in cuts)) for y in (x, at)]
        stays = b.map(lambda own, other: is_better(own, other) | (own != own), x, earlier[0])
        x, at = (b(ops.Where(), stays, *pair) for pair in zip((x, at), earlier, strict=True))
    return x, at


translates(aten.cummax)(partial(_running_extreme, np.greater_equal))
translates(aten.cummin)(partial(_running_extreme, np.less_equal))
