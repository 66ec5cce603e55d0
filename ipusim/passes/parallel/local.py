"""Make a node do one shard's part of its work. Its operands and the types of its results are that part's."""

from dataclasses import replace

from ipusim import ops
from ipusim.ir import Builder, Node, Value
from ipusim.kernels import expr
from ipusim.kernels.activations import widen
from ipusim.kernels.expr import Expr
from ipusim.ops.derivative import compact
from ipusim.ops.elementwise import mapped
from ipusim.ops.loss import LabelledOp
from ipusim.ops.views import reshaped
from ipusim.ops.windows import AveragePoolGrad
from ipusim.passes.parallel.conversions import own_part, own_places
from ipusim.passes.parallel.division import Division
from ipusim.passes.parallel.loss import cross_entropy


def localize(b: Builder, node: Node, division: Division, of_first: bool) -> None:
    """`division` is that of the first operand if it is divided, and else that of the first result."""
    axis, shape = division.axis, node.output.shape
    match node.op:
        case ops.Reshape() | ops.Broadcast() | AveragePoolGrad() as op:
            node.op = replace(op, shape=shape)
        case ops.Slice(ranges):
            kept = range(division.local(ranges[axis].start), division.local(ranges[axis][-1] + 1))
            node.op = ops.Slice((*ranges[:axis], kept, *ranges[axis + 1 :]))
        case ops.Conv(groups=groups) as op if groups > 1 and axis == 1:
            node.op = replace(op, groups=division.local(groups))
        case ops.NormalizationGrad(affine=affine) as op if affine[axis] > 1:
            node.op = replace(op, affine=division.local_shape(affine))
        case ops.ReduceMean(axes) if axis in axes:
            share = division.own_units / division.units
            mean = b(node.op, *node.inputs)
            _replace(b, node, mapped(b, lambda x: (widen(x) * share).astype(x.dtype), mean))
        case ops.Gather(rows) if of_first and axis == rows:
            table, indices = node.inputs
            places, is_here = _own_rows(b, indices, division, table)
            _replace(b, node, b(ops.Where(), is_here, b(node.op, table, places), 0))
        case LabelledOp():
            _replace(b, node, *cross_entropy(b, node, division))
        case ops.ScatterAdd(rows) if axis == rows:
            table, indices, updates = node.inputs
            places, is_here = _own_rows(b, indices, division, table)
            b.graph.set_input(node, 1, places)
            b.graph.set_input(node, 2, b(ops.Where(), is_here, updates, 0))


def draw_whole(b: Builder, node: Node, whole: tuple[int, ...], division: Division) -> None:
    """An element's random number depends on its place in the whole. So a shard draws all, and keeps some."""
    assert isinstance(node.op, ops.Elementwise)
    body, operands = node.op.expression([x.dtype for x in node.inputs]), list(node.inputs)
    if not any(each.op == "uniform" for each in body.nodes()):
        return

    def rebuilt(x: Expr) -> Expr:
        if not any(each.op == "uniform" for each in x.nodes()):
            return x
        if any(operands[each.value].type.size > 1 for each in x.nodes() if each.op == "input"):
            return Expr(x.op, tuple(map(rebuilt, x.args)), x.dtype, x.value)
        draw, used = compact(x, len(operands))
        key, *others = (operands[index] for index in used)
        operands.append(own_part(b, b(ops.Map(draw), b(ops.Broadcast(whole), key), *others), division))
        return expr.placeholder(len(operands) - 1, x.dtype)

    body, used = compact(rebuilt(body), len(operands))
    _replace(b, node, b(ops.Map(body), *(operands[index] for index in used)))


def _own_rows(b: Builder, indices: Value, division: Division, table: Value) -> tuple[Value, Value]:
    """Where each row is in this shard's table, or 0; and whether it is there, to broadcast against rows."""
    places = own_places(b, b(ops.CheckIndices(sum(division.segments)), indices), division)
    trailing = [1] * (table.type.rank - 1 - division.axis)
    return b(ops.Max(), places, 0), reshaped(b, b(ops.Greater(), places, -1), (*indices.shape, *trailing))


def _replace(b: Builder, node: Node, *results: Value) -> None:
    """By the nodes that have just made these results, which nothing reads yet."""
    for old, new in zip(node.outputs, results, strict=True):
        maker = new.producer
        assert maker
        b.graph.move_constraints(node, b.node(maker.op, *maker.inputs, outputs=[old]))
        b.graph.erase(maker)
    b.graph.erase(node)
