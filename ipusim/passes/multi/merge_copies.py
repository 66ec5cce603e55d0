"""Let the copies that one node waits for share an exchange."""

from ipusim import ops
from ipusim.ir import Builder, Graph, Node


def merge_copies(graph: Graph) -> None:
    """Not for pipelines, whose copies all share one exchange already."""
    if not any(isinstance(node.op, ops.IpuCopy) for node in graph):
        return
    order = graph.sorted()
    turn = {node: index for index, node in enumerate(order)}
    for node in order:
        by_destination: dict[int, list[Node]] = {}
        for copy in dict.fromkeys(x.producer for x in node.inputs):
            # A copy that must precede an earlier update cannot wait for the others.
            if copy and isinstance(copy.op, ops.IpuCopy) and len(copy.inputs) == 1:
                first = min(turn.get(each, len(turn)) for each in copy.successors())
                if first == turn[node]:
                    by_destination.setdefault(copy.op.destination, []).append(copy)
        for destination, copies in by_destination.items():
            if len(copies) > 1 and len({copy.settings.context for copy in copies}) == 1:
                _merge(graph, copies, destination, node)


def _merge(graph: Graph, copies: list[Node], destination: int, reader: Node) -> None:
    parts = [copy.op for copy in copies if isinstance(copy.op, ops.IpuCopy)]
    op = ops.IpuCopy(
        tuple(each.sources[0] for each in parts), destination, "; ".join(x.reason for x in parts)
    )
    b = Builder(graph, added_by="MergeCopies").like(copies[0]).but(position=reader.position)
    merged = b.node(op, *(copy.inputs[0] for copy in copies), outputs=[copy.output for copy in copies])
    for copy in copies:
        graph.move_constraints(copy, merged)
        graph.erase(copy)
