"""A projection and its cross-entropy as one op, which takes the classes a piece at a time.

The logits x @ w + bias never exist whole. The loss keeps three numbers for each row, and its gradient
computes each piece of the logits again.
"""

from collections.abc import Sequence
from itertools import compress
from typing import ClassVar

import numpy as np

from ipusim.dtypes import Array
from ipusim.ir import Builder, Node, ShapeError, Type, Value, op
from ipusim.ops.derivative import JointlyDifferentiated, spaced
from ipusim.ops.linear import MatMul
from ipusim.ops.loss import LabelledOp, Nll, Reduction, SoftmaxGradDirect, picked
from ipusim.ops.rules import check_one_dtype, widened


@op
class ProjectedLoss(LabelledOp):
    """Its first inputs are the weights, x [..., width], the bias [classes] and the labels [...]."""

    logits: ClassVar[bool] = True  # type: ignore[misc]
    reduction: Reduction
    ignore_index: int | None
    transposed: bool  # the weights are [classes, width], as a tied embedding is
    pieces: int

    def logits_type(self, w: Type, x: Type, bias: Type) -> Type:
        check_one_dtype(w, x, bias)
        width_and_classes = w.shape[::-1] if self.transposed else w.shape
        if w.rank != 2 or width_and_classes != x.shape[-1:] + bias.shape or not x.rank:
            raise ShapeError(f"cannot project {x} by {w} and add {bias}")
        return x.with_shape((*x.shape[:-1], *bias.shape))

    def whole_logits(self, w: Array, x: Array, bias: Array) -> Array:
        return np.asarray(MatMul().reference(x, w.T if self.transposed else w) + bias)


@op
class ProjectedNll(ProjectedLoss, JointlyDifferentiated):
    """The loss; and for each row the logit at its label, the largest, and the sum of exp(logit - largest)."""

    def infer(self, w: Type, x: Type, bias: Type, labels: Type) -> tuple[Type, ...]:
        loss, rows = self.loss_type(self.logits_type(w, x, bias), labels), (*labels.shape, 1)
        return loss, loss.with_shape(rows), x.with_shape(rows), loss.with_shape(rows)

    def reference(self, w: Array, x: Array, bias: Array, labels: Array) -> tuple[Array, ...]:
        logits = self.whole_logits(w, x, bias)
        loss = Nll(self.reduction, self.ignore_index, logits=True).reference(logits, labels)
        largest = logits.max(-1, keepdims=True)
        total = np.exp(widened(logits) - largest).sum(-1, keepdims=True)
        return loss, picked(logits, labels)[..., None], largest, total

    def joint_grad(
        self, b: Builder, node: Node, wanted: Sequence[bool], *dys: Value | None
    ) -> list[Value | None]:
        assert dys[0] and not any(dys[1:]), "only the gradient reads the rows' sums"
        gradient = ProjectedNllGrad(**vars(self), wanted=tuple(wanted[:3]))
        return spaced(b.node(gradient, *node.inputs, dys[0], *node.outputs[1:]).outputs, wanted)


@op
class ProjectedNllGrad(ProjectedLoss):
    """Those `wanted` of the gradients of w, x and the bias. It also takes dloss and the rows' sums."""

    wanted: tuple[bool, ...]

    def infer(self, *inputs: Type) -> list[Type]:
        w, x, bias, labels, dloss, *_ = inputs
        self.gradient_type(self.logits_type(w, x, bias), labels, dloss)
        return list(compress((w, x, bias), self.wanted))

    def reference(self, *inputs: Array) -> list[Array]:
        w, x, bias, labels, dloss, *_ = inputs
        direct = SoftmaxGradDirect(self.reduction, self.ignore_index, logits=True)
        d = widened(direct.reference(self.whole_logits(w, x, bias), labels, dloss)).reshape(-1, len(bias))
        dw = widened(x).reshape(len(d), -1).T @ d
        dx = (d @ widened(w if self.transposed else w.T)).reshape(x.shape)
        gradients = dw.T if self.transposed else dw, dx, d.sum(0)
        return [each.astype(x.dtype) for each in compress(gradients, self.wanted)]


@op
class AccumulateProjectedNllGrad(ProjectedNllGrad):
    """With one more input in front, to which each piece of the weights' gradient is added as it is made."""

    updates: ClassVar[int | None] = 0

    def infer(self, *inputs: Type) -> list[Type]:
        total, (dw, *others) = inputs[0], super().infer(*inputs[1:])
        if total.size != dw.size:
            raise ShapeError(f"cannot add {dw} to {total}")
        return [total, *others]

    def reference(self, *inputs: Array) -> list[Array]:
        total, (dw, *others) = inputs[0], super().reference(*inputs[1:])
        return [np.asarray(total + dw.reshape(total.shape), total.dtype), *others]
