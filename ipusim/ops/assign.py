"""Ops for a model's state: the variables that it hands from one micro-batch to the next."""

from dataclasses import field
from typing import ClassVar

import numpy as np

from ipusim.dtypes import Array
from ipusim.ir import Op, ShapeError, Type, op


@op
class Assign(Op):
    """The first input is state, and has the value of the second in the next micro-batch.

    All other readers see the old value, so the passes may treat the graph as pure. It writes nothing until
    the scheduler has chosen the moment.
    """

    reusable: ClassVar[int | None] = 0

    def infer(self, old: Type, new: Type) -> Type:
        if old != new:
            raise ShapeError(f"state of {old} cannot take a value of {new}")
        return old

    def reference(self, old: Array, new: Array) -> Array:
        return np.array(new)


@op
class ScatterIntoState(Op):
    """A scatter that overwrites state. It writes few rows, so the state's readers choose the layout."""

    scatter: Op
    reusable: ClassVar[int | None] = 0

    def infer(self, table: Type, indices: Type, updates: Type) -> Type:
        return self.scatter.output_types([table, indices, updates])[0]

    def reference(self, table: Array, indices: Array, updates: Array) -> Array:
        return self.scatter.output_arrays([table, indices, updates])[0]


@op
class Snapshot(Op):
    """A copy of state, for a reader that cannot run before the state changes."""

    reason: str = field(repr=False)

    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: Array) -> Array:
        return np.array(x)
