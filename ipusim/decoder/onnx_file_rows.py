"""Two rewrites of a graph for one prompt: keep only its last token, and run it on a batch."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ipusim import ops
from ipusim.dtypes import resized
from ipusim.errors import Error
from ipusim.ir import Graph, Node, Op, Value
from ipusim.onnx_io.registry import OnnxBuilder
from ipusim.ops.axes import carried_axes
from ipusim.ops.scopes import End, Entry
from ipusim.passes.prune import prune


def only_at(graph: Graph, y: Value, axis: int, index: Value) -> Value:
    """y at one index, which is given as [1]. The look-up moves ahead of the product that makes y."""
    made: dict[tuple[Value, int], Value] = {}

    def narrowed(x: Value, axis: int, reader: Node | None) -> Value:
        if (x, axis) in made:
            return made[x, axis]
        node = x.producer
        is_factor = reader and isinstance(reader.op, ops.MatMul | ops.QuantizedMatMul)
        carried = carried_axes(node.op, [each.shape for each in node.inputs]) if node else []
        sources = [next((i for i in own if own[i] == axis), None) for own in carried]
        is_carried = any(i is not None for i in sources)
        if not node or is_factor or x.type.size < y.type.size or len(node.outputs) > 1 or not is_carried:
            made[x, axis] = _like(graph, reader or node)(ops.Gather(axis), x, index)
            return made[x, axis]
        operands = [
            each if i is None or each.shape[i] == 1 else narrowed(each, i, node)
            for each, i in zip(node.inputs, sources, strict=True)
        ]
        made[x, axis] = _like(graph, node)(_with_one_index(node.op, axis), *operands)
        return made[x, axis]

    return narrowed(y, axis, None)


def _with_one_index(op: Op, axis: int) -> Op:
    match op:
        case ops.Reshape(shape) | ops.Broadcast(shape):
            return replace(op, shape=resized(shape, axis, 1))
        case ops.Slice(ranges):
            return ops.Slice((*ranges[:axis], range(1), *ranges[axis + 1 :]))
    return op


def run_on_batch(graph: Graph, own: Collection[Value], batch: int) -> None:
    """Each row gets its `own` copy of these stored values and inputs, and of all that follows from them.

    Inside, the rows are a new first axis. In those values and in the outputs, they join the old first axis.
    """
    order, rows = graph.sorted(), dict[Value, Value]()
    for x in own:
        name = x.name
        graph.rename(x, f"{name}/row")
        whole = graph.add_value(name, x.type.with_shape(_end_to_end(x, batch)), x.role)
        if reader := next(iter(x.consumers), None):
            rows[x] = _like(graph, reader).reshape(whole, (batch, *x.shape))
    for node in (node for node in order if not rows.keys().isdisjoint(node.inputs)):
        results = _batched(_like(graph, node), node, [rows.get(x) for x in node.inputs], batch)
        for old, new in zip(node.outputs, results, strict=True):
            rows[old], name = new, old.name
            if new.producer and new.producer.id >= node.id and new not in map(rows.get, node.inputs):
                graph.rename(old, f"{name}/row")
                graph.rename(new, name)
    for name, y in graph.outputs.items():
        b = _like(graph, y.producer)
        graph.outputs[name] = b.reshape(
            rows.get(y) or b.broadcast(y, (batch, *y.shape)), _end_to_end(y, batch)
        )
    prune(graph)
    for x in own:
        graph.values.pop(x.name, None)


def _end_to_end(x: Value, batch: int) -> tuple[int, ...]:
    return (batch * x.shape[0], *x.shape[1:])


def _batched(b: OnnxBuilder, node: Node, rows: Sequence[Value | None], batch: int) -> Sequence[Value]:
    """`rows` has None for an operand that all rows share."""
    op, rank = node.op, node.output.type.rank
    given = list(zip(node.inputs, rows, strict=True))
    aligned = [
        b.reshape(row, (batch, *[1] * (rank - x.type.rank), *x.shape)) if row else x for x, row in given
    ]

    def whole(index: int) -> Value:
        return rows[index] or b.broadcast(node.inputs[index], (batch, *node.inputs[index].shape))

    match op:
        case Entry() | End():
            raise Error(f"the loop or branch {node.name!r} depends on the tokens, so it needs a batch of 1")
        case ops.Elementwise() | ops.MatMul() | ops.Identity() | ops.CheckIndices() | ops.Bitcast():
            return [b(op, *aligned)]
        case ops.QuantizedMatMul() if not any(rows[1:]):
            return [b(op, *aligned)]
        case ops.Reshape(shape):
            return [b(ops.Reshape((batch, *shape)), whole(0))]
        case ops.Broadcast(shape):
            return [b(ops.Broadcast((batch, *shape)), *aligned)]
        case ops.Transpose(perm):
            return [b(ops.Transpose((0, *(axis + 1 for axis in perm))), *aligned)]
        case ops.Slice(ranges):
            return [b(ops.Slice((range(batch), *ranges)), *aligned)]
        case ops.Concat(axis) | ops.Softmax(axis) | ops.LogSoftmax(axis):
            return [b(replace(op, axis=axis + 1), *map(whole, range(len(rows))))]
        case ops.Reduce() | ops.LayerNormalization():
            shifted = replace(op, axes=tuple(axis + 1 for axis in op.axes))  # type: ignore[type-var]
            return b.node(shifted, whole(0), *aligned[1:]).outputs
        case ops.TopK() | ops.GatherInRows() | ops.ScatterInRows():
            return b.node(op, *map(whole, range(len(rows)))).outputs
        case ops.Gather(axis) if not rows[1]:
            return [b(ops.Gather(axis + 1), whole(0), node.inputs[1])]
        case ops.Gather(axis) if not rows[0]:
            return [b.move_axis(b(op, node.inputs[0], whole(1)), axis, 0)]
        case ops.Gather(axis):
            tables, indices = b.move_axis(whole(0), axis + 1, 1), whole(1)
            y, listed = b(ops.Gather(0), *_one_table(b, tables, indices)), indices.type.rank
            order = [0, *range(listed, listed + axis), *range(1, listed), *range(listed + axis, rank + 1)]
            return [b.transpose(y, order)]
        case ops.Scatter() | ops.ScatterAdd(0):
            table = whole(0)
            return [b.reshape(b(op, *_one_table(b, table, whole(1)), whole(2)), table.shape)]
    apart = [b.node(op, *(b.pick(row, 0, i) if row else x for x, row in given)).outputs for i in range(batch)]
    return [b.stack(each) for each in zip(*apart, strict=True)]


def _one_table(b: OnnxBuilder, tables: Value, indices: Value) -> tuple[Value, Value]:
    """The rows' tables end to end, and the indices into that."""
    batch, extent, *rest = tables.shape
    starts = b.constant(extent * np.arange(batch).reshape(batch, *[1] * (indices.type.rank - 1)))
    places = b(ops.Add(), b(ops.CheckIndices(extent), indices), starts)
    return b.reshape(tables, (batch * extent, *rest)), places


def _like(graph: Graph, node: Node | None) -> OnnxBuilder:
    if not node:
        return OnnxBuilder(graph)
    return OnnxBuilder(graph, node.name, node.origin.sources, settings=node.settings, position=node.position)
