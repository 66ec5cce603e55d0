"""Copy a computation into another graph or scope."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ipusim.ir import Builder, Node, Role, Value


def ancestors(wanted: Iterable[Value], is_given: Callable[[Value], bool]) -> list[Node]:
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


class Copier:
    """The copies keep their provenance and IPUs, and take the builder's scope, stage and direction."""

    def __init__(self, b: Builder, given: Iterable[tuple[Value, Value]]) -> None:
        self._b = b
        self._copies = dict(given)

    def copy(self, wanted: Iterable[Value]) -> list[Value]:
        wanted = list(wanted)
        for node in ancestors(wanted, self._copies.__contains__):
            self._copy_node(node)
        return list(map(self._copy_of, wanted))

    def _copy_node(self, node: Node) -> None:
        graph, here = self._b.graph, self._b.settings
        backward = here.backward or node.settings.backward
        settings = replace(node.settings, scope=here.scope, stage=here.stage, backward=backward)
        inputs = list(map(self._copy_of, node.inputs))
        outputs = [graph.add_value(y.name, y.type, Role.RESULT) for y in node.outputs]
        graph.add_node(node.op, inputs, outputs, node.origin, settings, self._b.position)
        for y, copy in zip(node.outputs, outputs, strict=True):
            self._copies.setdefault(y, copy)

    def _copy_of(self, x: Value) -> Value:
        if x not in self._copies:
            assert x.role is Role.CONSTANT, f"{x} was not given"
            self._copies[x] = self._b.graph.add_value(x.name, x.type, Role.CONSTANT, x.data)
            self._copies[x].sharding = x.sharding
            self._copies[x].initializer = False
        return self._copies[x]
