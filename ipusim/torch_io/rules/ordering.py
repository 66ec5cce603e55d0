"""Sorting, and what is read off a sorted tensor."""

from typing import Any

import torch
from torch import Tensor

from ipusim.dtypes import BOOL, INT64
from ipusim.ir import Value
from ipusim.onnx_io.converters import indexing
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, translates
from ipusim.torch_io.rules.operands import with_an_axis


@translates(aten.topk)
def top_k(b: TorchBuilder, x: Value, k: int, dim: int, largest: bool, is_sorted: bool) -> list[Value]:
    """The translation needs an axis, and numbers."""
    keys = b.cast(x, INT64) if x.dtype == BOOL else x
    return indexing.top_k(b, with_an_axis(b, keys), k, axis=dim, largest=largest)


@translates(aten.sort.default, aten.sort.stable)
def sort(b: TorchBuilder, x: Value, dim: int, descending: bool, *, stable: bool | None = None) -> list[Value]:
    """Ours is always stable."""
    return top_k(b, x, (x.shape or (1,))[dim], dim, descending, True)


@decomposes(aten.kthvalue)
def kth_value(x: Tensor, k: int, dim: int, keepdim: bool) -> Any:
    return [y.narrow(dim, k - 1, 1) for y in torch.atleast_1d(x).topk(k, dim, largest=False)]


@decomposes(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The lower one, or the first NaN."""
    x = torch.atleast_1d(x)
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    rank = torch.where(numbers < x.shape[dim], numbers, (numbers - 1) // 2)
    return [y.gather(dim, rank) for y in x.sort(dim=dim, stable=True)]


@decomposes(aten.median.default)
def median_of_all(x: Tensor) -> Tensor:
    """Its gradient goes in equal parts to the elements that equal it."""
    y = x.flatten().median(0).values if x.numel() else x.sum() / 0
    return (
        torch.where((x == y) | y.isnan(), x, -torch.inf).amax() if x.is_floating_point() and x.numel() else y
    )


@decomposes(aten.searchsorted)
def search(
    bounds: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Tensor:
    """By bisection. Sorting puts NaN last."""
    x = x if isinstance(x, Tensor) else torch.full((), x, dtype=torch.result_type(bounds, x))
    bounds, count = bounds if sorter is None else bounds.gather(-1, sorter), bounds.shape[-1]
    found = torch.zeros(x.shape, dtype=torch.int64)
    for level in reversed(range(count.bit_length())):
        further = (found + 2**level).clamp(max=count)
        bound = bounds.take(further - 1) if bounds.dim() == 1 else bounds.gather(-1, further - 1)
        is_beyond = bound > x if right or side == "right" else bound >= x
        found = torch.where(is_beyond | (bound.isnan() & ~x.isnan()), found, further)
    return found


@decomposes(aten.bucketize)
def bucketize(x: Tensor | float, bounds: Tensor, **options: bool) -> Any:
    """The decomposition reads a tensor without axes in Python."""
    return aten.searchsorted(bounds, x, **options)


@decomposes(aten.repeat_interleave.Tensor)
def repeated_positions(counts: Tensor, *, output_size: int) -> Tensor:
    """The translation finds its length in the data."""
    return torch.searchsorted(counts.cumsum(0), torch.arange(output_size), right=True)
