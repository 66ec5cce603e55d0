"""Reads and writes at indices.

The translation to ONNX takes a scatter's mean for a replacement, and writes static slices by index.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ipusim import ops
from ipusim.dtypes import BOOL, INT64, is_float, resized
from ipusim.errors import Error
from ipusim.ir import Builder, Value
from ipusim.kernels.expr import integer_range
from ipusim.onnx_io.converters.indexing import first_along, gather_elements, repeated_axes
from ipusim.onnx_io.converters.scatters import scatter_at, scatter_elements
from ipusim.ops.rules import broadcast
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, translates
from ipusim.torch_io.rules.operands import Operand, as_value, with_an_axis

_REDUCTIONS = {None: "none", "add": "add", "multiply": "mul"}
_REDUCTIONS |= {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_OF_BOOLS = {"add": "max", "mul": "min"}


@translates(aten.gather)
def gather(b: TorchBuilder, x: Value, dim: int, index: Value, *, sparse_grad: bool) -> Value:
    return gather_elements(b, with_an_axis(b, x), with_an_axis(b, index), axis=dim)


@translates(aten.scatter)
def scatter(
    b: TorchBuilder, x: Value, dim: int, index: Value, source: Operand, *, reduce: str | None = None
) -> Value:
    """The source may be a number, or larger than the index."""
    if not index.type.size:
        return x
    x, index, source = with_an_axis(b, x), with_an_axis(b, index), as_value(b, source, x.dtype)
    if source.shape:
        source = b(ops.Slice(tuple(map(range, index.shape))), source)
    reduction = _reduction(x, reduce)
    return scatter_elements(b, x, index, b.broadcast(source, index.shape), axis=dim, reduction=reduction)


translates(aten.scatter_add)(partial(scatter, reduce="add"))


def _reduction(x: Value, reduce: str | None) -> str:
    name = _REDUCTIONS[reduce]
    return _OF_BOOLS.get(name, name) if x.dtype == BOOL else name


@translates(aten.scatter_reduce)
def scatter_reduce(
    b: TorchBuilder, x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool
) -> Value:
    if not index.type.size:
        return x
    x, index = with_an_axis(b, x), with_an_axis(b, index)
    start = x if include_self else scatter(b, x, dim, index, _neutral(x, reduce))
    y = scatter(b, start, dim, index, source, reduce=reduce)
    if reduce == "mean":
        counts = _counts(b, x, dim, index)
        counts = b(ops.Add(), counts, 1) if include_self else b(ops.Max(), counts, 1)
        if is_float(x.dtype):
            return b(ops.Div(), y, b.cast(counts, x.dtype))
        return b.apply("floor_divide", b.cast(y, INT64), b.cast(counts, INT64))
    if reduce in ("amax", "amin") and not include_self and is_float(x.dtype):
        rule = partial(_gradients_without_self, b.opset, dim)
        return b(ops.WithGradient("scatter_reduce", rule), y, x, index, source, y)
    return y


def _neutral(x: Value, reduce: str) -> float:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    extremes = (-math.inf, math.inf) if is_float(x.dtype) else (0, 1) if x.dtype == BOOL else None
    return (extremes or integer_range(x.dtype))[reduce == "amin"]


def _counts(b: TorchBuilder, x: Value, dim: int, index: Value) -> Value:
    """How many elements go to each place. A whole row is counted once."""
    rows = {i for i in repeated_axes(index) - {b.axis(dim, x)} if index.shape[i] == x.shape[i]}
    zeros = b.full([1 if i in rows else n for i, n in enumerate(x.shape)], 0, INT64)
    return scatter(b, zeros, dim, first_along(b, index, rows), 1, reduce="add")


def _gradients_without_self(
    opset: int, dim: int, outside: Builder, dy: Value, x: Value, index: Value, source: Value, y: Value
) -> list[Value | None]:
    """PyTorch counts the old element among the ties that share the gradient, and then drops its share."""
    b = TorchBuilder(**vars(outside), opset=opset)
    kept, old = with_an_axis(b, source), b.cast(x, dy.dtype)
    taken = b(ops.Equal(), b.cast(kept, y.dtype), gather_elements(b, y, index, axis=dim))
    ties = scatter(
        b, b.cast(b(ops.Equal(), old, b.cast(y, dy.dtype)), dy.dtype), dim, index, taken, reduce="add"
    )
    shares = gather_elements(b, b(ops.Div(), dy, ties), index, axis=dim)
    d_source = b.reshape(b(ops.Where(), taken, shares, 0), source.shape)
    return [b.cast(scatter(b, dy, dim, index, 0), x.dtype), None, b.cast(d_source, source.dtype), None]


@decomposes(aten.index_reduce)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Any:
    shape = [-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())]
    return x.scatter_reduce(
        dim, index.view(shape).expand_as(source), source, reduce, include_self=include_self
    )


@translates(aten.index_put, aten._unsafe_index_put)
def index_put(
    b: TorchBuilder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Any:
    given = {axis: index for axis, index in enumerate(indices) if index}
    if any(index.dtype.itemsize == 1 for index in given.values()):
        return NotImplemented  # a mask
    axes, shape = list(given), broadcast(*(index.shape for index in given.values()))
    if not math.prod(shape):
        return x
    order = [*axes, *(axis for axis in range(x.type.rank) if axis not in given)]
    rest = [x.shape[axis] for axis in order[len(axes) :]]
    # As in NumPy, the axes of the indices stand in place of adjacent ones, and otherwise come first.
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    full = (*rest[:place], *shape, *rest[place:])
    values = b.broadcast(b.reshape(as_value(b, values), values.shape[-len(full) :] if full else ()), full)
    after = place + len(shape)
    rows = b.transpose(values, [*range(place, after), *range(place), *range(after, len(full))])
    coordinates = [b(ops.CheckIndices(x.shape[axis]), index) for axis, index in given.items()]
    y = scatter_at(b, b.transpose(x, order), coordinates, rows, _reduction(x, "add" if accumulate else None))
    return b.transpose(y, map(order.index, range(x.type.rank)))


@decomposes(aten.index_put, aten._unsafe_index_put)
def put_by_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    """The values have an axis for the elements that the mask chooses, or are the same for all of them."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) > 1:
        raise Error("a mask beside other index tensors has a shape that depends on data; use torch.where")
    [(first, mask)] = given
    after = x.dim() - first - mask.dim()
    flat, chosen = (
        x.flatten(first, first + mask.dim() - 1) if mask.dim() else x.unsqueeze(first),
        mask.flatten(),
    )
    values = values.to(x.dtype)
    if values.dim() > after and (count := values.shape[-after - 1]) != 1:
        if not count:
            return x
        values = values.index_select(-after - 1, _ranks(chosen.bool()))
    new = torch.where(chosen.bool().view(-1, *[1] * after), flat + values if accumulate else values, flat)
    return new.view(x.shape)


@decomposes(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The translation lists the mask's elements, which has no static shape."""
    x, mask = torch.broadcast_tensors(x, mask)
    return (
        torch.where(mask, source.flatten()[_ranks(mask.flatten())].view(x.shape), x) if source.numel() else x
    )


def _ranks(mask: Tensor) -> Tensor:
    """For each element that is chosen, how many were before it."""
    return (mask.cumsum(0) - 1).clamp(min=0)


@decomposes(aten.index_fill)
def index_fill(x: Tensor, dim: int, index: Tensor, number: Tensor | float) -> Tensor:
    """The decomposition counts a repeated index twice in the number's gradient."""
    extent = x.shape[dim] if x.dim() else 1
    chosen = torch.zeros(extent, dtype=torch.bool).index_put(
        [index.flatten()], torch.ones((), dtype=torch.bool)
    )
    return x.masked_fill(chosen.view([extent if i == dim % x.dim() else 1 for i in range(x.dim())]), number)


@decomposes(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    """The decomposition reads an index without axes in Python."""
    return x.flatten()[index.flatten()].view(index.shape)


@translates(aten.slice_scatter)
def slice_scatter(
    b: TorchBuilder, x: Value, new: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    axis, new = b.axis(dim, x), as_value(b, new)
    if isinstance(start, Value) or isinstance(end, Value):
        raise Error(
            "the bounds of this slice depend on data; write at a tensor of positions, with index_copy_"
        )
    extent = x.shape[axis]
    if not (written := range(extent)[start:end:step]):
        return x
    first, last = written[0], written[-1]
    if len(written) > 1 and step > 1:  # each new element but the last leads a run of old ones
        runs = (*x.shape[:axis], len(written) - 1, -1, *x.shape[axis + 1 :])
        old = b.reshape(b.slice(x, axis, range(first, last)), [step if n < 0 else n for n in runs])
        heads = b.reshape(b.slice(new, axis, range(len(written) - 1)), [abs(n) for n in runs])
        woven = b(ops.Concat(axis + 1), heads, b.slice(old, axis + 1, range(1, step)))
        middle = [
            b.reshape(woven, resized(x.shape, axis, last - first)),
            b.slice(new, axis, range(len(written))[-1:]),
        ]
    else:
        middle = [new]
    before, after = (
        [b.slice(x, axis, kept)] if kept else [] for kept in (range(first), range(last + 1, extent))
    )
    parts = [*before, *middle, *after]
    return b(ops.Concat(axis), *parts) if len(parts) > 1 else new


@translates(aten.select_scatter)
def select_scatter(b: TorchBuilder, x: Value, new: Value, dim: int, index: int | Value) -> Any:
    axis = b.axis(dim, x)
    if isinstance(index, Value):
        return index_put(b, x, [*[None] * axis, index], new, False)
    index %= x.shape[axis]
    row = b.reshape(new, resized(x.shape, axis, 1))
    return slice_scatter(b, x, row, axis, index, index + 1, 1)
