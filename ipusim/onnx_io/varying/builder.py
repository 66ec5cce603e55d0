"""A builder under which the core ops keep padding apart from the elements. Converters need not know of it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT64, Array, is_float, resized
from ipusim.errors import Error
from ipusim.ir import Node, Op, Tag, Value
from ipusim.onnx_io.registry import OnnxBuilder, Operand
from ipusim.onnx_io.varying.lengths import MOST_TABULATED, Extents, Lengths, is_constant, tabulated
from ipusim.ops.axes import carried_axes, leading_axis
from ipusim.ops.rules import normal_range


@dataclass(frozen=True)
class VaryingBuilder(OnnxBuilder):
    lengths: Lengths = field(kw_only=True)

    def node(self, op: Op, *inputs: Value | float, outputs: Sequence[str | Tag | Value] = ()) -> Node:
        operands = [x if isinstance(x, Value) else self._number(x, inputs) for x in inputs]
        if not any(map(self.extents, operands)):
            return self._tabulate(super().node(op, *operands, outputs=outputs))
        if isinstance(op, ops.Concat):
            operands = [x for x in operands if x.type.size] or operands
            if any(op.axis in self.extents(x) for x in operands):
                return self.node(ops.Identity(), self._joined(op.axis, operands), outputs=outputs)
        operands, extents = self._prepared(op, operands)
        node = super().node(op, *operands, outputs=outputs)
        for axis, extent in extents.items():
            if extent.max() == 1 < node.output.shape[axis] and isinstance(
                op, ops.Elementwise | ops.Broadcast
            ):
                self.lengths.check(extent == 1, "an operand is empty for some lengths of the sequence")
        for y in node.outputs:
            self.mark(y, extents, self._zeroed_axes(node))
        return node

    def extent(self, x: Value, axis: int) -> Value:
        return self.from_table(self.lengths.shape(x)[:, axis])

    def known(self, x: Value) -> Array | None:
        return None if self.extents(x) else super().known(x)

    def array(self, x: Operand) -> Array:
        if isinstance(x, Value) and self.lengths.varies(x):
            raise Error(f"{x.name!r} changes with the length of the sequence, which is not supported here")
        return super().array(x)

    def extents(self, x: Value) -> Extents:
        return self.lengths.extents.get(x, {})

    def table_of(self, x: Operand) -> Array:
        """[choices, elements], for numbers that decide a shape."""
        table = self.lengths.tables.get(x) if isinstance(x, Value) else None
        table = self.lengths.repeated(self.array(x)) if table is None else table
        return table.reshape(len(table), table[0].size)

    def from_table(self, table: Array) -> Value:
        """A scalar that holds the table's entry for the length that the run has."""
        if is_constant(table):
            return self.constant(table[0], INT64)
        lengths, key = self.lengths, ("number", self.settings, table.tobytes())
        if key not in lengths.built:
            if is_constant(offsets := table - lengths.choices):
                y = self(ops.Add(), lengths.number, int(offsets[0]))
            else:
                index = self(ops.Sub(), lengths.number, int(lengths.choices[0]))
                y = self(ops.Gather(0), self.constant(table, INT64), index)
            lengths.built[key], lengths.tables[y] = y, table
        return lengths.built[key]

    def mark(self, y: Value, extents: Extents, zeroed: Iterable[int] = ()) -> Value:
        """Give a new value its true extents."""
        if padded := {axis: n for axis, n in extents.items() if (n != y.shape[axis]).any()}:
            self.lengths.extents[y], self.lengths.zeroed[y] = padded, padded.keys() & set(zeroed)
            self.lengths.tables.pop(y, None)
        return y

    def bare(self, x: Value) -> Value:
        """The same tensor without its varying extents, so that ops treat its padding as elements."""
        return super().node(ops.Identity(), x).output if self.extents(x) else x

    def marked(self, x: Value, extents: Extents, zeroed: Iterable[int] = ()) -> Value:
        """The same tensor under other extents."""
        if not self.extents(x) and all((n == x.shape[axis]).all() for axis, n in extents.items()):
            return x
        return self.mark(super().node(ops.Identity(), x).output, extents, zeroed)

    def inside(self, x: Value, axis: int) -> Value:
        """False in the padding of one axis. It broadcasts against x."""
        extent, shape = self.extents(x)[axis], (x.shape[axis], *[1] * (x.type.rank - axis - 1))
        built, key = self.lengths.built, ("inside", self.settings, extent.tobytes(), shape)
        if key not in built:
            built[key] = self(ops.Less(), self.positions(shape, 0), self.from_table(extent))
        return built[key]

    def filled(self, x: Value, axes: Iterable[int] | None = None, number: float = 0) -> Value:
        """With the number in the padding of these axes, or of all."""
        extents = self.extents(x)
        for axis in (axis for axis in (extents if axes is None else axes) if axis in extents):
            zeroed = self.lengths.zeroed[x]
            if number or axis not in zeroed:
                y = self(ops.Where(), self.inside(x, axis), self.bare(x), self.constant(number, x.dtype))
                x = self.mark(y, extents, () if number else {axis, *zeroed})
        return x

    def widened_to(self, x: Value, axis: int, room: int) -> Value:
        """With more padding, if it has less room than this."""
        if x.shape[axis] >= room:
            return x
        zeros = self.full(resized(x.shape, axis, room - x.shape[axis]), 0, x.dtype)
        extents = {axis: self.lengths.shape(x)[:, axis]} | self.extents(x)
        zeroed = self.lengths.zeroed.get(x, set()) | ({axis} - self.extents(x).keys())
        return self.mark(self(ops.Concat(axis), self.bare(x), zeros), extents, zeroed)

    def _tabulate(self, node: Node) -> Node:
        """What turns out to be the same for every length becomes a constant, which any converter can read."""
        tables, y = self.lengths.tables, node.output
        is_small = all(x.type.size <= MOST_TABULATED for x in (*node.inputs, y))
        if not is_small or len(node.outputs) > 1 or tables.keys().isdisjoint(node.inputs):
            return node
        operands = []
        for x in node.inputs:
            if x in tables:
                operands.append(tables[x])
            elif (array := self.known(x)) is not None:
                operands.append(self.lengths.repeated(array))
            else:
                return node
        with np.errstate(all="ignore"):
            table = tabulated(node.op, operands, y.type.rank)
        if is_constant(table):
            return super().node(ops.Identity(), self.constant(table[0], y.dtype))
        tables[y] = table
        return node

    def _prepared(self, op: Op, operands: list[Value]) -> tuple[list[Value], Extents]:
        """Operands whose padding does no harm, and the extents of the result."""
        x, settled = operands[0], set[tuple[int, int]]()  # the operands' axes that the op may mix
        match op:
            case ops.Reshape(shape):
                if (reshaped := self.reshaped_extents(x, shape)) is None:
                    raise Error(f"it would mix the sequence's axis of {x.name!r} with another")
                return operands, reshaped
            case ops.Slice(ranges):
                extents = self.extents(x).items()
                settled = {(0, i) for i, n in extents if max(ranges[i], default=-1) < n.min()}
            case ops.Softmax(axis) | ops.LogSoftmax(axis) if axis in self.extents(x):
                return [self.filled(x, [axis], _least(x))], self.extents(x)
            case ops.ReduceSum() | ops.ReduceProd() | ops.ReduceMax() | ops.ReduceMin():
                operands = [self.filled(x, op.axes, _neutral(op, x))]
                settled = {(0, axis) for axis in op.axes}
            case ops.MatMul():
                terms = [(0, x.type.rank - 1), (1, operands[1].type.rank - 2)]
                if all(axis in self.extents(operands[index]) for index, axis in terms):
                    operands = [self.filled(operands[index], [axis]) for index, axis in terms]
                    self._match(operands, terms)
                    settled = set(terms)
            case ops.Gather() | ops.GatherInRows() | ops.CheckIndices():
                operands[-1] = self.filled(operands[-1])
        sources: dict[int, list[tuple[int, int]]] = {}
        for index, carried in enumerate(carried_axes(op, [x.shape for x in operands])):
            for axis in (axis for axis in self.extents(operands[index]) if (index, axis) not in settled):
                is_cut = isinstance(op, ops.Slice) and len(op.ranges[axis]) < x.shape[axis]
                if axis not in carried or is_cut:
                    name = operands[index].name
                    raise Error(f"{op.type} along the sequence's axis of {name!r} is not supported")
                sources.setdefault(carried[axis], []).append((index, axis))
        return operands, {axis: self._match(operands, places) for axis, places in sources.items()}

    def _match(self, operands: list[Value], places: Sequence[tuple[int, int]]) -> Array:
        """The extent that these axes of the operands share. They get the same room too."""
        first, *others = (self.extents(operands[index])[axis] for index, axis in places)
        for other in others:
            self.lengths.check(
                first == other, "its operands differ in length for some lengths of the sequence"
            )
        room = max(operands[index].shape[axis] for index, axis in places)
        for index, axis in places:
            operands[index] = self.widened_to(operands[index], axis, room)
        return first

    def reshaped_extents(self, x: Value, shape: tuple[int, ...]) -> Extents | None:
        """None unless the padding stays at the end of an axis."""
        extents = {}
        for axis, extent in self.extents(x).items():
            if not x.type.size or (new := leading_axis(x.shape, axis, shape)) is None:
                return None
            extents[new], rest = np.divmod(
                extent * math.prod(x.shape[axis + 1 :]), math.prod(shape[new + 1 :])
            )
            if rest.any():
                return None
        return extents

    def _joined(self, axis: int, parts: Sequence[Value]) -> Value:
        """Each part is written where the elements before it end, into the padding if there is enough."""
        whole = self.filled(parts[0], [axis])
        for part in parts[1:]:
            part = self.filled(part, [axis])
            held, added = (self.lengths.shape(x)[:, axis] for x in (whole, part))
            pair = [
                self.marked(x, {i: n for i, n in self.extents(x).items() if i != axis}) for x in (whole, part)
            ]
            pair, extents = self._prepared(ops.Concat(axis), pair)
            first, second = map(self.bare, pair)
            if axis in self.extents(whole):
                first = self.bare(self.widened_to(first, axis, int(held.max()) + second.shape[axis]))
                places = self(ops.Add(), self.from_table(held), self.positions(second.shape[axis:][:1], 0))
                first, second = (self.move_axis(x, axis, 0) for x in (first, second))
                y = self.move_axis(self(ops.Scatter(), first, places, second), 0, axis)
            else:
                y = self(ops.Concat(axis), first, second)
            whole = self.mark(y, extents | {axis: held + added}, [axis])
        return whole

    def _zeroed_axes(self, node: Node) -> set[int]:
        """The result's axes whose padding is zero, which saves clearing a cache before each product."""
        op, x = node.op, node.inputs[0]
        if isinstance(op, ops.Softmax):
            return {op.axis}
        zeroed = self.lengths.zeroed.get(x, set())
        if isinstance(op, ops.Reshape):
            return {axis for old in zeroed if (axis := leading_axis(x.shape, old, op.shape)) is not None}
        is_scaling = isinstance(op, ops.Mul | ops.Div) and self._is_factor(node.inputs[1])
        if (len(node.inputs) == 1 and (op.is_view or isinstance(op, ops.Cast))) or is_scaling:
            carried = carried_axes(op, [each.shape for each in node.inputs])[0]
            return {carried[axis] for axis in zeroed if axis in carried}
        return set()

    def _is_factor(self, x: Value) -> bool:
        array = self.known(x) if x.type.size == 1 else None
        return array is not None and 0 < abs(array.item()) < math.inf


def _least(x: Value) -> float:
    """The lowest number of x's dtype. It is finite, so that a row of padding makes no NaN."""
    if is_float(x.dtype):
        return -normal_range(x.dtype)[1]
    return 0 if x.dtype.kind == "b" else max(np.iinfo(x.dtype).min, -(2**31))


def _greatest(x: Value) -> float:
    if is_float(x.dtype):
        return normal_range(x.dtype)[1]
    return 1 if x.dtype.kind == "b" else min(np.iinfo(x.dtype).max, 2**31 - 1)


def _neutral(op: ops.Reduce, x: Value) -> float:
    if isinstance(op, ops.ReduceMax):
        return _least(x)
    return _greatest(x) if isinstance(op, ops.ReduceMin) else int(isinstance(op, ops.ReduceProd))
