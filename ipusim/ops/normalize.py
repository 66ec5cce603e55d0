"""Softmax and the normalisations."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import compress
from typing import Any, ClassVar

import numpy as np

from ipusim.dtypes import Array, Shape, wide_dtype
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.kernels.activations import widen
from ipusim.kernels.trace import trace
from ipusim.ops.collective import ReplicatedAllReduce
from ipusim.ops.derivative import JointlyDifferentiated, spaced
from ipusim.ops.elementwise import Add, Map, Where, mapped
from ipusim.ops.reduce import ReduceSum
from ipusim.ops.rules import broadcast, check_axes, check_float, check_one_dtype, reduced, widened


@op
class Softmax(Op):
    reusable = 0
    axis: int

    def infer(self, x: Type) -> Type:
        check_axes(x, [self.axis])
        check_float(x)
        return x

    def reference(self, x: Array) -> Array:
        powers = np.exp(_below_zero(x, self.axis))
        return np.asarray(powers / powers.sum(self.axis, keepdims=True), x.dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [b(SoftmaxGrad(self.axis), _with_empty_rows_zeroed(node.output), dy)]


def nan_tests(x: Value) -> list[Node]:
    return [node for node in x.consumers if node.op == Map(trace(np.isnan, [x.dtype]))]


def _with_empty_rows_zeroed(p: Value) -> Value:
    """Exported attention zeroes the NaNs of a row that is wholly masked. The gradient must not see them."""
    for test in nan_tests(p):
        for node in test.output.consumers:
            if node.op == Where() and node.inputs[1].scalar() == 0 and node.inputs[2] is p:
                return node.output
    return p


@op
class SoftmaxGrad(Op):
    """Of the probabilities and their gradient: the gradient of the logits."""

    reusable = 1
    axis: int

    def infer(self, p: Type, dp: Type) -> Type:
        if p != dp:
            raise ShapeError(f"the gradient of {p} cannot be {dp}")
        return Softmax(self.axis).infer(p)

    def reference(self, p: Array, dp: Array) -> Array:
        weighted = widened(p) * widened(dp)
        return np.asarray(weighted - widened(p) * weighted.sum(self.axis, keepdims=True), p.dtype)


@op
class LogSoftmax(Op):
    reusable = 0
    axis: int

    def infer(self, x: Type) -> Type:
        return Softmax(self.axis).infer(x)

    def reference(self, x: Array) -> Array:
        shifted = _below_zero(x, self.axis)
        rest = np.where(shifted == 0, 0, np.exp(shifted)).sum(self.axis, keepdims=True)
        # The largest terms are counted apart, so that a probability near 1 keeps its digits.
        ties = (shifted == 0).sum(self.axis, keepdims=True)
        return np.asarray(shifted - np.log1p(rest + (ties - 1)), x.dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        total = b(ReduceSum((self.axis,)), dy)
        return [mapped(b, lambda d, y, total: d - np.exp(y) * total, dy, node.output, total)]


@op
class LogSoftmaxGrad(Op):
    """Of the logits and the gradient of their log-softmax: the gradient of the logits."""

    axis: int

    def infer(self, x: Type, dy: Type) -> Type:
        return SoftmaxGrad(self.axis).infer(x, dy)

    def reference(self, x: Array, dy: Array) -> Array:
        p = Softmax(self.axis).reference(widened(x))
        return np.asarray(widened(dy) - p * widened(dy).sum(self.axis, keepdims=True), x.dtype)


def _below_zero(x: Array, axis: int) -> Array:
    return np.asarray(widened(x) - widened(x).max(axis, keepdims=True, initial=-np.inf))


@op
class LayerNormalization(JointlyDifferentiated):
    """(x - mean) * inverse_std * scale + bias, with statistics over `axes`.

    Scale and bias broadcast against x. The outputs are the result, the mean and the inverse standard
    deviation; the statistics are float even when x is narrower. The subclasses share this form.
    """

    reusable = 0
    centred: ClassVar[bool] = True
    axes: tuple[int, ...]
    epsilon: float
    replicas: int = 1  # the statistics are over the tensors of this many neighbours

    def infer(self, x: Type, scale: Type, bias: Type) -> tuple[Type, Type, Type]:
        check_axes(x, self.axes)
        check_float(x)
        check_one_dtype(x, scale, bias)
        if broadcast(x.shape, scale.shape, bias.shape) != x.shape:
            raise ShapeError(f"scale {scale} and bias {bias} must broadcast to {x}")
        statistic = Type(wide_dtype(x.dtype), reduced(x.shape, self.axes))
        return x, statistic, statistic

    def reference(self, x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
        wide = widened(x)
        mean = wide.mean(self.axes, keepdims=True)
        if not self.centred:
            mean = np.zeros_like(mean)
        inverse_std = 1 / np.sqrt(np.square(wide - mean).mean(self.axes, keepdims=True) + self.epsilon)
        return (
            ((wide - mean) * inverse_std * widened(scale) + widened(bias)).astype(x.dtype),
            mean,
            inverse_std,
        )

    def joint_grad(
        self, b: Builder, node: Node, wanted: Sequence[bool], *dys: Value | None
    ) -> list[Value | None]:
        (x, scale, bias), (_, mean, inverse_std), (dy, dmean, dinverse) = node.inputs, node.outputs, dys
        count = math.prod(x.shape[axis] for axis in self.axes)
        dx = dscale = dbias = None
        if dy:
            affine = broadcast(scale.shape, bias.shape, (1,) * x.type.rank)
            gradient = NormalizationGrad(self.axes, self.centred, affine, tuple(wanted), self.replicas)
            dx, dscale, dbias = spaced(b.node(gradient, dy, x, scale, mean, inverse_std).outputs, wanted)

        if self.replicas > 1:
            averaged = ReplicatedAllReduce(self.replicas, mean=True)
            dmean, dinverse = (d and b(averaged, d) for d in (dmean, dinverse))

        def through_mean(x: Any, d: Any) -> Any:
            return x * 0 + (d / count).astype(x.dtype)

        def through_inverse_std(x: Any, mean: Any, s: Any, d: Any) -> Any:
            return ((mean - widen(x)) * s * s * s * d / count).astype(x.dtype)

        parts = [dx] if dx else []
        if dmean and self.centred:
            parts.append(mapped(b, through_mean, x, dmean))
        if dinverse:
            parts.append(mapped(b, through_inverse_std, x, mean, inverse_std, dinverse))
        return [reduce(partial(b, Add()), parts) if parts else None, dscale, dbias]


@op
class NormalizationGrad(Op):
    """Of dy, x, the scale, the mean and inverse_std: those `wanted` of the gradients of x, scale and bias.

    With z the normalised x and g = dy * scale, dx = inverse_std * (g - mean(g) - z * mean(g * z)).
    """

    axes: tuple[int, ...]
    centred: bool
    affine: Shape  # of the scale and the bias together, and so of their gradients
    wanted: tuple[bool, ...] = (True, True, True)
    replicas: int = 1

    def infer(self, dy: Type, x: Type, scale: Type, mean: Type, inverse_std: Type) -> list[Type]:
        affine = x.with_shape(self.affine)
        if (dy, mean, inverse_std) != LayerNormalization(self.axes, 0).infer(x, scale, affine):
            raise ShapeError(f"a norm of {x} has no gradient {dy} and statistics {mean} and {inverse_std}")
        return list(compress((x, affine, affine), self.wanted))

    def reference(self, dy: Array, x: Array, scale: Array, mean: Array, inverse_std: Array) -> list[Array]:
        z, g = (widened(x) - mean) * inverse_std, widened(dy) * widened(scale)
        dx = g - self.centred * g.mean(self.axes, keepdims=True) - z * (g * z).mean(self.axes, keepdims=True)
        shared = tuple(axis for axis, extent in enumerate(self.affine) if extent == 1)
        sums = (each.sum(shared, keepdims=True) for each in (widened(dy) * z, widened(dy)))
        return [each.astype(x.dtype) for each in compress((dx * inverse_std, *sums), self.wanted)]


@op
class GroupNormalization(LayerNormalization):
    """Of x as [batch, groups, channels of a group, ...]. Instance normalisation has one channel a group."""


@op
class BatchNormalization(LayerNormalization):
    """With the batch's own statistics, as in training."""


@op
class RMSNormalization(LayerNormalization):
    """The mean is taken to be zero."""

    centred = False
