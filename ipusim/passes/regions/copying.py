"""Copy a computation into another graph or scope."""

from collections.abc import Iterable
from dataclasses import replace

from ipusim.ir import Builder, Node, Role, Value
from ipusim.ir.walks import ancestors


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
