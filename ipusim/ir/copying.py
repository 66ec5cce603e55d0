"""A copy of a graph that passes can change while the original stays as it is."""

from copy import deepcopy
from dataclasses import fields
from operator import attrgetter
from typing import Any

from ipusim.ir.graph import Graph, Value

_fields_of = attrgetter(*(field.name for field in fields(Value)))


def copied(graph: Graph) -> Graph:
    """Copy a graph that no pass has run on. The copy shares the contents of its constants."""
    memo: dict[int, Any] = {}  # for `deepcopy`, so that what ops share, a region or a scope, stays shared
    for each in (*graph.subgraphs(), graph):
        memo[id(each)] = copy = _copy(each, memo)
    return copy


def _copy(graph: Graph, memo: dict[int, Any]) -> Graph:
    copy = Graph(graph.name)
    copy.programs, copy.places = graph.programs, dict(graph.places)
    values = {x: _unconnected(x) for x in graph.values.values()}
    copy.values = {x.name: x for x in values.values()}
    copy.outputs = {name: values[y] for name, y in graph.outputs.items()}
    nodes = {}
    has_regions = bool(graph.subgraphs()) or any(node.settings.scope for node in graph)
    for node in graph:
        copy.next_id = node.id
        inputs, outputs = [values[x] for x in node.inputs], [values[y] for y in node.outputs]
        op, settings = node.op, node.settings
        if has_regions:  # nothing else in an op or its settings can change
            op, settings = deepcopy(op, memo), settings.but(scope=deepcopy(settings.scope, memo))
        nodes[node] = copy.add_node(op, inputs, outputs, node.origin, settings, node.position)
    copy.next_id = graph.next_id
    for node in graph:
        for later in node.before:
            copy.constrain(nodes[node], nodes[later])
    return copy


def _unconnected(x: Value) -> Value:
    """`dataclasses.replace` takes five times as long."""
    copy = Value(*_fields_of(x))
    copy.producer, copy.consumers = None, {}
    return copy
