"""Ops that check indices, write at them, and find them."""

import numpy as np

from ipusim.dtypes import FLOAT, INT64, Array
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.kernels import indexing
from ipusim.kernels.indexing import Combiner, checked_indices, checked_labels, ranking
from ipusim.ops.elementwise import Mul, mapped
from ipusim.ops.gather import Gather, ScatterAdd
from ipusim.ops.reduce import hit, product_slope
from ipusim.ops.rules import check_one_dtype
from ipusim.ops.views import Broadcast, zeros


@op
class CheckIndices(Op):
    """Indices into an axis, counted from its front. One out of range stops the run."""

    extent: int

    def infer(self, indices: Type) -> Type:
        if indices.dtype.kind not in "iu":
            raise ShapeError(f"indices and labels must be integers, not {indices}")
        return indices.with_dtype(INT64)

    def reference(self, indices: Array) -> Array:
        return checked_indices(indices, self.extent)


@op
class CheckLabels(CheckIndices):
    """A label cannot count from the end, but may be the ignored one."""

    ignored: int | None = None

    def reference(self, indices: Array) -> Array:
        return checked_labels(indices, self.extent, self.ignored)


@op
class Scatter(Op):
    """The table, with each update combined into the row where `Gather(0)` would have read it."""

    combiner: Combiner = "replace"

    def infer(self, table: Type, indices: Type, updates: Type) -> Type:
        return ScatterAdd(0).infer(table, indices, updates)

    def reference(self, table: Array, indices: Array, updates: Array) -> Array:
        result = np.array(table)
        indexing.scatter(self.combiner, result, checked_indices(indices, len(table)), updates)
        return result

    def relatives(self) -> tuple[Op, Op]:
        """The op that reads at the same places, and the one that adds there."""
        return Gather(0), ScatterAdd(0)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        read, add = self.relatives()
        (table, indices, updates), y = node.inputs, node.output

        def at(x: Value) -> Value:
            return b(read, x, indices)

        if self.combiner == "add":
            return [dy, None, at(dy)]
        if self.combiner == "replace":
            return [b(self, dy, indices, zeros(b, updates.type)), None, at(dy)]
        if self.combiner == "multiply":  # the product of the other factors, without dividing by a zero
            factors = b(self, b(Broadcast(y.shape), b.constant(1, y.dtype)), indices, updates)
            nonzero = b(self, table, indices, mapped(b, lambda u: np.where(u == 0, 1, u), updates))
            is_zero = mapped(b, lambda u: (u == 0).astype(FLOAT), updates)
            count = b(add, zeros(b, y.type.with_dtype(FLOAT)), indices, is_zero)
            slope = mapped(b, product_slope, updates, at(y), at(nonzero), at(count), at(dy))
            return [b(Mul(), dy, factors), None, slope]
        kept, taken = (mapped(b, hit, *pair) for pair in ((table, y), (updates, at(y))))
        share = mapped(b, lambda d, ties: d / ties, dy, b(add, kept, indices, taken))
        return [b(Mul(), share, kept), None, b(Mul(), at(share), taken)]


@op
class GatherInRows(Op):
    """np.take_along_axis, on the last axis."""

    def infer(self, table: Type, indices: Type) -> Type:
        rows_agree = 0 < table.rank == indices.rank and table.shape[:-1] == indices.shape[:-1]
        if indices.dtype.kind not in "iu" or not rows_agree or (indices.size and not table.size):
            raise ShapeError(f"{indices} are not indices into each row of {table}")
        return table.with_shape(indices.shape)

    def reference(self, table: Array, indices: Array) -> Array:
        return indexing.gather_in_rows(table, indices)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        table, indices = node.inputs
        return [b(ScatterInRows("add"), zeros(b, table.type), indices, dy), None]


@op
class ScatterInRows(Scatter):
    """The same, where `GatherInRows` would have read."""

    def infer(self, table: Type, indices: Type, updates: Type) -> Type:
        check_one_dtype(table, updates)
        if (expected := GatherInRows().infer(table, indices)) != updates:
            raise ShapeError(f"updates of {table} at {indices} must be {expected}, not {updates}")
        return table

    def reference(self, table: Array, indices: Array, updates: Array) -> Array:
        result = np.array(table)
        indexing.scatter_in_rows(self.combiner, result, indices, updates)
        return result

    def relatives(self) -> tuple[Op, Op]:
        return GatherInRows(), ScatterInRows("add")


@op
class TopK(Op):
    """The k largest or smallest along the last axis, in order, and their positions."""

    k: int
    largest: bool = True

    def infer(self, x: Type) -> tuple[Type, Type]:
        if not x.rank or not 0 <= self.k <= x.shape[-1]:
            raise ShapeError(f"cannot take the top {self.k} of {x}")
        best = x.with_shape((*x.shape[:-1], self.k))
        return best, best.with_dtype(INT64)

    def reference(self, x: Array) -> tuple[Array, Array]:
        positions = ranking(x, self.k, self.largest).astype(INT64)
        return np.take_along_axis(x, positions, -1), positions

    def grad(self, b: Builder, node: Node, dy: Value | None, _: Value | None) -> list[Value | None]:
        return [dy and b(ScatterInRows(), zeros(b, node.inputs[0].type), node.outputs[1], dy)]
