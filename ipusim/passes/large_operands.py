"""Patterns that keep work off a matmul's large operand, such as a decoder's cache.

q @ (k * s)          ->   (q * s) @ k
q @ repeat(k, 3)     ->   (3 heads of q as the rows of one) @ k
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ipusim import ops
from ipusim.dtypes import Shape, is_float, resized
from ipusim.ir import Builder, Node, Role, Value
from ipusim.ops.attention import LEAST_SCALE, grouped_matmul
from ipusim.passes.matching import both_orders, maker, sole_maker
from ipusim.passes.rewrite import pattern


class _Scaled(NamedTuple):
    """Some `views` of `x * factor`, innermost first."""

    x: Value
    factor: float
    views: Sequence[Node]

    def times(self, b: Builder, factor: float) -> Value:
        """With another factor."""
        x = self.x if factor == 1 else b(ops.Mul(), self.x, factor)
        for view in self.views:
            x = b.like(view)(view.op, x)
        return x


@pattern(ops.MatMul, name="ScaleSmallOperand")
def scale_small_operand(b: Builder, node: Node) -> Value | None:
    """Shrinking comes before the product and growing after it, so that halves stay in range."""
    left, right = operands = [_as_scaled(b, x, node) for x in node.inputs]
    small, large = sorted(operands, key=lambda each: each.x.type.size)
    is_cheaper = small.factor != 1 or small.x.type.size < large.x.type.size
    if large.factor == 1 or not is_cheaper or is_weight(large.x) or is_weight(small.x):
        return None
    factor = small.factor * large.factor
    if LEAST_SCALE <= abs(factor) <= 1:
        return b(node.op, *(each.times(b, factor if each is small else 1) for each in operands))
    if 1 < abs(factor) <= 1 / LEAST_SCALE and node.output.type.size < large.x.type.size:
        return b(ops.Mul(), b(node.op, left.times(b, 1), right.times(b, 1)), factor)
    return None


def _as_scaled(b: Builder, y: Value, reader: Node) -> _Scaled:
    x, views = y, list[Node]()
    while (view := sole_maker(b.graph, x, ops.View, reader)) and _only_arranges(view):
        x, views = view.inputs[0], [view, *views]
    node = sole_maker(b.graph, x, ops.Elementwise, reader)
    if node and isinstance(node.op, ops.Mul | ops.Div) and is_float(x.dtype) and x.dtype.itemsize > 1:
        is_product = isinstance(node.op, ops.Mul)
        for operand, other in both_orders(node) if is_product else [node.inputs]:
            if (number := other.scalar()) and operand.shape == x.shape:
                return _Scaled(operand, number if is_product else 1 / number, views)
    return _Scaled(y, 1, ())


def _only_arranges(view: Node) -> bool:
    return isinstance(view.op, ops.Reshape | ops.Transpose | ops.Broadcast)


def is_weight(x: Value) -> bool:
    """Whether x is a weight or is quantised. The scale of such a tensor is part of its stored form."""
    while x.producer and (isinstance(x.producer.op, ops.Cast | ops.Sub) or _only_arranges(x.producer)):
        x = x.producer.inputs[0]
    return x.role is Role.CONSTANT or x.is_trained or x.dtype.itemsize == 1


class _Repeat(NamedTuple):
    """In row-major order, each run of `run` elements comes `times` times."""

    times: int
    run: int

    def axis_in(self, shape: Shape) -> int | None:
        """That along which all the copies lie."""
        for axis, extent in enumerate(shape):
            stride = math.prod(shape[axis + 1 :])
            if self.run % stride == 0 and extent * stride % (self.run * self.times) == 0:
                return axis
        return None


@pattern(ops.MatMul, name="ShareRepeatedHeads")
def share_repeated_heads(b: Builder, node: Node) -> Value | None:
    x, w = node.inputs
    if node.op != ops.MatMul() or not 3 <= w.type.rank <= x.type.rank or x.shape[-3] != w.shape[-3]:
        return None
    if not w.type.size or not (path := _path_from_broadcast(w, node)):
        return None
    broadcast, *steps = path
    source, whole = broadcast.inputs[0], broadcast.output.shape
    padded = (1,) * (len(whole) - source.type.rank) + source.shape
    for axis in (axis for axis, extent in enumerate(whole) if extent != padded[axis]):
        if shapes := _shapes_of_one_copy(_Repeat(whole[axis], math.prod(whole[axis + 1 :])), path):
            shared = b(ops.Broadcast(shapes[0]), source)
            for step, shape in zip(steps, shapes[1:], strict=True):
                op = ops.Reshape(shape) if isinstance(step.op, ops.Reshape) else step.op
                shared = b.like(step)(op, shared, *step.inputs[1:])
            return grouped_matmul(b, x, shared)
    return None


def _path_from_broadcast(x: Value, reader: Node) -> list[Node]:
    """Through nodes that treat every copy alike. Empty if there is none."""
    path: list[Node] = []
    while node := maker(x, ops.View, reader) or maker(x, ops.Elementwise, reader):
        path.insert(0, node)
        if isinstance(node.op, ops.Broadcast):
            return path
        is_scaling = isinstance(node.op, ops.Mul | ops.Div) and not node.inputs[1].shape
        if not (is_scaling or isinstance(node.op, ops.Reshape | ops.Transpose | ops.Cast)):
            break
        x = node.inputs[0]
    return []


def _shapes_of_one_copy(repeat: _Repeat, path: Sequence[Node]) -> list[Shape] | None:
    """Of each result on the path, if the copies end as neighbouring heads."""
    shapes, axis = [], None
    for node in path:
        shape = node.output.shape
        if isinstance(node.op, ops.Transpose) and axis is not None:
            within = repeat.run // math.prod(node.inputs[0].shape[axis + 1 :])
            repeat = _Repeat(repeat.times, within * math.prod(shape[node.op.perm.index(axis) + 1 :]))
        if (axis := repeat.axis_in(shape)) is None:
            return None
        shapes.append(resized(shape, axis, shape[axis] // repeat.times))
    return shapes if axis == len(shape) - 3 and repeat.run == math.prod(shape[-2:]) else None
