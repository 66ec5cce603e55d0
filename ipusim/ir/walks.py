"""Follow a graph's edges, forwards or backwards."""

from collections.abc import Callable, Iterable

from ipusim.ir.graph import Node, Value


def downstream(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that must run after one of them."""
    stack = list(nodes)
    found = set(stack)
    while stack:
        new = [node for node in stack.pop().successors() if node not in found]
        found.update(new)
        stack += new
    return found


def ancestors(wanted: Iterable[Value], is_given: Callable[[Value], bool] = lambda x: False) -> list[Node]:
    """The nodes that make these values from the given ones, in the model's order as far as that can run."""
    found: set[Node] = set()
    stack = list(wanted)
    while stack:
        if (node := (x := stack.pop()).producer) and node not in found and not is_given(x):
            found.add(node)
            stack += node.inputs
    order: dict[Node, None] = {}
    waiting = sorted(found, key=lambda node: (node.position, node.id), reverse=True)
    while waiting:
        makers = (x.producer for x in reversed(waiting[-1].inputs) if x.producer)
        if missing := [node for node in makers if node in found and node not in order]:
            waiting += missing
        else:
            order[waiting.pop()] = None
    return list(order)
