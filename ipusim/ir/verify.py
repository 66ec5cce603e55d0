"""The invariants that every pass must leave standing. A failure is a fault in a pass, not in the model."""

from ipusim.ir.graph import Graph, Node, Value
from ipusim.ir.kinds import Role


class InvalidGraph(AssertionError):
    pass


def verify(graph: Graph) -> None:
    for name, value in graph.values.items():
        _require(value.name == name, value, f"is registered as {name!r}")
        _verify_value(graph, value)
    for node in graph.sorted():
        _verify_node(graph, node)
    for value in graph.outputs.values():
        _require(graph.values.get(value.name) is value, value, "is an output, but not in the graph")


def _verify_value(graph: Graph, value: Value) -> None:
    produced = value.producer is not None and value.producer in graph and value in value.producer.outputs
    _require(produced == (value.role is Role.RESULT), value, "must have a producer just if it is a result")
    stored = value.role in (Role.CONSTANT, Role.VARIABLE)
    _require(stored == (value.data is not None), value, "must have data just if it is stored")
    for node in value.consumers:
        _require(node in graph and value in node.inputs, value, f"lists {node}, which does not read it")


def _verify_node(graph: Graph, node: Node) -> None:
    for value in (*node.inputs, *node.outputs):
        _require(graph.values.get(value.name) is value, node, f"touches {value}, which is not in the graph")
    for x in node.inputs:
        _require(node in x.consumers, node, f"reads {x}, which does not list it")
    inferred = node.op.output_types([x.type for x in node.inputs])
    _require(inferred == [y.type for y in node.outputs], node, f"gives {inferred}, not {node.outputs}")
    if node.overwrites is not None:
        old, new = node.inputs[node.overwrites].type, node.output.type
        _require((old.dtype, old.size) == (new.dtype, new.size), node, f"overwrites {old} with {new}")


def _require(holds: bool, subject: Node | Value, complaint: str) -> None:
    if not holds:
        raise InvalidGraph(f"{subject} {complaint}")
