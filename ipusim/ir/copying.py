"""A copy of a graph that passes can change while the original stays as it is."""

from dataclasses import replace
from typing import Any

from ipusim.ir.graph import Graph, Op


def copied(graph: Graph) -> Graph:
    """Of a graph that no pass has run on. It shares the contents of its constants."""
    copies: dict[Graph, Graph] = {}
    for each in (*graph.subgraphs(), graph):
        copies[each] = _copy(each, copies)
    return copies[graph]


def _copy(graph: Graph, regions: dict[Graph, Graph]) -> Graph:
    copy = Graph(graph.name)
    values = {x: replace(x, producer=None, consumers={}) for x in graph.values.values()}
    copy.values = {x.name: x for x in values.values()}
    copy.outputs = {name: values[y] for name, y in graph.outputs.items()}
    nodes = {}
    for node in graph:
        copy.next_id = node.id
        inputs, outputs = [values[x] for x in node.inputs], [values[y] for y in node.outputs]
        op = _with_regions(node.op, regions)
        nodes[node] = copy.add_node(op, inputs, outputs, node.origin, node.settings, node.position)
    copy.next_id = graph.next_id
    for node in graph:
        for later in node.before:
            copy.constrain(nodes[node], nodes[later])
    return copy


def _with_regions(op: Op, regions: dict[Graph, Graph]) -> Op:
    record: Any = op
    changes = {name: regions[x] for name, x in vars(op).items() if isinstance(x, Graph)}
    return replace(record, **changes) if changes else op
