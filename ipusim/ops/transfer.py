"""Ops that carry a tensor to another IPU, or to a later stage of a pipeline."""

from dataclasses import field

import numpy as np

from ipusim.dtypes import Array
from ipusim.ir import Op, ShapeError, Type, op


@op
class IpuCopy(Op):
    """Each input, from its IPU in `sources`, on the IPU `destination`."""

    sources: tuple[int, ...]
    destination: int
    reason: str = field(default="", repr=False)

    def infer(self, *tensors: Type) -> tuple[Type, ...]:
        if len(tensors) != len(self.sources):
            raise ShapeError(f"{len(tensors)} tensors cannot come from the IPUs {list(self.sources)}")
        return tensors

    def reference(self, *tensors: Array) -> tuple[Array, ...]:
        return tuple(map(np.array, tensors))

    def input_ipu(self, index: int) -> int:
        return self.sources[index]

    def output_ipu(self, index: int) -> int:
        return self.destination


@op
class Stash(Op):
    """A ring that holds the input of each of the last `slots` micro-batches."""

    slots: int

    def infer(self, x: Type) -> Type:
        return x.with_shape((self.slots, *x.shape))

    def reference(self, x: Array) -> Array:
        """For micro-batches that are all alike."""
        return np.stack([x] * self.slots)


@op
class Restore(Op):
    """What a stash holds for the micro-batch that this stage is at."""

    def infer(self, stash: Type) -> Type:
        return stash.with_shape(stash.shape[1:])

    def reference(self, stash: Array) -> Array:
        return np.array(stash[0])
