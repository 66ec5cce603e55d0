"""Build the loop of one part of an attention, and put it in the place of that part's nodes."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, UINT32, Array, Shape, resized
from ipusim.ir import Builder, Graph, Node, Op, Settings, Type, Value, joint_sources
from ipusim.kernels.trace import key_ahead
from ipusim.ops.elementwise import mapped
from ipusim.ops.pieces import InPieces
from ipusim.ops.regions import TRIP
from ipusim.ops.views import reshaped, zeros
from ipusim.passes.attention.axes import Axes
from ipusim.passes.attention.find import Attention, Part, Result
from ipusim.passes.fuse import fuse_elementwise
from ipusim.passes.inplace.in_place import in_place_in_region
from ipusim.passes.prune import erase_dead, prune
from ipusim.passes.schedule import schedule
from ipusim.passes.simplify import merge_common_subexpressions

_Operands: TypeAlias = dict[Value, Callable[[Builder], Value]]
"""By the body's parameter, how to make the loop's operand."""


class Loop:
    """If the pieces do not divide the queries, the first rows come again to fill the last piece."""

    def __init__(self, attention: Attention, part: Part, rows: int) -> None:
        self._attention, self._part, self._nodes, self._rows = attention, part, part.nodes, rows
        self._queries, self._trips = attention.queries, -(-attention.queries // rows)
        self._b = Builder(Graph("piece"))
        self._trip = self._b.input("trip", TRIP)
        self._carried: _Operands = {}
        self._scanned: _Operands = {}
        self._captured: _Operands = {}
        self._pieces: dict[tuple[Value, int | None], Value] = {}
        self._tables: dict[Hashable, Value] = {}
        self._results = sorted(part.results, key=lambda result: result.axis is not None)
        body = self._b.graph
        body.outputs = {f"result{index}": self._result(each) for index, each in enumerate(self._results)}
        parameters = self._trip, *self._carried, *self._scanned, *self._captured
        body.values = {x.name: x for x in parameters} | body.values  # which sets their order

    def take_over(self, known: dict[Hashable, ops.Scan]) -> None:
        """`known` has the loops so far, by their structure."""
        graph, first, nodes = self._attention.graph, self._part.results[0].node, self._nodes
        name = self._attention.softmax.name + "_grad" * first.settings.backward
        b = Builder(graph, added_by="AttentionInPieces").like(first, name).but(sources=joint_sources(nodes))
        if (structure := self._structure()) not in known:
            known[structure] = self._finished()
        operands = (make(b) for make in (self._carried | self._scanned | self._captured).values())
        loop = b.node(InPieces(known[structure]), *operands)
        for (node, axis, _), y in zip(self._results, loop.outputs, strict=True):
            whole = y if axis is None else self._joined(b, y, axis)
            dtype, shape = node.output.dtype, node.output.shape
            b.node(ops.Reshape(shape) if y.dtype == dtype else ops.Cast(dtype), whole, outputs=node.outputs)
            graph.erase(node)
        erase_dead(graph, nodes)

    def _finished(self) -> ops.Scan:
        body = self._b.graph
        for step in (merge_common_subexpressions, fuse_elementwise, prune, schedule):
            step(body)
        in_place_in_region(body, kept={self._trip, *self._captured})
        return ops.Scan(body, len(self._carried), len(self._scanned), self._trips)

    def _structure(self) -> Hashable:
        """The body's names are those of its ops, and so are alike in every layer."""
        body = self._b.graph
        values = tuple((x.name, x.type, repr(x.scalar())) for x in body.values.values())
        nodes = tuple((node.op, node.settings, *(x.name for x in node.inputs)) for node in body)
        results = tuple(y.name for y in body.outputs.values())
        return self._trips, len(self._carried), len(self._scanned), values, nodes, results

    def _result(self, result: Result) -> Value:
        node, axis, axes = result
        if (node.output, axis) in self._part.inside:
            return self._piece(node.output, axis)
        if axis is not None:
            return self._made(node, axis, axes)
        operands = list(map(self._piece, node.inputs, axes))
        if self._queries % self._rows:
            index = min(range(len(operands)), key=lambda index: operands[index].type.size)
            operands[index] = self._without_filling(operands[index], axes[index] or 0)
        wide = FLOAT if node.output.dtype.itemsize < FLOAT.itemsize else node.output.dtype  # to round once
        if isinstance(node.op, ops.MatMul):
            term = self._like(node)(ops.MatMul(wide), *operands)
        else:
            term = self._b(node.op, self._b(ops.Cast(wide), *operands))
        total = self._parameter(self._carried, term.type, partial(zeros, type=term.type))
        return self._b(ops.Add(), total, term)

    def _piece(self, x: Value, axis: int | None) -> Value:
        if (x, axis) not in self._pieces:
            if axis is None and x.scalar() is not None:
                piece = self._b.constant(np.full(x.shape, x.scalar(), x.dtype))
            elif axis is None:
                piece = self._parameter(self._captured, x.type, lambda b: x)
            elif x.producer and (x, axis) in self._part.inside:
                piece = self._made(x.producer, axis, self._part.inside[x, axis])
            else:
                type = x.type.with_shape(self._shape(x, axis))
                piece = self._parameter(self._scanned, type, partial(self._stack, x=x, axis=axis))
            self._pieces[x, axis] = piece
        return self._pieces[x, axis]

    def _made(self, node: Node, axis: int, axes: Axes) -> Value:
        operands, shape = list(map(self._piece, node.inputs, axes)), self._shape(node.output, axis)
        op: Op = node.op
        if isinstance(op, ops.Reshape | ops.Broadcast):
            op = replace(op, shape=shape)
        elif isinstance(op, ops.Slice):
            op = ops.Slice((*op.ranges[:axis], range(shape[axis]), *op.ranges[axis + 1 :]))
        elif isinstance(op, ops.Elementwise):
            for index in op.expression([x.dtype for x in node.inputs]).random_keys() or ():
                operands[index] = self._key(operands[index], shape, axis)
        return self._like(node)(op, *operands)

    def _key(self, key: Value, shape: Shape, axis: int) -> Value:
        """The key with which a piece draws the random numbers that its elements have in the whole."""
        if key.producer and isinstance(key.producer.op, ops.Broadcast):
            return self._b(ops.Broadcast(shape), self._key(key.producer.inputs[0], shape, axis))
        rows, stride = self._rows, math.prod(shape[axis + 1 :])
        blocks = np.arange(math.prod(shape[: axis + 1])).reshape(shape[: axis + 1]) // rows
        blocks = blocks[..., :1] if shape[axis] == rows else blocks
        skipped = (blocks * (self._queries - rows) * stride).astype(UINT32)
        skipped = skipped.reshape(skipped.shape + (1,) * (len(shape) - axis - 1))

        def moved(key: Any, skipped: Any, trip: Any) -> Any:
            return key_ahead(key, skipped + trip.astype(UINT32) * (rows * stride))

        return mapped(self._b, moved, key, self._table(self._captured, skipped, skipped.shape), self._trip)

    def _without_filling(self, x: Value, axis: int) -> Value:
        is_real = np.arange(self._trips * self._rows).reshape(self._trips, self._rows) < self._queries
        shape = (x.shape[axis], *[1] * (x.type.rank - axis - 1))
        table = np.tile(is_real, x.shape[axis] // self._rows).reshape(self._trips, *shape)
        return self._b(ops.Where(), self._table(self._scanned, table, shape), x, 0)

    def _table(self, kind: _Operands, table: Array, shape: Shape) -> Value:
        if (key := (table.dtype, shape, table.tobytes())) not in self._tables:
            self._tables[key] = self._parameter(kind, Type(table.dtype, shape), lambda b: b.constant(table))
        return self._tables[key]

    def _parameter(self, kind: _Operands, type: Type, operand: Callable[[Builder], Value]) -> Value:
        kind[parameter := self._b.input("operand", type)] = operand
        return parameter

    def _like(self, node: Node) -> Builder:
        own = node.settings
        return self._b.but(settings=Settings(partials=own.partials, memory_proportion=own.memory_proportion))

    def _shape(self, x: Value, axis: int) -> Shape:
        return resized(x.shape, axis, x.shape[axis] // self._queries * self._rows)

    def _stack(self, b: Builder, x: Value, axis: int) -> Value:
        """x cut into its pieces, with a new first axis for the trips."""
        inner = math.prod(x.shape[axis + 1 :])
        outer = x.type.size // self._queries // inner
        rows = reshaped(b, x, (outer, self._queries, inner))
        if filling := -self._queries % self._rows:
            rows = b(ops.Concat(1), rows, b(ops.Slice.along(rows.shape, 1, range(filling)), rows))
        if outer > 1:
            rows = b(ops.Transpose((1, 0, 2, 3)), reshaped(b, rows, (outer, self._trips, self._rows, inner)))
        return reshaped(b, rows, (self._trips, *self._shape(x, axis)))

    def _joined(self, b: Builder, stack: Value, axis: int) -> Value:
        """The inverse of `_stack`. The axes before and after the queries each become one."""
        inner = math.prod(stack.shape[axis + 2 :])
        outer = stack.type.size // (self._trips * self._rows * inner)
        rows = b(ops.Transpose((1, 0, 2, 3)), reshaped(b, stack, (self._trips, outer, self._rows, inner)))
        rows = reshaped(b, rows, (outer, self._trips * self._rows, inner))
        return b(ops.Slice.along(rows.shape, 1, range(self._queries)), rows)
