"""Operators that rearrange elements, or pass them on."""

import torch
from torch import Tensor

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, keep_whole, translates
from ipusim.torch_io.rules.operands import as_value, axes_of, with_an_axis

keep_whole(aten.transpose.int, aten.t, aten.split, aten.unbind.int)


@translates(aten.view.default, aten.reshape, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
def reshape(b: TorchBuilder, x: Value, *arguments: object) -> Value:
    return b.reshape(x, b.result.shape)


@translates(aten.expand)
def expand(b: TorchBuilder, x: Value, size: object, *, implicit: bool) -> Value:
    return b.broadcast(x, b.result.shape)


@translates(aten.clone, aten.alias, aten.lift_fresh_copy, aten._to_copy)
def same(b: TorchBuilder, x: Value, **placement: object) -> Value:
    return x


@translates(aten.copy.default)
def copy(b: TorchBuilder, old: Value, new: Value, non_blocking: bool) -> Value:
    return b.broadcast(b.reshape(new, new.shape[max(new.type.rank - old.type.rank, 0) :]), old.shape)


@translates(aten.cat.default)
def cat(b: TorchBuilder, parts: list[Value], dim: int) -> Value:
    if not (filled := [b.cast(x, b.result.dtype) for x in parts if x.type.size]):
        return b.full(b.result.shape, 0, b.result.dtype)
    return b(ops.Concat(b.axis(dim, filled[0])), *filled)


@translates(aten.stack)
def stack(b: TorchBuilder, parts: list[Value], dim: int) -> Value:
    """The translation does not promote."""
    return b.stack([as_value(b, x) for x in parts], dim % b.result.rank)


@decomposes(aten.roll)
def roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    """The decomposition looks up each element."""
    if not dims or not x.dim():
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x


@translates(aten.permute)
def permute(b: TorchBuilder, x: Value, dims: list[int]) -> Value:
    return b.transpose(x, b.axes(dims, x.type.rank))


@translates(aten.flip)
def flip(b: TorchBuilder, x: Value, dims: list[int]) -> Value:
    for axis in axes_of(x, dims) if dims else ():
        x = b.slice(x, axis, range(x.shape[axis])[::-1])
    return x


@decomposes(aten.diagonal)
def diagonal(x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    """The translation multiplies by a mask, which spreads NaN."""
    flat, kept = _diagonal(x, offset, rows, columns)
    return flat[..., kept]


@decomposes(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, new: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    flat, kept = _diagonal(x, offset, rows, columns)
    y = flat.slice_scatter(new, -1, kept.start, kept.stop, kept.step)
    return y.view(*y.shape[:-1], x.shape[rows], x.shape[columns]).movedim((-2, -1), (rows, columns))


def _diagonal(x: Tensor, offset: int, rows: int, columns: int) -> tuple[Tensor, slice]:
    """A strided slice of the two axes joined."""
    height, width = x.shape[rows], x.shape[columns]
    start, length = max(offset, -offset * width), max(min(height + min(offset, 0), width - max(offset, 0)), 0)
    flat = x.movedim((rows, columns), (-2, -1)).flatten(-2)
    return flat, slice(start, start + length * (width + 1), width + 1)


@translates(aten.unfold, aten.unfold_copy)
def unfold(b: TorchBuilder, x: Value, dim: int, size: int, step: int) -> Value:
    """Slices, by window or by place in the window. The decomposition would look up each element."""
    x = with_an_axis(b, x)
    axis = b.axis(dim, x)
    starts = range(0, x.shape[axis] - size + 1, step)
    if size == step:
        tiles = b.slice(x, axis, range(len(starts) * size))
        windows = b.reshape(tiles, (*x.shape[:axis], len(starts), size, *x.shape[axis + 1 :]))
    elif size < len(starts):
        windows = b.stack(
            [b.slice(x, axis, range(i, starts[-1] + i + 1, step)) for i in range(size)], axis + 1
        )
    else:
        windows = b.stack([b.slice(x, axis, range(start, start + size)) for start in starts], axis)
    return b.move_axis(windows, axis + 1, -1)


@decomposes(aten.unfold_backward)
def unfold_backward(windows: Tensor, shape: list[int], dim: int, size: int, step: int) -> Tensor:
    """Functionalisation writes through `unfold` with this, which drops what no window covers."""
    raise Error("a write through unfold is not supported; write to the tensor itself")


@translates(aten.view.dtype)
def bitcast(b: TorchBuilder, x: Value, dtype: object) -> Value:
    return x if x.type == b.result else b(ops.Bitcast(b.result.dtype), x)
