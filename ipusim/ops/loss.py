"""The negative log-likelihood, its gradient, and their fusions with softmax.

All take probabilities p [..., classes] and integer labels [...]. A label outside the classes selects nothing.
"""

from enum import Enum

import numpy as np

from ipusim.dtypes import HALF, Array, DType
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.ops.rules import check_float, widened

_SMALLEST_NORMAL_HALF = 2.0**-14


class Reduction(Enum):
    SUM = "Sum"
    MEAN = "Mean"
    NONE = "None"


def loss_floor(dtype: DType) -> float:
    """The least probability whose logarithm is taken."""
    return _SMALLEST_NORMAL_HALF if dtype == HALF else 1e-7


def gradient_floor(dtype: DType) -> float:
    """The least probability that is divided by."""
    return _SMALLEST_NORMAL_HALF if dtype == HALF else 1e-10


class LabelledOp(Op):
    reduction: Reduction
    ignore_index: int | None

    def loss_type(self, p: Type, labels: Type) -> Type:
        check_float(p)
        if labels.dtype.kind not in "iu" or not p.rank or labels.shape != p.shape[:-1]:
            raise ShapeError(
                f"the labels of {p} must be integers of shape {list(p.shape[:-1])}, not {labels}"
            )
        return p.with_shape(labels.shape if self.reduction is Reduction.NONE else ())

    def gradient_type(self, p: Type, labels: Type, dloss: Type) -> Type:
        if (expected := self.loss_type(p, labels)) != dloss:
            raise ShapeError(f"the gradient of the loss must be {expected}, not {dloss}")
        return p

    def _row_weights(self, labels: Array) -> Array:
        counted = np.asarray(labels != self.ignore_index)
        return counted / max(counted.sum(), 1) if self.reduction is Reduction.MEAN else counted

    def _row_gradients(self, labels: Array, dloss: Array) -> Array:
        return np.asarray(self._row_weights(labels) * widened(dloss))[..., None]


def _one_hot(p: Array, labels: Array) -> Array:
    return np.asarray(labels[..., None] == np.arange(p.shape[-1]))


@op
class Nll(LabelledOp):
    reduction: Reduction = Reduction.MEAN
    ignore_index: int | None = None
    log_probability: bool = False

    def infer(self, p: Type, labels: Type) -> Type:
        return self.loss_type(p, labels)

    def reference(self, p: Array, labels: Array) -> Array:
        picked = np.where(_one_hot(p, labels), widened(p), 0).sum(-1)
        logs = picked if self.log_probability else np.log(np.maximum(picked, loss_floor(p.dtype)))
        rows = -logs * self._row_weights(labels)
        return np.asarray(rows if self.reduction is Reduction.NONE else rows.sum(), p.dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        op = NllGrad(self.reduction, self.ignore_index, self.log_probability, node.output.name)
        return [b(op, *node.inputs, dy), None]


@op
class NllGrad(LabelledOp):
    """Of p, the labels and the loss's gradient: the gradient of p."""

    reduction: Reduction = Reduction.MEAN
    ignore_index: int | None = None
    log_probability: bool = False
    loss: str = ""  # the name of the tensor whose gradient this takes

    def infer(self, p: Type, labels: Type, dloss: Type) -> Type:
        return self.gradient_type(p, labels, dloss)

    def reference(self, p: Array, labels: Array, dloss: Array) -> Array:
        slope = -1.0 if self.log_probability else -1 / np.maximum(widened(p), gradient_floor(p.dtype))
        return np.asarray(_one_hot(p, labels) * slope * self._row_gradients(labels, dloss), p.dtype)


@op
class SoftmaxGradDirect(LabelledOp):
    """Of p, the labels and the loss's gradient: the gradient of the logits, with no division by p."""

    reduction: Reduction = Reduction.MEAN
    ignore_index: int | None = None
    loss: str = ""

    def infer(self, p: Type, labels: Type, dloss: Type) -> Type:
        return self.gradient_type(p, labels, dloss)

    def reference(self, p: Array, labels: Array, dloss: Array) -> Array:
        return np.asarray((widened(p) - _one_hot(p, labels)) * self._row_gradients(labels, dloss), p.dtype)


@op
class NlllWithSoftmaxGradDirect(LabelledOp):
    """The outputs of `Nll` and of `SoftmaxGradDirect`, from one op."""

    reduction: Reduction = Reduction.MEAN
    ignore_index: int | None = None

    def infer(self, p: Type, labels: Type, dloss: Type) -> tuple[Type, Type]:
        return self.loss_type(p, labels), self.gradient_type(p, labels, dloss)

    def reference(self, p: Array, labels: Array, dloss: Array) -> tuple[Array, Array]:
        return (
            Nll(self.reduction, self.ignore_index).reference(p, labels),
            SoftmaxGradDirect(self.reduction, self.ignore_index).reference(p, labels, dloss),
        )
