"""Losses over classes."""

import numpy as np

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.registry import OnnxBuilder, check_choice, check_shape, converts

_REDUCTIONS = {each.value.lower(): each for each in ops.Reduction}


def total(b: OnnxBuilder, x: Value, reduction: ops.Reduction = ops.Reduction.SUM) -> Value:
    if reduction is ops.Reduction.NONE:
        return x
    op = ops.ReduceMean if reduction is ops.Reduction.MEAN else ops.ReduceSum
    return b.reshape(b(op(tuple(range(x.type.rank))), x), ())


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    b: OnnxBuilder,
    logs: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    check_choice("reduction", reduction, _REDUCTIONS)
    if logs.type.rank < 2:
        raise Error(f"{logs.type} has no axis of classes")
    labels = b(ops.CheckLabels(logs.shape[1], ignore_index), labels)
    logs = b.move_axis(logs, 1, -1)
    if weights is None:
        return b(ops.Nll(_REDUCTIONS[reduction], ignore_index, log_probability=True), logs, labels)
    check_shape(weights, logs.shape[-1:])
    if ignore_index is None:
        shares = b(ops.Gather(0), weights, labels)
    else:
        shares = b(
            ops.Gather(0), weights, b.map(lambda label: np.where(label == ignore_index, 0, label), labels)
        )
        shares = b.map(lambda label, share: np.where(label == ignore_index, 0, share), labels, shares)
    rows = b(ops.Nll(ops.Reduction.NONE, ignore_index, log_probability=True), logs, labels)
    rows = b(ops.Mul(), rows, shares)
    if reduction == "mean":
        return b(ops.Div(), total(b, rows), total(b, shares))
    return total(b, rows, _REDUCTIONS[reduction])


@converts("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    b: OnnxBuilder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Value, Value]:
    logs = b(ops.LogSoftmax(1), scores)
    loss = negative_log_likelihood(b, logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return loss, logs
