"""Which values share storage. Every pass that moves or overwrites something asks here, as does the verifier.

A view is the same storage with the same contents. An overwrite is the same storage with new contents:

    w --Transpose--> t                w and t are aliases: whatever writes one changes the other
    `--Update--> u --Reshape--> r     u and r are aliases too, and `owner` gives w for all four

The answers are read off the graph as it is, so none goes stale.
"""

from collections.abc import Callable, Iterable, Sequence

from ipusim.ir.graph import Graph, Node, Value


def written(node: Node) -> Value | None:
    """The operand whose storage the node's first output takes."""
    return None if node.overwrites is None else node.inputs[node.overwrites]


def views(x: Value) -> dict[Value, None]:
    """The value itself, and all that view it, directly or not."""
    return _descend([x], _viewed)


def overlapping(x: Value) -> dict[Value, None]:
    """All that may overlap it with the same contents: the views of what it is a view of."""
    return _descend(_ascend(x, _viewed), _viewed)


def owners(x: Value) -> list[Value]:
    """The values that its storage was allocated for. A concatenation has several."""
    return _ascend(x, _shared)


def owner(x: Value) -> Value:
    """The one value that its storage was allocated for. A concatenation of several stands for itself."""
    while len(shared := _shared(x)) == 1:
        x = shared[0]
    return x


def readers(values: Iterable[Value]) -> dict[Node, None]:
    """The nodes that touch their contents, which a view does not."""
    return {node: None for x in values for node in x.consumers if not node.op.is_view}


def writers(x: Value) -> list[Node]:
    """The nodes that overwrite its storage from here on, each after the one whose result it overwrites."""
    later = _descend([x], _shared)
    return [y.producer for y in later if y is not x and y.producer and y.producer.overwrites is not None]


def rivals(writer: Node) -> dict[Node, None]:
    """The other nodes that touch the storage which `writer` overwrites, other than through its result."""
    x = written(writer)
    assert x
    if len(x.consumers) == 1 and not _shared(x):  # nothing else sees it
        return {}
    found = readers(_descend(owners(x), lambda y: () if y.producer is writer else _shared(y)))
    del found[writer]
    return found


def borrowed(node: Node, region: Graph) -> list[Value]:
    """The parameters of one of the node's regions that are the storage of its operands, and not copies."""
    return [x for index, x in enumerate(region.inputs) if not node.op.may_overwrite_parameter(index)]


def _viewed(y: Value) -> Sequence[Value]:
    return y.producer.inputs if y.producer and y.producer.op.is_view else ()


def _shared(y: Value) -> Sequence[Value]:
    if not (node := y.producer):
        return ()
    if node.overwrites is not None and y is node.outputs[0]:
        return (node.inputs[node.overwrites],)
    return node.inputs if node.op.is_view else ()


def _ascend(x: Value, parents: Callable[[Value], Sequence[Value]]) -> list[Value]:
    """The ancestors that have no parents."""
    found, seen = [x], {x}
    for y in found:
        for parent in parents(y):
            if parent not in seen:
                seen.add(parent)
                found.append(parent)
    return [y for y in found if not parents(y)]


def _descend(roots: Iterable[Value], parents: Callable[[Value], Sequence[Value]]) -> dict[Value, None]:
    """The roots and their descendants, nearest first."""
    queue = list(roots)
    found = dict.fromkeys(queue)
    for x in queue:
        for node in x.consumers:
            if (y := node.outputs[0]) not in found and x in parents(y):
                found[y] = None
                queue.append(y)
    return found
