"""Ops that show the same elements in another arrangement. They cost nothing until something reads them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import field
from itertools import accumulate, pairwise
from types import UnionType

import numpy as np

from ipusim.dtypes import Array, Shape, resized
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.ops.rules import broadcast, check_axes, check_one_dtype


class View(Op):
    is_view = True


@op
class Identity(View):
    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: Array) -> Array:
        return x

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [dy]


@op
class Detach(View):
    """An identity through which no gradient flows. Autodiff removes it."""

    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: Array) -> Array:
        return x

    def grad(self, b: Builder, node: Node, dy: Value) -> list[None]:
        return [None]


@op
class WithGradient(Op):
    """Its first input, which stands for a function of the others that has its own rule for the gradient.

    Autodiff removes it.
    """

    function: str
    rule: Callable[..., Sequence[Value | None]] = field(repr=False)
    """`rule(b, dy, *others)` builds the gradients of the others."""

    def infer(self, y: Type, *others: Type) -> Type:
        return y

    def reference(self, y: Array, *others: Array) -> Array:
        return y

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        return [None, *self.rule(b, dy, *node.inputs[1:])]


@op
class Reshape(View):
    shape: Shape

    def infer(self, x: Type) -> Type:
        if math.prod(self.shape) != x.size or min(self.shape, default=0) < 0:
            raise ShapeError(f"cannot reshape {x} to {list(self.shape)}")
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [reshaped(b, dy, node.inputs[0].shape)]


@op
class Transpose(View):
    perm: tuple[int, ...]

    @staticmethod
    def last_two(rank: int) -> "Transpose":
        """Swaps the rows and the columns of each matrix in a stack."""
        return Transpose((*range(rank - 2), rank - 1, rank - 2))

    def infer(self, x: Type) -> Type:
        if sorted(self.perm) != list(range(x.rank)):
            raise ShapeError(f"{list(self.perm)} is no permutation of the axes of {x}")
        return x.with_shape([x.shape[axis] for axis in self.perm])

    def reference(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        if dy.producer and dy.producer.op == self:
            return dy.producer.inputs[:1]
        return [b(Transpose(tuple(map(self.perm.index, range(len(self.perm))))), dy)]


@op
class Slice(View):
    """Keep, along each axis, the indices in its range. A range may step backwards."""

    ranges: tuple[range, ...]

    @staticmethod
    def along(shape: Shape, axis: int, indices: range) -> "Slice":
        return Slice(tuple(indices if i == axis else range(extent) for i, extent in enumerate(shape)))

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(
            slice(r[0], r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in self.ranges
        )

    def infer(self, x: Type) -> Type:
        inside = (
            not r or (0 <= r[0] < n and 0 <= r[-1] < n) for r, n in zip(self.ranges, x.shape, strict=True)
        )
        if len(self.ranges) != x.rank or not all(inside):
            raise ShapeError(f"{list(self.ranges)} is no slice of {x}")
        return x.with_shape([len(r) for r in self.ranges])

    def reference(self, x: Array) -> Array:
        return x[self.index]

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        if not dy.type.size:
            return [None]
        for axis, (indices, extent) in enumerate(zip(self.ranges, node.inputs[0].shape, strict=True)):
            dy = _spread(b, dy, axis, indices, extent)
        return [dy]


@op
class Broadcast(View):
    shape: Shape

    def infer(self, x: Type) -> Type:
        if broadcast(x.shape, self.shape) != self.shape:
            raise ShapeError(f"cannot broadcast {x} to {list(self.shape)}")
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [dy]


@op
class Concat(View):
    axis: int

    def infer(self, *parts: Type) -> Type:
        check_axes(parts[0], [self.axis])
        check_one_dtype(*parts)
        before, after = parts[0].shape[: self.axis], parts[0].shape[self.axis + 1 :]
        for x in parts:
            if x.rank != parts[0].rank or x.shape != (*before, x.shape[self.axis], *after):
                raise ShapeError(f"cannot join {parts[0]} and {x} along axis {self.axis}")
        return parts[0].with_shape((*before, sum(x.shape[self.axis] for x in parts), *after))

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        edges = accumulate((x.shape[self.axis] for x in node.inputs), initial=0)
        return [b(Slice.along(dy.shape, self.axis, range(*ends)), dy) for ends in pairwise(edges)]


def reshaped(b: Builder, x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else b(Reshape(shape), x)


def source_of(x: Value, through: type[Op] | UnionType) -> Value:
    """The value that x comes from, going back through any ops of these kinds to their first input."""
    while x.producer and isinstance(x.producer.op, through):
        x = x.producer.inputs[0]
    return x


def zeros(b: Builder, type: Type) -> Value:
    return b(Broadcast(type.shape), b.constant(0, type.dtype))


def margin(b: Builder, x: Value, axis: int, width: int) -> list[Value]:
    """The zeros to join to x along an axis: one part of that width, or none if it is 0."""
    shape = resized(x.shape, axis, width)
    return [zeros(b, x.type.with_shape(shape))] if width else []


def _spread(b: Builder, x: Value, axis: int, indices: range, extent: int) -> Value:
    """Zeros of `extent` along the axis, with x at `indices`."""
    before, count, after = x.shape[:axis], len(indices), x.shape[axis + 1 :]
    if count > 1 and indices.step < 0:
        x, indices = b(Slice.along(x.shape, axis, range(count)[::-1]), x), indices[::-1]
    if count > 1 and indices.step > 1:
        spaced = _padded(b, b(Reshape((*before, count, 1, *after)), x), axis + 1, 0, indices.step - 1)
        x = b(Reshape((*before, count * indices.step, *after)), spaced)
        x = b(Slice.along(x.shape, axis, range(indices[-1] - indices[0] + 1)), x)
    return _padded(b, x, axis, indices[0], extent - indices[-1] - 1)


def _padded(b: Builder, x: Value, axis: int, low: int, high: int) -> Value:
    return b(Concat(axis), *margin(b, x, axis, low), x, *margin(b, x, axis, high)) if low or high else x
