"""Merge connected element-wise nodes into one Map, which stores no temporaries."""

from dataclasses import dataclass

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Value, aliases, joint_sources
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.passes.matching import expression_of

MOST_OPERATIONS = 32  # in one expression, whose temporaries should stay in registers


@dataclass(eq=False)
class _Group:
    members: list[Node]  # the one whose result is wanted, then its producers, last first
    operations: int


def fuse_elementwise(graph: Graph) -> None:
    returned = set(graph.outputs.values())
    overwritten = {y for node in graph if (x := aliases.written(node)) for y in aliases.overlapping(x)}
    groups: dict[Node, _Group] = {}
    for node in reversed(graph.sorted()):
        if not isinstance(node.op, ops.Elementwise) or node.overwrites is not None:
            continue
        if node.settings.inplace_priorities:  # they name this op's variants, which a Map would not have
            continue
        operations = sum(bool(each.args) for each in expression_of(node).nodes())
        # Joining a group delays the node, which a constraint or an update of what it reads may forbid.
        movable = not (node.after or node.before or node.output in returned) and overwritten.isdisjoint(
            node.inputs
        )
        group = _group_of_readers(node, groups) if movable else None
        if group and group.operations + operations <= MOST_OPERATIONS:
            group.members.append(node)
            group.operations += operations
        else:
            group = _Group([node], operations)
        groups[node] = group
    for group in dict.fromkeys(groups.values()):
        if len(group.members) > 1:
            _merge(graph, group.members[::-1])


def _group_of_readers(node: Node, groups: dict[Node, _Group]) -> _Group | None:
    """The group that holds every reader, if the node can join it without being computed more often."""
    candidates = {groups.get(reader) for reader in node.output.consumers}
    if len(candidates) != 1 or not (group := candidates.pop()):
        return None
    root = group.members[0]
    return (
        group if root.settings == node.settings and root.output.type.size == node.output.type.size else None
    )


def _merge(graph: Graph, members: list[Node]) -> None:
    operands: list[Value] = []
    expressions: dict[Value, Expr] = {}
    for node in members:
        for x in node.inputs:
            if x not in expressions:
                expressions[x] = expr.placeholder(len(operands), x.dtype)
                operands.append(x)
        expressions[node.output] = expression_of(node).substitute([expressions[x] for x in node.inputs])
    root = members[-1]
    b = Builder(graph, added_by=root.origin.added_by).like(root).but(sources=joint_sources(members))
    graph.move_constraints(root, b.node(ops.Map(expressions[root.output]), *operands, outputs=[root.output]))
    for node in reversed(members):
        graph.erase(node)
