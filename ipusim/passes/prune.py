"""Remove what no output and no update depends on."""

from collections.abc import Iterable

from ipusim.ir import Graph, Node, Role


def prune(graph: Graph) -> None:
    erase_dead(graph, graph)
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
        needed = node.op.updates is not None or any(y.consumers or y in returned for y in node.outputs)
        if node in graph and not needed:
            graph.erase(node)
            erased.append(node)
            stack += (x.producer for x in node.inputs if x.producer)
    return erased
