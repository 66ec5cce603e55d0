"""What is known, for each value of the varying number, about the tensors of a graph."""

from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np

from ipusim import ops
from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.ir import Op, Value

Extents: TypeAlias = dict[int, Array]
"""The table of each axis that varies."""

MOST_TABULATED = 64  # elements of a tensor that may still be a shape


class Lengths:
    def __init__(self, number: Value, choices: range, positions: range) -> None:
        self.number, self.choices = number, np.array(choices)
        self.positions = positions
        """For each choice, how many the model has then seen. Messages speak of these."""
        self.tables: dict[Value, Array] = {number: self.choices}
        """The contents of the small tensors that follow from the number: [choices, *shape]."""
        self.extents: dict[Value, Extents] = {}
        self.zeroed: dict[Value, set[int]] = {}
        """The axes along which the padding is known to be zero."""
        self.built: dict[Hashable, Value] = {}
        """What every layer would otherwise build again."""

    def varies(self, x: object) -> bool:
        return isinstance(x, Value) and (x in self.tables or x in self.extents)

    def shape(self, x: Value) -> Array:
        """[choices, rank]"""
        shape = self.repeated(np.array(x.shape, np.int64)).copy()
        for axis, extent in self.extents.get(x, {}).items():
            shape[:, axis] = extent
        return shape

    def repeated(self, array: Array) -> Array:
        """The table of a constant."""
        return np.broadcast_to(array, (len(self.choices), *array.shape))

    def check(self, holds: Array, problem: str) -> None:
        """Refuse unless `holds` is true for every choice.

        If only the longest lengths fail, the model has run out of positions, and the message says that.
        """
        if holds.all():
            return
        if (first := int(holds.argmin())) > 1 and not holds[first:].any():
            most = self.positions[first - 1]
            raise Error(f"the model has only {most} positions; give a max_length of at most that")
        raise Error(problem)


def is_constant(table: Array) -> bool:
    return bool((table == table[0]).all())


def tabulated(op: Op, operands: Sequence[Array], rank: int) -> Array:
    """The op's result, of this rank, for all choices at once."""
    count = len(operands[0])
    if isinstance(op, ops.Elementwise):
        return op.reference(*(x.reshape(count, *[1] * (rank + 1 - x.ndim), *x.shape[1:]) for x in operands))
    if op.is_view:  # it shows where each element comes from
        starts = np.cumsum([0, *(x[0].size for x in operands)])
        places = [
            start + np.arange(x[0].size).reshape(x.shape[1:])
            for start, x in zip(starts, operands, strict=False)
        ]
        return np.hstack([x.reshape(count, x[0].size) for x in operands])[:, op.output_arrays(places)[0]]
    return np.stack([op.output_arrays(each)[0] for each in zip(*operands, strict=True)])
