"""Ops that divide optimiser state among replicas.

Unlike an ordinary reduce-scatter's, a weight's shards are no slices of it. Each tile divides its own
elements, so nothing is rearranged, and only element-wise work and norms can be done on a shard.
"""

from typing import ClassVar

from ipusim.ir import Op, ShapeError, Type, op
from ipusim.ops.collective import Collective


def shard_type(whole: Type, replicas: int) -> Type:
    """Flat, and padded with zeros so that every replica has as much."""
    return whole.with_shape((-(-whole.size // replicas),))


@op
class ReplicaShard(Op):
    """This replica's shard of a tensor that all replicas hold. The weight only says how to divide it."""

    replicas: int

    def infer(self, x: Type, weight: Type) -> Type:
        return shard_type(x, self.replicas)


@op
class ScatterGradient(Collective):
    """This replica's shard of the sum or mean of a gradient. The weight only says how to divide it."""

    replicas: int
    mean: bool = False

    def infer(self, gradient: Type, weight: Type) -> Type:
        if gradient.shape != weight.shape:
            raise ShapeError(f"{gradient} is no gradient of {weight}")
        return shard_type(gradient, self.replicas)


@op
class GatherWeight(Collective):
    """Overwrite the first input with the replicas' shards."""

    updates: ClassVar[int | None] = 0
    replicas: int

    def infer(self, whole: Type, shard: Type) -> Type:
        if shard != shard_type(whole, self.replicas):
            raise ShapeError(f"{shard} is not one of {self.replicas} shards of {whole}")
        return whole
