"""Ops across replicas."""

from typing import ClassVar

import numpy as np

from ipusim.dtypes import Array
from ipusim.ir import Op, Type, op
from ipusim.ops.rules import widened


@op
class ReplicatedAllReduce(Op):
    """Every replica gets the sum of the replicas' inputs, or their mean."""

    replicas: int
    mean: bool = False

    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: Array) -> Array:
        """For replicas that all hold x."""
        return x if self.mean else np.asarray(widened(x) * self.replicas, x.dtype)


@op
class ReplicatedAllReduceInplace(ReplicatedAllReduce):
    updates: ClassVar[int | None] = 0
