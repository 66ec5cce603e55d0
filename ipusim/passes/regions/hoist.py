"""Take out of a scan what is the same on every trip.

Nothing leaves a branch or a while loop, which may not run: it could fail, or spoil a gradient with NaN.
"""

from dataclasses import replace

from ipusim.ir import Graph
from ipusim.ops.scopes import End, home_of, scope_of
from ipusim.passes.fold import is_pure


def hoist_invariants(graph: Graph) -> None:
    if not any(isinstance(node.op, End) for node in graph):
        return
    for node in graph.sorted():
        if (scope := scope_of(node)) and is_pure(node):
            homes = {home_of(x) for x in node.inputs}
            while scope and scope.is_certain and scope not in homes:
                scope = scope.parent
            node.settings = replace(node.settings, scope=scope)
