"""Pooling. The translation ignores `divisor_override`, and has no adaptive pools."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipusim import ops
from ipusim.dtypes import INT64, Array
from ipusim.ir import Value
from ipusim.onnx_io.converters import pools
from ipusim.onnx_io.converters.reductions import arg_max
from ipusim.onnx_io.converters.resize import blended
from ipusim.onnx_io.converters.windows import geometry
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, translates
from ipusim.torch_io.rules.layers import per_axis


def _batched(b: TorchBuilder, x: Value, rank: int) -> Value:
    return b.reshape(x, (1,) * (rank + 2 - x.type.rank) + x.shape)


def _window(rank: int, kernel: Any, strides: Any, pads: Any, dilations: Any, ceil: bool) -> dict[str, Any]:
    given = {"kernel_shape": kernel, "strides": strides or kernel, "dilations": dilations}
    window = {name: per_axis(numbers, rank) for name, numbers in given.items()}
    return window | {"pads": per_axis(pads, rank) * 2, "ceil_mode": ceil}


def max_pool(rank: int, b: TorchBuilder, x: Value, *window: Any) -> list[Value]:
    """ONNX's indices count through all the planes, and PyTorch's within each."""
    y, *indices = pools.max_pool(b, _batched(b, x, rank), **_window(rank, *window))
    return [y, *(b.map(lambda index: index % math.prod(x.shape[-rank:]), each) for each in indices)]


def average_pool(
    rank: int,
    b: TorchBuilder,
    x: Value,
    kernel: Any,
    strides: Any,
    pads: Any,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Value:
    x, window = _batched(b, x, rank), _window(rank, kernel, strides, pads, 1, ceil)
    if divisor is None:
        return pools.average_pool(b, x, count_include_pad=counts_padding, **window)
    op = ops.AveragePool(tuple(window["kernel_shape"]), *geometry(pools.pool_axes(x, **window)[1]))
    return b(ops.Mul(), b(op, x), math.prod(op.kernel) / divisor)


def adaptive_average_pool(rank: int, b: TorchBuilder, x: Value, size: object) -> Value:
    field, sizes = x.shape[-rank:], b.result.shape[-rank:]
    if max(sizes) == 1:
        return b(ops.ReduceMean(tuple(range(x.type.rank))[-rank:]), x)
    if kernel := _even_kernel(field, sizes):
        return average_pool(rank, b, x, kernel, kernel, 0, False, True)
    for axis, (extent, count) in enumerate(zip(field, sizes, strict=True), x.type.rank - rank):
        taps = _adaptive_taps(extent, count).T
        is_new = np.diff(taps, axis=0, prepend=-1) > 0
        x = blended(b, x, axis, taps, is_new / is_new.sum(axis=0))
    return x


def adaptive_max_pool(rank: int, b: TorchBuilder, x: Value, size: object) -> list[Value]:
    field, sizes = x.shape[-rank:], b.result.shape[-rank:]
    if kernel := _even_kernel(field, sizes):
        return max_pool(rank, b, x, kernel, kernel, 0, 1, False)
    taps = map(_adaptive_taps, field, sizes)
    return _largest(b, x, [b.constant(each[None], INT64) for each in taps])


def fractional_max_pool(
    rank: int, b: TorchBuilder, x: Value, kernel: Any, size: object, draws: Value
) -> list[Value]:
    """Each plane has a draw for each axis. Those of two axes come last axis first."""

    def tap(last: int, count: int, draw: Any, window: Any, offset: Any) -> Any:
        step = last / max(count - 1, 1)
        start = (np.floor((window.astype(draw.dtype) + draw) * step) - np.floor(draw * step)).astype(INT64)
        return np.where(window == count - 1, last, start) + offset

    draws, taps = b.reshape(draws, (math.prod(x.shape[:-rank]), rank, 1, 1)), []
    for axis, width in enumerate(per_axis(kernel, rank)):
        extent, count = x.shape[axis - rank], b.result.shape[axis - rank]
        draw = b.pick(draws, 1, 1 - axis if rank == 2 else axis)
        places = (b.positions((count, width), each) for each in (0, 1))
        taps.append(b.map(partial(tap, extent - width, count), draw, *places))
    return _largest(b, x, taps)


def _even_kernel(field: Sequence[int], sizes: Sequence[int]) -> list[int] | None:
    kernel, left_over = np.divmod(field, sizes)
    return None if left_over.any() else list(map(int, kernel))


def _adaptive_taps(extent: int, count: int) -> Array:
    """[windows, taps]. A window that is shorter than the others repeats its last element."""
    windows = np.arange(count)[:, None]
    first, last = windows * extent // count, ((windows + 1) * extent - 1) // count
    return np.asarray(np.minimum(first + np.arange((last - first).max() + 1), last))


def _largest(b: TorchBuilder, x: Value, taps: Sequence[Value]) -> list[Value]:
    """The first maximum of each window, and its index. An axis has taps as [planes or 1, windows, taps]."""
    rank, terms = len(taps), []
    for axis, each in enumerate(taps):
        spread = (n if other == axis else 1 for n in each.shape[1:] for other in range(rank))
        stride = math.prod(x.shape[-rank:][axis + 1 :])
        terms.append(b(ops.Mul(), b.reshape(each, (each.shape[0], *spread)), stride))
    places, planes = reduce(partial(b, ops.Add()), terms), math.prod(x.shape[:-rank])
    places = b.reshape(
        b.broadcast(places, (planes, *places.shape[1:])), (planes, math.prod(places.shape[1:]))
    )
    seen = b(ops.GatherInRows(), b.reshape(x, (planes, x.type.size // planes)), places)
    rows = (*b.result.shape, math.prod(each.shape[2] for each in taps))
    seen, places = b.reshape(seen, rows), b.reshape(places, rows)
    best = arg_max(b, seen, axis=-1)
    return [b(ops.GatherInRows(), each, best) for each in (seen, places)]


_RULES: dict[str, Callable[..., Any]] = {
    "max_pool{}d": max_pool,
    "max_pool{}d_with_indices": max_pool,
    "avg_pool{}d": average_pool,
    "adaptive_avg_pool{}d": adaptive_average_pool,
    "_adaptive_avg_pool{}d": adaptive_average_pool,
    "adaptive_max_pool{}d": adaptive_max_pool,
    "fractional_max_pool{}d": fractional_max_pool,
}
for _name, _rule in _RULES.items():
    for _rank in (1, 2, 3):
        if hasattr(aten, _name.format(_rank)):  # some have no form for one axis
            translates(getattr(aten, _name.format(_rank)))(partial(_rule, _rank))


@decomposes(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(x: Tensor, indices: Tensor, size: Sequence[int], *window: object) -> Tensor:
    """The decomposition lets an index out of range spill into the next plane."""
    first = -len(size)
    planes = torch.zeros(*x.shape[:first], math.prod(size), dtype=x.dtype)
    return planes.scatter(-1, indices.flatten(first), x.flatten(first)).reshape(*x.shape[:first], *size)
