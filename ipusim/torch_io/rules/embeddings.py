"""Embeddings. The translation drops the arguments that concern the gradient, and loops over bags."""

import math

import numpy as np
import torch
from torch import Tensor

from ipusim import ops
from ipusim.dtypes import FLOAT
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.converters.indexing import gather
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, translates
from ipusim.torch_io.rules.operands import with_slope

_SUM, _MEAN, _MAX = range(3)


@translates(aten.embedding.default)
def embedding(
    b: TorchBuilder, table: Value, indices: Value, padding: int, by_frequency: bool, sparse: bool
) -> Value:
    """`sparse` says only how PyTorch stores the gradient."""
    rows, column = gather(b, table, indices), b.reshape(indices, (*indices.shape, 1))
    if by_frequency:
        zeros, ones = b.full((table.shape[0], 1), 0, FLOAT), b.full(column.shape, 1, FLOAT)
        uses = gather(b, b(ops.ScatterAdd(0), zeros, indices, ones), indices)
        rows = with_slope(b, rows, lambda d, rows, uses: d / uses, rows, uses)
    if padding >= 0:
        rows = with_slope(b, rows, lambda d, rows, index: np.where(index == padding, 0, d), rows, column)
    return rows


@decomposes(aten.embedding_renorm)
def renormalized(table: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    rows = aten.embedding(table, indices.flatten())
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    shrunk = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return table.index_put([indices.flatten()], shrunk)


@decomposes(aten.embedding_bag)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int | None = None,
) -> list[Tensor | None]:
    """Padding, and whatever lies past the last offset, goes to a spare bag."""
    if by_frequency:
        raise Error("scale_grad_by_freq is not supported for bags; use nn.Embedding, and pool its rows")
    count, rows = len(offsets) - has_last_offset, aten.embedding(table, indices)
    starts = torch.zeros(len(indices) + 1, dtype=torch.int32)
    bags = starts.index_add(0, offsets, torch.ones_like(offsets, dtype=torch.int32)).cumsum(0)[:-1] - 1
    if padding is not None:
        bags = torch.where(indices == padding % len(table), count, bags)
    if mode == _MAX:
        pooled = _largest_in_bags(rows, bags, count + 1)
    else:
        rows = rows if weights is None else rows * weights.unsqueeze(1)
        pooled = rows.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, rows)
    if mode == _MEAN:
        sizes = torch.zeros(count + 1).index_add(0, bags, torch.ones(len(bags)))
        pooled = pooled / sizes.clamp(min=1).unsqueeze(1)
    return [pooled[:count], None, None, None]


def _largest_in_bags(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """The first of equals gets the gradient, and an empty bag gives zeros."""
    (length, width), spread = rows.shape, bags.unsqueeze(1).expand_as(rows)
    largest = rows.new_full((count, width), -math.inf).scatter_reduce(0, spread, rows.detach(), "amax")
    places = torch.where(rows < largest[bags], length, torch.arange(length).unsqueeze(1))
    first = torch.full((count, width), length).scatter_reduce(0, spread, places, "amin")
    return torch.cat([rows, rows.new_zeros(1, width)]).gather(0, first)
