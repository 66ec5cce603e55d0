"""Keep a tensor on the path to the loss, so that it has a gradient to anchor.

Otherwise the forward passes could route its readers round it, or merge it with its like.
"""

from dataclasses import dataclass

from ipusim.dtypes import Array
from ipusim.ir import Builder, Graph, Node, Op, Role, Type, Value


@dataclass(frozen=True)
class Probe(Op):
    """An identity that no pass knows for one. It never reaches the lowering."""

    displaced: str  # what its operand was renamed to, when the probe took that one's name

    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: Array) -> Array:
        return x

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [dy]


def probed(graph: Graph, x: Value) -> Value:
    """What now stands for x, under its name. Inputs and variables are never bypassed."""
    beside = x.producer or next(iter(x.consumers), None)
    if x.role in (Role.INPUT, Role.VARIABLE) or not beside:
        return x
    name = x.name
    graph.rename(x, graph.temporary_name(x))
    y = Builder(graph).like(beside)(Probe(x.name), x, output=name)
    graph.replace(x, y)
    return y


def remove_probes(graph: Graph) -> None:
    for node in graph:
        if isinstance(node.op, Probe):
            x, name = node.inputs[0], node.output.name
            graph.replace(node.output, x)
            graph.erase(node)
            if x.name == node.op.displaced:
                graph.rename(x, name)
