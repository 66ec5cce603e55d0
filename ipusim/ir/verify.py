"""The invariants that every pass must leave standing. A failure is a fault in a pass, not in the model."""

from ipusim.ir.aliases import borrowed, overlapping, owners, readers, writers, written
from ipusim.ir.graph import Graph, Node, Value
from ipusim.ir.kinds import Role
from ipusim.ir.settings import RUN_ORDER, Context


class InvalidGraph(AssertionError):
    pass


def verify(graph: Graph) -> None:
    for name, value in graph.values.items():
        _require(value.name == name, value, f"is registered as {name!r}")
        _verify_value(graph, value)
    order = graph.sorted(key=lambda node: node.position)
    for node in order:
        _verify_node(graph, node)
    _verify_overwrites(graph, order)
    if order != graph.sorted():
        raise InvalidGraph(f"the edges of {graph.name} were changed other than through its methods")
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
    if len(graph.programs) > 1:
        program = node.settings.program
        _require(program in graph.programs, node, f"is in the unknown program {program!r}")
        for earlier in node.predecessors():
            _require(earlier.settings.program == program, node, f"follows {earlier} of another program")
    inferred = node.op.output_types([x.type for x in node.inputs])
    _require(inferred == [y.type for y in node.outputs], node, f"gives {inferred}, not {node.outputs}")
    if node.overwrites is not None:
        old, new = node.inputs[node.overwrites].type, node.output.type
        _require((old.dtype, old.size) == (new.dtype, new.size), node, f"overwrites {old} with {new}")
    for region in node.op.regions():
        _require(region in graph.subgraphs(), node, "was given its regions after it was added")
        for x in borrowed(node, region):
            _require(not writers(x), node, f"lends {x} to {region.name}, which overwrites it")


def _verify_overwrites(graph: Graph, order: list[Node]) -> None:
    """In every order that the scheduler could choose, contents are read before they are overwritten."""
    bits = {node: 1 << place for place, node in enumerate(order)}
    ancestors: dict[Node, int] = {}  # as sets of those bits
    for node in order:
        ancestors[node] = 0
        for earlier in node.predecessors():
            ancestors[node] |= bits[earlier] | ancestors[earlier]

    def precedes(first: Node, second: Node) -> bool:
        return bool(ancestors[second] & bits[first]) or _is_in_earlier_section(first, second)

    for writer in order:
        is_update = writer.op.updates is not None
        if not (x := written(writer)) or (is_update and not graph.updates_are_ordered):
            continue
        lost = overlapping(x)
        for reader in readers(lost):
            if reader.settings.program != writer.settings.program:
                continue
            sees_update = is_update and precedes(writer, reader) and _may_follow(writer, reader, lost)
            is_safe = reader is writer or precedes(reader, writer) or sees_update
            _require(is_safe, writer, f"overwrites {x}, which {reader} may not have read yet")
        if not is_update:
            kept = [y for y in lost if graph.is_output(y)]
            kept += [y for y in owners(x) if y.data and not y.is_state]
            _require(not kept, writer, f"overwrites {kept}, which must outlast it")


def _may_follow(update: Node, reader: Node, lost: dict[Value, None]) -> bool:
    """A variable's own name means its latest contents to a later update, and in a later part of the run."""
    return written(reader) in lost or _is_in_earlier_section(update, reader)


def _is_in_earlier_section(first: Node, second: Node) -> bool:
    """Contexts run one after another, and so do the stages of a pipeline for one micro-batch."""
    one, other = first.settings, second.settings
    if one.context is not other.context:
        return RUN_ORDER.index(one.context) < RUN_ORDER.index(other.context)
    in_stages = one.context is Context.NORMAL and one.stage is not None and other.stage is not None
    return in_stages and (one.stage or 0) < (other.stage or 0)


def _require(holds: bool, subject: Node | Value, complaint: str) -> None:
    if not holds:
        raise InvalidGraph(f"{subject} {complaint}")
