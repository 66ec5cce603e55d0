"""Losses, and the gradients that have ops of their own."""

from typing import Any

import numpy as np

from ipusim import ops, tilelib
from ipusim.dtypes import FLOAT, DType
from ipusim.ir import Node
from ipusim.ops.loss import FUSED_LOSS_EPSILON, LabelledOp, gradient_floor, loss_floor
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Tensor
from ipusim.tilelib import loss
from ipusim.tilelib.labels import read_at_labels
from ipusim.tilelib.normalize import log_softmax_grad, normalize_grad, softmax_grad
from ipusim.tilelib.pool_grad import pool_grad
from ipusim.tilelib.seed import next_seed


@opx(ops.Nll)
def nll(g: Lowering, node: Node, op: ops.Nll, p: Tensor, labels: Tensor) -> Tensor:
    prepared = prepared_labels(g, op, labels, p.dtype)
    if op.logits:
        _, sums = loss.softmax_terms(g, p, prepared, in_place=False)
        return loss.nll_of_logits(g, sums, prepared, op.is_summed)

    def logarithm(picked: Any) -> Any:
        return picked if op.log_probability else np.log(np.maximum(picked, loss_floor(p.dtype)))

    picked = read_at_labels(g, p, prepared.wanted)
    return loss.nll(g, prepared, logarithm, picked, dtype=p.dtype, summed=op.is_summed)


@opx(ops.NllGrad)
def nll_grad(g: Lowering, node: Node, op: ops.NllGrad, p: Tensor, labels: Tensor, dloss: Tensor) -> Tensor:
    floor = None if op.log_probability or op.logits else gradient_floor(p.dtype)
    return loss.nll_grad(g, p, prepared_labels(g, op, labels, p.dtype), dloss, floor, node.overwrites == 0)


@opx(ops.SoftmaxGradDirect, ops.NlllWithSoftmaxGradDirect)
def softmax_grad_direct(
    g: Lowering, node: Node, op: LabelledOp, p: Tensor, labels: Tensor, dloss: Tensor
) -> list[Tensor]:
    prepared, in_place = prepared_labels(g, op, labels, p.dtype), node.overwrites == 0
    if op.logits:
        powers, sums = loss.softmax_terms(g, p, prepared, in_place)
        gradient = loss.logits_grad(g, powers, sums, prepared, dloss)
    else:
        picked = read_at_labels(g, p, prepared.wanted)
        gradient = loss.softmax_grad_direct(g, p, picked, prepared, dloss, in_place)
    if isinstance(op, ops.SoftmaxGradDirect):
        return [gradient]
    if op.logits:
        return [gradient, loss.nll_of_logits(g, sums, prepared, op.is_summed)]
    return [gradient, loss.nll(g, prepared, _fused_logarithm, picked, dtype=p.dtype, summed=op.is_summed)]


def _fused_logarithm(picked: Any) -> Any:
    return np.log(picked + FUSED_LOSS_EPSILON)


def prepared_labels(g: Lowering, op: LabelledOp, labels: Tensor, dtype: DType) -> loss.Labels:
    return loss.prepare_labels(g, labels, dtype, op.ignore_index, op.reduction is ops.Reduction.MEAN)


@opx(ops.SoftmaxGrad)
def softmax_gradient(g: Lowering, node: Node, op: ops.SoftmaxGrad, p: Tensor, dp: Tensor) -> Tensor:
    return softmax_grad(g, dp, p, op.axis, node.name, in_place=node.overwrites == 1)


@opx(ops.LogSoftmaxGrad)
def log_softmax_gradient(g: Lowering, node: Node, op: ops.LogSoftmaxGrad, x: Tensor, dy: Tensor) -> Tensor:
    return log_softmax_grad(g, dy, x, op.axis, node.name)


@opx(ops.NormalizationGrad)
def normalization_gradient(
    g: Lowering, node: Node, op: ops.NormalizationGrad, *operands: Tensor
) -> list[Tensor]:
    dy, x, scale, mean, inverse_std = operands
    return normalize_grad(
        g,
        dy,
        x,
        scale,
        (mean, inverse_std),
        op.axes,
        op.affine,
        centred=op.centred,
        replicas=op.replicas,
        wanted=op.wanted,
        name=node.name,
    )


@opx(ops.MaxPoolGrad)
def max_pool_grad(g: Lowering, node: Node, op: ops.MaxPoolGrad, x: Tensor, dy: Tensor) -> Tensor:
    return pool_grad(g, dy, op.pool.window(), x.shape, x)


@opx(ops.AveragePoolGrad)
def average_pool_grad(g: Lowering, node: Node, op: ops.AveragePoolGrad, dy: Tensor) -> Tensor:
    return pool_grad(g, dy, op.pool.window(), op.shape)


@opx(ops.SquaredNorm)
def squared_norm(g: Lowering, node: Node, op: ops.SquaredNorm, x: Tensor) -> Tensor:
    return tilelib.reduce(g, x, range(x.rank), "square_add", dtype=FLOAT, name=node.name).reshape(())


@opx(ops.NextRandomSeed)
def next_random_seed(g: Lowering, node: Node, op: ops.NextRandomSeed, count: Tensor) -> tuple[Tensor, Tensor]:
    return count, next_seed(g, count, op.seed)
