"""The Opxs of the forward ops. Each states its work in the tile library's terms; costs follow from that."""

import math

from ipusim import ops, tile, tilelib
from ipusim.dtypes import DType
from ipusim.ir import Node
from ipusim.kernels import expr
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Tensor
from ipusim.tile.tensor import Concatenation

_MOST_NESTED_CONCATS = 32  # each reader walks them all, by recursion


@opx(ops.Identity)
def identity(g: Lowering, node: Node, op: ops.Identity, x: Tensor) -> Tensor:
    return x


@opx(ops.Reshape)
def reshape(g: Lowering, node: Node, op: ops.Reshape, x: Tensor) -> Tensor:
    return x.reshape(op.shape)


@opx(ops.Transpose)
def transpose(g: Lowering, node: Node, op: ops.Transpose, x: Tensor) -> Tensor:
    return x.transpose(op.perm)


@opx(ops.Slice)
def slice_(g: Lowering, node: Node, op: ops.Slice, x: Tensor) -> Tensor:
    return x.slice(op.ranges)


@opx(ops.Broadcast)
def broadcast(g: Lowering, node: Node, op: ops.Broadcast, x: Tensor) -> Tensor:
    return x.broadcast(op.shape)


@opx(ops.Concat)
def concat(g: Lowering, node: Node, op: ops.Concat, *parts: Tensor) -> Tensor:
    joined = tile.concat(parts, op.axis)
    if isinstance(joined.source, Concatenation) and joined.source.nested > _MOST_NESTED_CONCATS:
        return tilelib.copy(g, joined, node.name, "concatenations are nested too deeply to stay a view")
    return joined


@opx(ops.Elementwise)
def elementwise(g: Lowering, node: Node, op: ops.Elementwise, *operands: Tensor) -> Tensor:
    expression = op.expression([x.dtype for x in operands])
    if (first := node.overwrites) is None or not operands[first].is_writable:
        return tilelib.map(g, expression, *operands, name=node.name)
    order = [first, *(index for index in range(len(operands)) if index != first)]
    leaves = [expr.placeholder(order.index(index), x.dtype) for index, x in enumerate(operands)]
    out = operands[first].reshape(node.output.shape)
    tilelib.map_in_place(
        g, expression.substitute(leaves), out, *(operands[i] for i in order[1:]), name=node.name
    )
    return out


_REDUCTIONS = {
    ops.ReduceSum: "add",
    ops.ReduceMean: "add",
    ops.ReduceProd: "multiply",
    ops.ReduceMax: "maximum",
    ops.ReduceMin: "minimum",
}


@opx(*_REDUCTIONS)
def reduce(g: Lowering, node: Node, op: ops.Reduce, x: Tensor) -> Tensor:
    count = math.prod(x.shape[axis] for axis in op.axes)
    scale = (1 / count if count else math.nan) if isinstance(op, ops.ReduceMean) else 1.0
    return tilelib.reduce(g, x, op.axes, _REDUCTIONS[type(op)], scale=scale, name=node.name)


@opx(ops.Softmax)
def softmax(g: Lowering, node: Node, op: ops.Softmax, x: Tensor) -> Tensor:
    return tilelib.softmax(g, x, op.axis, node.name, in_place=node.overwrites == 0)


@opx(ops.LogSoftmax)
def log_softmax(g: Lowering, node: Node, op: ops.LogSoftmax, x: Tensor) -> Tensor:
    return tilelib.log_softmax(g, x, op.axis, node.name, in_place=node.overwrites == 0)


@opx(ops.LayerNormalization)
def normalize(g: Lowering, node: Node, op: ops.LayerNormalization, *operands: Tensor) -> tuple[Tensor, ...]:
    x, scale, bias = operands
    return tilelib.normalize(
        g,
        x,
        scale,
        bias,
        op.axes,
        op.epsilon,
        centred=op.centred,
        replicas=op.replicas,
        in_place=node.overwrites == 0,
        name=node.name,
    )


@opx(ops.MatMul)
def matmul(g: Lowering, node: Node, op: ops.MatMul, a: Tensor, b: Tensor) -> Tensor:
    return product(g, node, a, b, node.output.dtype)


def product(g: Lowering, node: Node, a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """A matmul with the node's settings, which may be one piece of its work."""
    partials, share = g.partials(node), g.memory_proportion(node)
    return tilelib.matmul(g, a, b, dtype=dtype, partials=partials, memory_proportion=share, name=node.name)


@opx(ops.Conv)
def conv(g: Lowering, node: Node, op: ops.Conv, x: Tensor, w: Tensor) -> Tensor:
    return tilelib.conv(
        g,
        x,
        w,
        stride=op.strides,
        padding=op.pads,
        dilation=op.dilations,
        input_dilation=op.input_dilations or 1,
        groups=op.groups,
        dtype=node.output.dtype,
        partials=g.partials(node),
        memory_proportion=g.memory_proportion(node),
        name=node.name,
    )


@opx(ops.MaxPool, ops.AveragePool)
def pool(g: Lowering, node: Node, op: ops.Pool, x: Tensor) -> Tensor:
    kind = "max" if isinstance(op, ops.MaxPool) else "average"
    return tilelib.pool(
        g, x, kind, op.kernel, stride=op.strides, padding=op.pads, dilation=op.dilations, name=node.name
    )


@opx(ops.Gather)
def gather(g: Lowering, node: Node, op: ops.Gather, table: Tensor, indices: Tensor) -> Tensor:
    return tilelib.gather(g, table, indices, op.axis, node.name)


@opx(ops.ScatterAdd)
def scatter_add(
    g: Lowering, node: Node, op: ops.ScatterAdd, table: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    table = scatter_target(g, node, table)
    tilelib.scatter_add(g, table, indices, updates, op.axis, node.name)
    return table


def scatter_target(g: Lowering, node: Node, table: Tensor) -> Tensor:
    """The table if the node may overwrite it, and else a copy, which the scatter will map."""
    if node.overwrites == 0 and table.is_writable:
        return table
    copy = g.variable(table.dtype, table.shape, node.name)
    g.append(tile.Copy(table, copy, "the scatter must leave its operand as it was"))
    return copy
