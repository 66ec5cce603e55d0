"""Ops for a model's state: the variables that it hands from one micro-batch to the next."""

from dataclasses import field
from functools import reduce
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
class WriteIntoState(Op):
    """State after a scatter or an `Assign` into a view of it.

    It writes few elements, so the state's readers choose the layout.
    """

    write: Op
    views: tuple[Op, ...] = ()
    reusable: ClassVar[int | None] = 0

    def infer(self, whole: Type, *operands: Type) -> Type:
        self.write.infer(reduce(lambda x, view: view.output_types([x])[0], self.views, whole), *operands)
        return whole

    def reference(self, whole: Array, *operands: Array) -> Array:
        result, places = np.array(whole), np.arange(whole.size).reshape(whole.shape)
        for view in self.views:
            [places] = view.output_arrays([places])
        [result.flat[places]] = self.write.output_arrays([result.flat[places], *operands])
        return result


@op
class Snapshot(Op):
    """A copy of state, for a reader that cannot run before the state changes."""

    reason: str = field(repr=False)

    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: Array) -> Array:
        return np.array(x)
