"""Losses, the gradients that have ops of their own, and what crosses replicas."""

from typing import Any

import numpy as np

from ipusim import ops, tile, tilelib
from ipusim.dtypes import FLOAT
from ipusim.ir import Node
from ipusim.ops.loss import FUSED_LOSS_EPSILON, LabelledOp, gradient_floor, loss_floor
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Tensor
from ipusim.tilelib import loss
from ipusim.tilelib.pool_grad import pool_grad
from ipusim.tilelib.seed import next_seed


@opx(ops.Nll)
def nll(g: Lowering, node: Node, op: ops.Nll, p: Tensor, labels: Tensor) -> Tensor:
    prepared, summed = _labels(g, op, p, labels), op.reduction is not ops.Reduction.NONE
    if op.logits:
        return loss.nll_of_logits(g, p, loss.exponentials(g, p), prepared, summed)

    def logarithm(picked: Any) -> Any:
        return picked if op.log_probability else np.log(np.maximum(picked, loss_floor(p.dtype)))

    return loss.nll(g, p, prepared, logarithm, dtype=p.dtype, summed=summed)


@opx(ops.NllGrad)
def nll_grad(g: Lowering, node: Node, op: ops.NllGrad, p: Tensor, labels: Tensor, dloss: Tensor) -> Tensor:
    floor = None if op.log_probability or op.logits else gradient_floor(p.dtype)
    return loss.nll_grad(g, p, _labels(g, op, p, labels), dloss, floor)


@opx(ops.SoftmaxGradDirect)
def softmax_grad_direct(
    g: Lowering, node: Node, op: LabelledOp, p: Tensor, labels: Tensor, dloss: Tensor
) -> Tensor:
    if op.logits:
        return loss.logits_grad(g, loss.exponentials(g, p), _labels(g, op, p, labels), dloss)
    return loss.softmax_grad_direct(g, p, _labels(g, op, p, labels), dloss)


@opx(ops.NlllWithSoftmaxGradDirect)
def nlll_with_softmax_grad_direct(
    g: Lowering, node: Node, op: LabelledOp, p: Tensor, labels: Tensor, dloss: Tensor
) -> tuple[Tensor, Tensor]:
    prepared, summed = _labels(g, op, p, labels), op.reduction is not ops.Reduction.NONE
    if op.logits:
        softmax = loss.exponentials(g, p)
        return loss.nll_of_logits(g, p, softmax, prepared, summed), loss.logits_grad(
            g, softmax, prepared, dloss
        )
    value = loss.nll(g, p, prepared, lambda p: np.log(p + FUSED_LOSS_EPSILON), dtype=p.dtype, summed=summed)
    return value, loss.softmax_grad_direct(g, p, prepared, dloss)


def _labels(g: Lowering, op: LabelledOp, p: Tensor, labels: Tensor) -> loss.Labels:
    return loss.prepare_labels(g, p, labels, op.ignore_index, op.reduction is ops.Reduction.MEAN)


@opx(ops.SoftmaxGrad)
def softmax_grad(g: Lowering, node: Node, op: ops.SoftmaxGrad, p: Tensor, dp: Tensor) -> Tensor:
    return loss.softmax_grad(g, p, dp, op.axis)


@opx(ops.LogSoftmaxGrad)
def log_softmax_grad(g: Lowering, node: Node, op: ops.LogSoftmaxGrad, x: Tensor, dy: Tensor) -> Tensor:
    p, total = tilelib.softmax(g, x, op.axis, node.name), tilelib.reduce(g, dy, [op.axis], name=node.name)
    tilelib.map_in_place(g, lambda p, dy, total: dy - p * total, p, dy, total, name=node.name)
    return p


@opx(ops.MaxPoolGrad)
def max_pool_grad(g: Lowering, node: Node, op: ops.MaxPoolGrad, x: Tensor, dy: Tensor) -> Tensor:
    return pool_grad(g, dy, op.pool.window(), x.shape, x)


@opx(ops.AveragePoolGrad)
def average_pool_grad(g: Lowering, node: Node, op: ops.AveragePoolGrad, dy: Tensor) -> Tensor:
    return pool_grad(g, dy, op.pool.window(), op.shape)


@opx(ops.SquaredNorm)
def squared_norm(g: Lowering, node: Node, op: ops.SquaredNorm, x: Tensor) -> Tensor:
    return tilelib.reduce(g, x, range(x.rank), "square_add", dtype=FLOAT, name=node.name).reshape(())


@opx(ops.ReplicatedAllReduce)
def all_reduce(g: Lowering, node: Node, op: ops.ReplicatedAllReduce, x: Tensor) -> Tensor:
    if node.overwrites is None or not x.is_writable:
        x = tilelib.copy(g, x, node.name, "the all-reduce must leave its operand as it was")
    g.append(tile.AllReduce(x, "mean" if op.mean else "add"))
    return x


@opx(ops.NextRandomSeed)
def next_random_seed(g: Lowering, node: Node, op: ops.NextRandomSeed, count: Tensor) -> tuple[Tensor, Tensor]:
    return count, next_seed(g, count, op.seed)
