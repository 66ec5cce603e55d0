"""Reductions. The reduced axes stay, with extent 1."""

import math
from typing import Any

import numpy as np

from ipusim.dtypes import FLOAT, Array, is_float
from ipusim.ir import Builder, Node, Op, Type, Value, op
from ipusim.kernels.activations import widen
from ipusim.ops.elementwise import Summation, mapped
from ipusim.ops.rules import check_axes, check_float, reduced, widened
from ipusim.ops.views import Broadcast


class Reduce(Op):
    axes: tuple[int, ...]

    def infer(self, x: Type) -> Type:
        check_axes(x, self.axes)
        return x.with_shape(reduced(x.shape, self.axes))


@op
class ReduceSum(Reduce, Summation):
    axes: tuple[int, ...]

    def reference(self, x: Array) -> Array:
        return np.asarray(widened(x).sum(self.axes, keepdims=True), x.dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [b(Broadcast(node.inputs[0].shape), dy)]


@op
class ReduceMean(Reduce, Summation):
    axes: tuple[int, ...]

    def infer(self, x: Type) -> Type:
        check_float(x)
        return super().infer(x)

    def reference(self, x: Array) -> Array:
        count = math.prod(x.shape[axis] for axis in self.axes)
        return np.asarray(widened(x).sum(self.axes, keepdims=True) / count, x.dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        shape = node.inputs[0].shape
        count = math.prod(shape[axis] for axis in self.axes)
        return [b(Broadcast(shape), mapped(b, lambda d: (widen(d) / count).astype(d.dtype), dy))]


@op
class ReduceProd(Reduce):
    axes: tuple[int, ...]

    def reference(self, x: Array) -> Array:
        return np.asarray(widened(x).prod(self.axes, keepdims=True), x.dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        """The product of the other elements, found without dividing by a zero."""
        (x,) = node.inputs
        nonzero = b(self, mapped(b, lambda x: np.where(x == 0, 1, x), x))
        zeros = b(ReduceSum(self.axes), mapped(b, lambda x: (x == 0).astype(FLOAT), x))
        return [mapped(b, product_slope, x, node.output, nonzero, zeros, dy)]


def product_slope(x: Any, y: Any, nonzero: Any, zeros: Any, dy: Any) -> Any:
    """For a factor x of y, given the product of the factors that are not 0, and how many are."""
    return dy * np.where(x == 0, np.where(zeros == 1, nonzero, 0), y / x)


def hit(x: Any, extreme: Any) -> Any:
    return (x == extreme).astype(x.dtype)


class _Extremum(Reduce):
    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        """Ties share it equally."""
        hits = mapped(b, hit, node.inputs[0], node.output)
        return [mapped(b, lambda d, hit, ties: d * hit / ties, dy, hits, b(ReduceSum(self.axes), hits))]


@op
class ReduceMax(_Extremum):
    axes: tuple[int, ...]

    def reference(self, x: Array) -> Array:
        return np.asarray(widened(x).max(self.axes, keepdims=True, initial=_extremes(x)[0]), x.dtype)


@op
class ReduceMin(_Extremum):
    axes: tuple[int, ...]

    def reference(self, x: Array) -> Array:
        return np.asarray(widened(x).min(self.axes, keepdims=True, initial=_extremes(x)[1]), x.dtype)


@op
class SquaredNorm(Op):
    """The sum of the squares of all the elements, as a float scalar."""

    def infer(self, x: Type) -> Type:
        check_float(x)
        return Type(FLOAT, ())

    def reference(self, x: Array) -> Array:
        return np.asarray(np.square(widened(x)).sum(), FLOAT)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [mapped(b, lambda x, d: x * (2 * d).astype(x.dtype), node.inputs[0], dy)]


def _extremes(x: Array) -> tuple[float, float]:
    if is_float(x.dtype):
        return -np.inf, np.inf
    return (False, True) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
