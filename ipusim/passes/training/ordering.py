"""Make whatever reads a variable run before the op that overwrites it."""

from collections.abc import Iterable

from ipusim.ir import Context, Graph, Node, Value

RUN_ORDER = (Context.OPTIMIZER_FROM_HOST, Context.NORMAL, Context.ACCUMULATE_OUTER)


def order_updates(graph: Graph) -> None:
    """A reader that depends on the update, or runs in a later context, is meant to see the new value."""
    for writer in graph:
        if writer.op.updates is None:
            continue
        turn, earlier = RUN_ORDER.index(writer.settings.context), writer.predecessors()
        readers = [
            reader
            for reader in _readers(writer, writer.inputs[writer.op.updates])
            if reader not in earlier and RUN_ORDER.index(reader.settings.context) <= turn
        ]
        later = downstream([writer]) if readers else set()
        for reader in readers:
            if reader not in later:
                graph.constrain(reader, writer)


def downstream(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that must run after one of them."""
    stack = list(nodes)
    found = set(stack)
    while stack:
        new = [node for node in stack.pop().successors() if node not in found]
        found.update(new)
        stack += new
    return found


def _readers(writer: Node, written: Value) -> dict[Node, None]:
    """The other nodes that read this storage under any name, except the names that `writer` gives it."""
    stack, roots = [written], []
    while stack:
        x = stack.pop()
        shared = _shared_inputs(x.producer) if x.producer else []
        stack += shared
        roots += [] if shared else [x]
    readers: dict[Node, None] = {}
    seen = set(roots)
    while roots:
        x = roots.pop()
        for node in x.consumers:
            if node is not writer and not node.op.is_view:
                readers[node] = None
            if node is not writer and x in _shared_inputs(node) and node.output not in seen:
                seen.add(node.output)
                roots.append(node.output)
    return readers


def _shared_inputs(node: Node) -> list[Value]:
    """Those whose storage the node's first output is."""
    if node.op.is_view:
        return node.inputs
    return [] if node.op.updates is None else [node.inputs[node.op.updates]]
