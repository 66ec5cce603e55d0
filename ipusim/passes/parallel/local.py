"""Make a node do one shard's part of its work. Its operands and the types of its results are that part's."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import UINT32, Array, Shape
from ipusim.ir import Builder, Node, Value
from ipusim.kernels.activations import widen
from ipusim.kernels.trace import key_ahead
from ipusim.ops.elementwise import mapped
from ipusim.ops.loss import LabelledOp
from ipusim.ops.views import reshaped
from ipusim.ops.windows import AveragePoolGrad
from ipusim.passes.parallel.conversions import own_places
from ipusim.passes.parallel.division import Division
from ipusim.passes.parallel.loss import cross_entropy, log_softmax


def localize(b: Builder, node: Node, of_operand: Division | None, of_result: Division | None) -> None:
    """The divisions are those of the node's first operand and of its first result."""
    division = of_result or of_operand
    assert division
    axis, shape = division.axis, node.output.shape
    match node.op:
        case ops.Elementwise() | ops.Formula() as op:
            for index in op.expression([x.dtype for x in node.inputs]).random_keys() or ():
                b.graph.set_input(node, index, _own_key(b, node.inputs[index], shape, division))
        case ops.Reshape() | ops.Broadcast() | AveragePoolGrad() as op:
            node.op = replace(op, shape=shape)
        case ops.Slice(ranges) if of_operand:
            kept = range(of_operand.local(ranges[axis].start), of_operand.local(ranges[axis][-1] + 1))
            node.op = ops.Slice((*ranges[:axis], kept, *ranges[axis + 1 :]))
        case ops.Conv(groups=groups) as op if groups > 1 and axis == 1:
            node.op = replace(op, groups=division.local(groups))
        case ops.NormalizationGrad(affine=affine) as op if affine[axis] > 1:
            node.op = replace(op, affine=division.local_shape(affine))
        case ops.ReduceMean(axes) if axis in axes:
            share = division.own_units / division.units
            mean = b(node.op, *node.inputs)
            _replace(b, node, mapped(b, lambda x: (widen(x) * share).astype(x.dtype), mean))
        case ops.Gather() if not of_result:
            table, indices = node.inputs
            places, is_here = _own_rows(b, indices, division, table)
            _replace(b, node, b(ops.Where(), is_here, b(node.op, table, places), 0))
        case ops.LogSoftmax(classes) if axis == classes:
            _replace(b, node, log_softmax(b, node.inputs[0], division))
        case LabelledOp():
            _replace(b, node, *cross_entropy(b, node, division))
        case ops.ScatterAdd(rows) if axis == rows:
            table, indices, updates = node.inputs
            places, is_here = _own_rows(b, indices, division, table)
            b.graph.set_input(node, 1, places)
            b.graph.set_input(node, 2, b(ops.Where(), is_here, updates, 0))


def _own_key(b: Builder, key: Value, shape: Shape, division: Division) -> Value:
    """The key with which a shard's part draws the random numbers that its elements have in the whole."""
    axis, whole = division.axis, sum(division.segments)
    lengths = np.array([division.local(length) for length in division.segments])
    starts = np.cumsum(division.segments) - division.segments - (np.cumsum(lengths) - lengths)
    if len(lengths) > 1:
        starts, lengths = starts.repeat(lengths), lengths.repeat(lengths)
    rows = np.arange(math.prod(shape[:axis])).reshape(*shape[:axis], 1)

    def table(counts: Array) -> Value:
        elements = (counts * math.prod(shape[axis + 1 :])).astype(UINT32)
        return b.constant(elements.reshape(*counts.shape, *[1] * len(shape[axis + 1 :])))

    def moved(key: Any, first: Any, step: Any, shard: Any) -> Any:
        return key_ahead(key, first + shard.astype(UINT32) * step)

    first = table(rows * (whole - shape[axis]) + starts)
    return mapped(b, moved, key, first, table(lengths), b(ops.ShardIndex()))


def _own_rows(b: Builder, indices: Value, division: Division, table: Value) -> tuple[Value, Value]:
    """Where each row is in this shard's table, or 0; and whether it is there, to broadcast against rows."""
    places = own_places(b, b(ops.CheckIndices(sum(division.segments)), indices), division)
    trailing = [1] * (table.type.rank - 1 - division.axis)
    return b(ops.Max(), places, 0), reshaped(b, b(ops.Greater(), places, -1), (*indices.shape, *trailing))


def _replace(b: Builder, node: Node, *results: Value) -> None:
    """Replace the node by those that have just made these results, which nothing reads yet."""
    for old, new in zip(node.outputs, results, strict=True):
        maker = new.producer
        assert maker
        b.graph.move_constraints(node, b.node(maker.op, *maker.inputs, outputs=[old]))
        b.graph.erase(maker)
    b.graph.erase(node)
