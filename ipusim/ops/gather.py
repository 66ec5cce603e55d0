"""Look-ups by index, and their adjoint."""

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.ops.rules import check_axes, check_one_dtype, widened
from ipusim.ops.views import zeros


@op
class Gather(Op):
    """np.take: the axes of the indices replace `axis`. A negative index counts from the end."""

    axis: int

    def infer(self, table: Type, indices: Type) -> Type:
        check_axes(table, [self.axis])
        if indices.dtype.kind not in "iu":
            raise ShapeError(f"indices must be integers, not {indices}")
        return table.with_shape((*table.shape[: self.axis], *indices.shape, *table.shape[self.axis + 1 :]))

    def reference(self, table: Array, indices: Array) -> Array:
        try:
            return np.asarray(np.take(table, indices, self.axis))
        except IndexError as error:
            raise Error(f"Gather: {error}") from None

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        table, indices = node.inputs
        return [b(ScatterAdd(self.axis), zeros(b, table.type), indices, dy), None]


@op
class ScatterAdd(Op):
    """The table, with each update added where `Gather` would have read it."""

    axis: int

    def infer(self, table: Type, indices: Type, updates: Type) -> Type:
        check_one_dtype(table, updates)
        if (expected := Gather(self.axis).infer(table, indices)) != updates:
            raise ShapeError(f"updates of {table} at {indices} must be {expected}, not {updates}")
        return table

    def reference(self, table: Array, indices: Array, updates: Array) -> Array:
        result = np.array(widened(table))
        looked_up = range(self.axis, self.axis + indices.ndim)
        rows = np.moveaxis(widened(updates), looked_up, range(indices.ndim))
        np.add.at(np.moveaxis(result, self.axis, 0), indices, rows)
        return result.astype(table.dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        return [dy, None, b(Gather(self.axis), dy, node.inputs[1])]
