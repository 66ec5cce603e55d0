"""A schedule that can take new ordering constraints, at a bounded cost for each.

The method is Pearce and Kelly's dynamic topological sort: only the nodes between the two ends of the new edge
that depend on one, or are needed by the other, change places. Giving up when they are many keeps in-placing
linear in the size of the graph, and keeps the schedule that the scheduler chose for its memory.
"""

from collections.abc import Callable, Collection, Iterable
from itertools import chain

from ipusim.ir import Graph, Node

MOST_VISITS = 256  # edges followed in one search


class Order:
    def __init__(self, graph: Graph) -> None:
        """For a graph that is scheduled."""
        self._places = {node: place for place, node in enumerate(graph)}

    def nodes(self) -> list[Node]:
        return sorted(self._places, key=self._places.__getitem__)

    def put_last(self, node: Node, others: Collection[Node]) -> bool:
        """Move `node` behind the others. Returns False, and moves nothing, if that would need a cycle."""
        places = self._places
        if not (late := [each for each in others if places[each] > places[node]]):
            return True
        first, last = places[node], max(places[each] for each in late)
        delayed = _reach([node], _successors, lambda each: places[each] <= last)
        if delayed is None or any(each in delayed for each in late):
            return False
        advanced = _reach(late, _predecessors, lambda each: places[each] > first)
        if advanced is None or any(_phase(each) != _phase(node) for each in (*advanced, *delayed)):
            return False
        moved = [*sorted(advanced, key=places.__getitem__), *sorted(delayed, key=places.__getitem__)]
        places.update(zip(moved, sorted(places[each] for each in moved), strict=True))
        return True


def _phase(node: Node) -> object:
    """Nothing moves between these: a gradient brought forward would undo recomputation, for one."""
    return node.settings.program, node.settings.context, node.settings.stage, node.settings.backward


def _reach(
    starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], is_between: Callable[[Node], bool]
) -> set[Node] | None:
    stack = list(starts)
    found, visits = set(stack), 0
    while stack:
        for node in neighbours(stack.pop()):
            if (visits := visits + 1) > MOST_VISITS:
                return None
            if node not in found and is_between(node):
                found.add(node)
                stack.append(node)
    return found


def _successors(node: Node) -> Iterable[Node]:
    return chain(*(y.consumers for y in node.outputs), node.before)


def _predecessors(node: Node) -> Iterable[Node]:
    return chain((x.producer for x in node.inputs if x.producer), node.after)
