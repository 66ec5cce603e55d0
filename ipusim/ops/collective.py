"""Ops that a group takes together: several replicas, the shards of a layer, or several IPUs of one replica.

                     member 0    member 1
    operand          [a, b]      [c, d]
    all-reduce       [a+c, b+d]  [a+c, b+d]
    reduce-scatter   [a+c]       [b+d]
    all-gather       [a, b, c, d] on both

The loss is a sum over the members. So an all-reduce is its own gradient, and the other two are each other's.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import numpy as np

from ipusim.dtypes import INT32, Array, resized
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.ops.elementwise import Mul, mapped
from ipusim.ops.rules import check_axes, check_float, widened
from ipusim.ops.views import zeros


class Collective(Op):
    """The members wait for each other at it."""


@op
class AcrossReplicas(Collective):
    """Each replica is in one group of `replicas`, whose members are `stride` apart."""

    replicas: int
    _: KW_ONLY
    stride: int = 1

    def check_group(self) -> None:
        if min(self.replicas, self.stride) < 1:
            raise ShapeError(f"there is no group of {self.replicas} replicas, {self.stride} apart")


@op
class ReplicatedAllReduce(AcrossReplicas):
    """Every member gets the sum of the members' inputs, or their mean."""

    reusable: ClassVar[int | None] = 0
    mean: bool = False

    def infer(self, x: Type) -> Type:
        self.check_group()
        return _summable(x, self.mean)

    def reference(self, x: Array) -> Array:
        """For replicas that all hold x."""
        return _total([x] * self.replicas, self.mean)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [b(ReplicatedAllReduce(self.replicas, self.mean, stride=self.stride), dy)]


@op
class ReplicatedAllReduceInplace(ReplicatedAllReduce):
    updates: ClassVar[int | None] = 0


@op
class ReplicatedReduceScatter(AcrossReplicas):
    """Member i gets slice i, along the axis, of the sum or mean."""

    mean: bool = False
    axis: int = 0

    def infer(self, x: Type) -> Type:
        self.check_group()
        return _scattered(_summable(x, self.mean), self.replicas, self.axis)

    def reference(self, x: Array) -> Array:
        """For the first of replicas that all hold x."""
        return np.split(_total([x] * self.replicas, self.mean), self.replicas, self.axis)[0]

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        dy = b(Mul(), dy, 1 / self.replicas) if self.mean else dy
        return [b(ReplicatedAllGather(self.replicas, self.axis, stride=self.stride), dy)]


@op
class ReplicatedAllGather(AcrossReplicas):
    """Every member gets the members' inputs, joined along the axis."""

    axis: int = 0

    def infer(self, x: Type) -> Type:
        self.check_group()
        return _gathered(x, self.replicas, self.axis)

    def reference(self, x: Array) -> Array:
        """For replicas that all hold x."""
        return np.concatenate([x] * self.replicas, self.axis)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [b(ReplicatedReduceScatter(self.replicas, False, self.axis, stride=self.stride), dy)]


@op
class ShardIndex(Op):
    """The number of this shard."""

    def infer(self) -> Type:
        return Type(INT32, ())

    def reference(self) -> Array:
        """For the first."""
        return np.zeros((), INT32)


@op
class AcrossShards(Collective):
    """The members are all the neighbouring IPUs that the node's own stands for."""

    shards: int

    def check_group(self) -> None:
        if self.shards < 1:
            raise ShapeError(f"there is no group of {self.shards} shards")


@op
class ShardAllReduce(AcrossShards):
    """Every shard gets the sum of the shards' inputs, or the largest of them."""

    reusable: ClassVar[int | None] = 0
    how: Literal["add", "max"] = "add"

    def infer(self, x: Type) -> Type:
        self.check_group()
        if self.how not in ("add", "max"):
            raise ShapeError(f"shards are reduced by 'add' or 'max', not by {self.how!r}")
        return _summable(x, mean=False)

    def reference(self, x: Array) -> Array:
        """For shards that all hold x."""
        return _total([x] * self.shards, mean=False) if self.how == "add" else x

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        total = b(ShardAllReduce(self.shards), dy)
        if self.how == "add":
            return [total]
        won = mapped(b, lambda x, y: (x == y).astype(dy.dtype), node.inputs[0], node.output)
        return [
            mapped(b, lambda dy, won, ties: dy * won / ties, total, won, b(ShardAllReduce(self.shards), won))
        ]


@op
class ShardReduceScatter(AcrossShards):
    """Shard i gets slice i, along the axis, of the sum."""

    axis: int = 0

    def infer(self, x: Type) -> Type:
        self.check_group()
        return _scattered(_summable(x, mean=False), self.shards, self.axis)

    def reference(self, x: Array) -> Array:
        """For the first of shards that all hold x."""
        return np.split(_total([x] * self.shards, mean=False), self.shards, self.axis)[0]

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [b(ShardAllGather(self.shards, self.axis), dy)]


@op
class ShardAllGather(AcrossShards):
    """Every shard gets the shards' inputs, joined along the axis."""

    axis: int = 0

    def infer(self, x: Type) -> Type:
        self.check_group()
        return _gathered(x, self.shards, self.axis)

    def reference(self, x: Array) -> Array:
        """For shards that all hold x."""
        return np.concatenate([x] * self.shards, self.axis)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [b(ShardReduceScatter(self.shards, self.axis), dy)]


@op
class ShardSlice(AcrossShards):
    """Shard i keeps slice i, along the axis, of its own input. Nothing crosses a link."""

    axis: int = 0

    def infer(self, x: Type) -> Type:
        self.check_group()
        return _scattered(x, self.shards, self.axis)

    def reference(self, x: Array) -> Array:
        """For the first shard."""
        return np.split(x, self.shards, self.axis)[0]


@op
class AcrossIpus(Collective):
    """Input i and output i are on the IPU `ipus[i]`. The model must place its nodes, and not pipeline."""

    ipus: tuple[int, ...]

    def input_ipu(self, index: int) -> int:
        return self.ipus[index]

    def output_ipu(self, index: int) -> int:
        return self.ipus[index]

    def operand(self, operands: Sequence[Type]) -> Type:
        """The type of them all."""
        if not len(operands) == len(self.ipus) == len(set(self.ipus)) > 0:
            raise ShapeError(f"{len(operands)} operands need as many different IPUs, not {list(self.ipus)}")
        if len(set(operands)) > 1:
            raise ShapeError(f"operands {', '.join(map(str, operands))} must have one type")
        return operands[0]

    def filled_in(self, b: Builder, node: Node, dys: Sequence[Value | None]) -> list[Value]:
        """A member whose output has no gradient still takes part."""
        places = zip(dys, node.outputs, self.ipus, strict=True)
        return [dy or zeros(b.with_settings(ipu=ipu), y.type) for dy, y, ipu in places]


@op
class AllReduce(AcrossIpus):
    mean: bool = False

    def infer(self, *xs: Type) -> list[Type]:
        return [_summable(self.operand(xs), self.mean)] * len(xs)

    def reference(self, *xs: Array) -> list[Array]:
        return [_total(xs, self.mean) for _ in xs]

    def grad(self, b: Builder, node: Node, *dys: Value | None) -> list[Value]:
        return b.node(self, *self.filled_in(b, node, dys)).outputs


@op
class ReduceScatter(AcrossIpus):
    mean: bool = False
    axis: int = 0

    def infer(self, *xs: Type) -> list[Type]:
        return [_scattered(_summable(self.operand(xs), self.mean), len(xs), self.axis)] * len(xs)

    def reference(self, *xs: Array) -> list[Array]:
        return np.split(_total(xs, self.mean), len(xs), self.axis)

    def grad(self, b: Builder, node: Node, *dys: Value | None) -> list[Value]:
        parts = self.filled_in(b, node, dys)
        if self.mean:
            places = zip(parts, self.ipus, strict=True)
            parts = [b.with_settings(ipu=ipu)(Mul(), dy, 1 / len(parts)) for dy, ipu in places]
        return b.node(AllGather(self.ipus, self.axis), *parts).outputs


@op
class AllGather(AcrossIpus):
    axis: int = 0

    def infer(self, *xs: Type) -> list[Type]:
        return [_gathered(self.operand(xs), len(xs), self.axis)] * len(xs)

    def reference(self, *xs: Array) -> list[Array]:
        return [np.concatenate(xs, self.axis) for _ in xs]

    def grad(self, b: Builder, node: Node, *dys: Value | None) -> list[Value]:
        return b.node(ReduceScatter(self.ipus, False, self.axis), *self.filled_in(b, node, dys)).outputs


def _summable(x: Type, mean: bool) -> Type:
    if mean:
        check_float(x)
    elif x.dtype.kind == "b":
        raise ShapeError(f"{x} cannot be added up")
    return x


def _scattered(x: Type, members: int, axis: int) -> Type:
    check_axes(x, [axis])
    if x.shape[axis] % members:
        raise ShapeError(f"axis {axis} of {x} does not divide among {members} members; pad it first")
    return x.with_shape(resized(x.shape, axis, x.shape[axis] // members))


def _gathered(x: Type, members: int, axis: int) -> Type:
    check_axes(x, [axis])
    return x.with_shape(resized(x.shape, axis, x.shape[axis] * members))


def _total(terms: Sequence[Array], mean: bool) -> Array:
    wide = widened(np.stack(terms))
    return np.asarray(wide.mean(0) if mean else wide.sum(0)).astype(terms[0].dtype)
