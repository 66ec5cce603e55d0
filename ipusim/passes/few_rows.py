"""Run a decoder's small products of one tensor side by side, such as query, key and value.

A product of up to 32 rows by a stored weight costs little but its steps and its weight. So in inference with
state, those that read one tensor share their steps, and one whose weight is also a table chooses its layout.
"""

import math
from collections import defaultdict

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Role, Settings, Value, aliases, joint_sources
from ipusim.ops.few_rows import GatherWhereHeld, SideBySide
from ipusim.ops.quantized import QuantizedMatMul

_FEW = 32  # rows


def arrange_few_rows(graph: Graph) -> None:
    siblings: defaultdict[tuple[Value, Settings], list[Node]] = defaultdict(list)
    for node in filter(_is_of_few_rows, graph.sorted()):
        _leave_layout_to(node)
        if not (node.after or node.before):
            siblings[node.inputs[0], node.settings].append(node)
    for nodes in siblings.values():
        if len(nodes) > 1:
            _join(graph, nodes)


def _is_of_few_rows(node: Node) -> bool:
    if type(node.op) not in (ops.MatMul, QuantizedMatMul) or not node.output.type.size:
        return False
    weights = (x for operand in node.inputs[1:] for x in aliases.owners(operand))
    is_stored = all(x.role is Role.CONSTANT and not x.is_remote for x in weights)
    return is_stored and math.prod(node.output.shape[:-1]) <= _FEW


def _leave_layout_to(product: Node) -> None:
    for reader in (x for w in product.inputs[1:] for x in aliases.readers(aliases.overlapping(w))):
        if type(reader.op) is ops.Gather and reader.output.type.size:
            reader.op = GatherWhereHeld(reader.op.axis)


def _join(graph: Graph, nodes: list[Node]) -> None:
    b = Builder(graph).like(nodes[0]).but(sources=joint_sources(nodes))
    op = SideBySide(tuple(node.op for node in nodes), tuple(len(node.inputs) - 1 for node in nodes))
    weights = (x for node in nodes for x in node.inputs[1:])
    b.node(op, nodes[0].inputs[0], *weights, outputs=[node.output for node in nodes])
    for node in nodes:
        graph.erase(node)
