"""Losses and distances."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipusim import ops
from ipusim.dtypes import is_float
from ipusim.ir import Value
from ipusim.kernels.activations import widen
from ipusim.onnx_io.converters import losses
from ipusim.ops.rules import normal_range
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, translates
from ipusim.torch_io.rules.operands import with_slope

_REDUCTIONS = ops.Reduction.NONE, ops.Reduction.MEAN, ops.Reduction.SUM  # by PyTorch's numbers


@translates(aten.nll_loss, aten.nll_loss_nd, aten.nll_loss_forward, aten.nll_loss2d, aten.nll_loss2d_forward)
def nll(
    b: TorchBuilder, logs: Value, labels: Value, weights: Value | None, reduction: int, ignored: int
) -> Value:
    """The decomposition breaks up the IPU's routine."""
    if logs.type.rank == 1:
        logs, labels = b.reshape(logs, (1, *logs.shape)), b.reshape(labels, (1,))
    how = _REDUCTIONS[reduction].value.lower()
    return losses.negative_log_likelihood(b, logs, labels, weights, ignore_index=ignored, reduction=how)


@translates(aten.cross_entropy_loss)
def cross_entropy(
    b: TorchBuilder,
    x: Value,
    labels: Value,
    weights: Value | None,
    reduction: int,
    ignored: int,
    smooth: float,
) -> Any:
    if smooth or is_float(labels.dtype):
        return NotImplemented
    return nll(b, b(ops.LogSoftmax(min(x.type.rank - 1, 1)), x), labels, weights, reduction, ignored)


@translates(aten.binary_cross_entropy)
def binary_cross_entropy(
    b: TorchBuilder, p: Value, target: Value, weights: Value | None, reduction: int
) -> Value:
    """The decomposition's gradient is NaN where p is 0 or 1. PyTorch's is bounded, as is the loss."""

    def loss(p: Any, target: Any) -> Any:
        # In half, the IPU makes NaN of an infinity.
        of_no, of_yes = np.where(p == 1, -100, np.log1p(-p)), np.where(p == 0, -100, np.log(p))
        return (target - 1) * of_no - target * np.maximum(of_yes, -100)

    def slope(d: Any, p: Any, target: Any) -> Any:
        steep = widen(d * (p - target)) / np.maximum(widen(p * (1 - p)), 1e-12)
        return np.clip(steep, -(largest := normal_range(d.dtype)[1]), largest).astype(d.dtype)

    p, target = b.widened(p), b.widened(b.reshape(target, p.shape))
    through_p = with_slope(b, b.full(p.shape, 0, p.dtype), slope, p, target)
    terms = b(ops.Add(), b.map(loss, b(ops.Detach(), p), target), through_p)
    terms = b(ops.Mul(), terms, b.cast(weights, terms.dtype)) if weights else terms
    return losses.total(b, terms, _REDUCTIONS[reduction])


def multi_margin(
    x: Tensor, labels: Tensor, power: int, margin: float, weights: Tensor | None, reduction: int
) -> Tensor:
    """The decomposition has a slope where a margin is just met."""
    rows, column = torch.atleast_2d(x), labels.reshape(-1, 1)
    shortfalls = (margin - rows.gather(1, column) + rows).relu() ** power
    terms = torch.where(torch.arange(rows.shape[1]) == column, 0, shortfalls)
    terms = terms if weights is None else terms * weights[column]
    return _reduced(terms.mean(1).reshape(labels.shape), reduction)


@decomposes(aten.multilabel_margin_loss)
def multilabel_margin(x: Tensor, labels: Tensor, reduction: int) -> Tensor:
    """The decomposition counts the labels after the first -1, where the list ends."""
    rows, labels = torch.atleast_2d(x, labels)
    is_listed = ((labels < 0).cumsum(1) == 0).unsqueeze(2)
    is_label = (is_listed & (labels.unsqueeze(2) == torch.arange(rows.shape[1]))).any(1, keepdim=True)
    shortfalls = (1 - rows.gather(1, labels.relu()).unsqueeze(2) + rows.unsqueeze(1)).relu()
    terms = torch.where(is_listed & ~is_label, shortfalls, 0)
    return _reduced(terms.sum(1).mean(1).reshape(x.shape[:-1]), reduction)


@decomposes(aten.cosine_similarity)
def cosine_similarity(x: Tensor, y: Tensor, dim: int, eps: float) -> Tensor:
    """PyTorch raises a small norm to `eps` unseen by autograd, which a trace of it forgets."""

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return torch.div(x, norm.detach().clamp(min=eps) + (norm - norm.detach()))

    x, y = (each.to(torch.result_type(x, y)) for each in torch.broadcast_tensors(x, y))
    return torch.sum(unit(x) * unit(y), dim)


def _reduced(terms: Tensor, reduction: int) -> Tensor:
    return (terms, terms.mean(), terms.sum())[reduction]
