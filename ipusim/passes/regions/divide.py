"""Divide an open conditional among the pipeline stages that its nodes are in.

    y = If(c) { a = f(x)  |  y = g(a) }     ->     a = If(c) { f(x) } else { 0 }  |  y = If(c) { g(a) }

A loop cannot be divided so, since its first stage would wait for its last on every trip.
"""

from collections import defaultdict

from ipusim.ir import Builder, Graph, Node
from ipusim.ir.walks import ancestors
from ipusim.ops.scopes import End, EndIf, EndLoop, OpenIf, Scope, enclosing, scope_of
from ipusim.ops.views import zeros
from ipusim.passes.multi.placement import put


def divide_branches(graph: Graph) -> None:
    ends = [node for node in graph if isinstance(node.op, End) and node.settings.stage is not None]
    for end in ends:
        if isinstance(end.op, EndLoop):  # its entries are part of it
            for x in end.op.split(end.inputs)[0]:
                assert x.producer
                put(x.producer, end.settings.ipu, end.settings.stage)
    for end in sorted(ends, key=lambda node: -len(list(enclosing(scope_of(node))))):
        if isinstance(end.op, EndIf):
            parts: dict[int, list[Node]] = defaultdict(list)
            for node in graph:
                if scope_of(node) in end.op.scopes and node.settings.stage != end.settings.stage:
                    parts[node.settings.stage or 0].append(node)
            for stage in sorted(parts):
                _take_out(graph, end, end.op.scopes, parts[stage])


def _take_out(graph: Graph, end: Node, scopes: tuple[Scope, ...], part: list[Node]) -> None:
    """Give the nodes of one stage a conditional of their own."""
    last, predicate = max(part, key=lambda node: node.position), end.inputs[0]
    ipu, stage = last.settings.ipu, last.settings.stage or 0
    for node in ancestors([predicate], lambda x: not x.producer or (x.producer.settings.stage or 0) <= stage):
        put(node, ipu, stage)
    b = Builder(graph, added_by="DivideBranches").like(end).but(position=last.position)
    choice = OpenIf(b.with_settings(ipu=ipu, stage=stage), predicate)
    readers = {
        y: [x for x in y.consumers if x.settings.stage != stage] for node in part for y in node.outputs
    }
    leaving = [y for y, later in readers.items() if later]

    results = []
    for scope, inside in zip(scopes, choice.branches, strict=True):
        own = {node for node in part if scope_of(node) is scope}
        for node in own:
            node.settings = node.settings.but(scope=inside.settings.scope)
            for nested in node.op.scopes if isinstance(node.op, End) else ():
                nested.parent = scope_of(node)
        results.append([y if y.producer in own else zeros(inside, y.type) for y in leaving])
    for old, new in zip(leaving, choice.end(results[0], results[1]), strict=True):
        graph.redirect(readers[old], old, new)
