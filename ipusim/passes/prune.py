"""Remove what no output and no update depends on."""

from collections.abc import Iterable

from ipusim import ops
from ipusim.ir import Graph, Node, Role
from ipusim.ops.scopes import End
from ipusim.passes.regions.close import close_regions
from ipusim.passes.regions.trim import trim


def prune(graph: Graph) -> None:
    erase_dead(graph, graph)
    if _trim_regions(graph):
        for region in (region for node in graph for region in node.op.regions()):
            prune(region)
        _trim_regions(graph)  # of the operands that only the pruned parts read
    returned = set(graph.outputs.values())
    for constant in graph.with_role(Role.CONSTANT):
        if not constant.consumers and constant not in returned:
            del graph.values[constant.name]


def erase_dead(graph: Graph, suspects: Iterable[Node]) -> list[Node]:
    """Erase the suspects that nothing needs, then their producers in turn. Returns the erased nodes."""
    returned = set(graph.outputs.values())
    stack, erased = list(suspects), []
    while stack:
        node = stack.pop()
        # An open region may hold an Assign.
        has_effect = node.op.updates is not None or isinstance(node.op, ops.Assign | End)
        needed = has_effect or any(y.consumers or y in returned for y in node.outputs)
        if node in graph and not needed:
            graph.erase(node)
            erased.append(node)
            stack += (x.producer for x in node.inputs if x.producer)
    return erased


def _trim_regions(graph: Graph) -> bool:
    """Returns whether the graph has closed loops or branches."""
    if not any(isinstance(node.op, ops.Loop | ops.If) for node in graph):
        return False
    for node in reversed(graph.sorted()):
        if node in graph and isinstance(node.op, ops.Loop | ops.If):
            trim(graph, node)
            erase_dead(graph, (x.producer for x in node.inputs if x.producer))
    close_regions(graph)
    return True
