"""The negative log-likelihood, its gradient, and their fusions with softmax.

All take p [..., classes] and integer labels [...]. A label outside the classes selects nothing. p holds
probabilities, as in PopART, whose floors then bound the loss. With `logits` it holds what a softmax would
take: the loss is exact, and float.
"""

from enum import Enum

import numpy as np

from ipusim.dtypes import HALF, SMALLEST_NORMAL_HALF, Array, DType, wide_dtype
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.ops.elementwise import Mul
from ipusim.ops.normalize import LogSoftmax, LogSoftmaxGrad, Softmax
from ipusim.ops.rules import check_float, widened

FUSED_LOSS_EPSILON = 1e-7  # added to a probability where the loss is fused with its gradient


class Reduction(Enum):
    SUM = "Sum"
    MEAN = "Mean"
    NONE = "None"


def loss_floor(dtype: DType) -> float:
    """The least probability whose logarithm is taken."""
    return SMALLEST_NORMAL_HALF if dtype == HALF else 1e-7


def gradient_floor(dtype: DType) -> float:
    """The least probability that is divided by."""
    return SMALLEST_NORMAL_HALF if dtype == HALF else 1e-10


class LabelledOp(Op):
    reduction: Reduction
    ignore_index: int | None
    logits: bool

    @property
    def is_summed(self) -> bool:
        return self.reduction is not Reduction.NONE

    def loss_type(self, p: Type, labels: Type) -> Type:
        check_float(p)
        if labels.dtype.kind not in "iu" or not p.rank or labels.shape != p.shape[:-1]:
            raise ShapeError(
                f"the labels of {p} must be integers of shape {list(p.shape[:-1])}, not {labels}"
            )
        dtype = wide_dtype(p.dtype) if self.logits else p.dtype
        return Type(dtype, labels.shape if self.reduction is Reduction.NONE else ())

    def _total(self, logs: Array, p: Array, labels: Array) -> Array:
        rows = -np.where(labels == self.ignore_index, 0, logs) * self._row_weights(labels)
        dtype = self.loss_type(Type(p.dtype, p.shape), Type(labels.dtype, labels.shape)).dtype
        return np.asarray(rows if self.reduction is Reduction.NONE else rows.sum(), dtype)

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


def picked(p: Array, labels: Array) -> Array:
    return np.asarray(np.where(_one_hot(p, labels), widened(p), 0).sum(-1))


@op
class Nll(LabelledOp):
    reduction: Reduction = Reduction.MEAN
    ignore_index: int | None = None
    log_probability: bool = False
    logits: bool = False

    def infer(self, p: Type, labels: Type) -> Type:
        return self.loss_type(p, labels)

    def reference(self, p: Array, labels: Array) -> Array:
        chosen = picked(LogSoftmax(p.ndim - 1).reference(widened(p)) if self.logits else p, labels)
        is_logarithm = self.log_probability or self.logits
        return self._total(
            chosen if is_logarithm else np.log(np.maximum(chosen, loss_floor(p.dtype))), p, labels
        )

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        p, labels = node.inputs
        op = NllGrad(self.reduction, self.ignore_index, self.log_probability, self.logits)
        dp = b(op, p, labels, dy)
        return [b(LogSoftmaxGrad(p.type.rank - 1), p, dp) if self.logits else dp, None]


@op
class WeightedLoss(Mul, primitive="multiply"):
    """A loss times its share of an update. Its gradient, which holds the loss scale, may outgrow half."""

    needs_float = True


@op
class NllGrad(LabelledOp):
    """Of p, the labels and the loss's gradient: the gradient of p, or of the log-softmax of `logits`."""

    reusable = 0
    reduction: Reduction = Reduction.MEAN
    ignore_index: int | None = None
    log_probability: bool = False
    logits: bool = False

    def infer(self, p: Type, labels: Type, dloss: Type) -> Type:
        return self.gradient_type(p, labels, dloss)

    def reference(self, p: Array, labels: Array, dloss: Array) -> Array:
        is_logarithm = self.log_probability or self.logits
        slope = -1.0 if is_logarithm else -1 / np.maximum(widened(p), gradient_floor(p.dtype))
        return np.asarray(_one_hot(p, labels) * slope * self._row_gradients(labels, dloss), p.dtype)


@op
class SoftmaxGradDirect(LabelledOp):
    """Of p, the labels and the loss's gradient: the gradient of the logits, with no division by p."""

    reusable = 0
    reduction: Reduction = Reduction.MEAN
    ignore_index: int | None = None
    logits: bool = False

    def infer(self, p: Type, labels: Type, dloss: Type) -> Type:
        return self.gradient_type(p, labels, dloss)

    def reference(self, p: Array, labels: Array, dloss: Array) -> Array:
        shares = Softmax(p.ndim - 1).reference(widened(p)) if self.logits else widened(p)
        return np.asarray((shares - _one_hot(p, labels)) * self._row_gradients(labels, dloss), p.dtype)


@op
class NlllWithSoftmaxGradDirect(LabelledOp):
    """The outputs of `SoftmaxGradDirect` and of `Nll`, from one op."""

    reusable = 0
    reduction: Reduction = Reduction.MEAN
    ignore_index: int | None = None
    logits: bool = False

    def infer(self, p: Type, labels: Type, dloss: Type) -> tuple[Type, Type]:
        return self.gradient_type(p, labels, dloss), self.loss_type(p, labels)

    def reference(self, p: Array, labels: Array, dloss: Array) -> tuple[Array, Array]:
        if self.logits:
            loss = Nll(self.reduction, self.ignore_index, logits=True).reference(p, labels)
        else:
            loss = self._total(np.log(picked(p, labels) + FUSED_LOSS_EPSILON), p, labels)
        gradient = SoftmaxGradDirect(self.reduction, self.ignore_index, logits=self.logits)
        return gradient.reference(p, labels, dloss), loss
