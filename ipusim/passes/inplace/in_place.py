"""Let ops write their result over an operand that nothing needs any more.

The variants are tried from the highest priority down. On a tie, the newer op and then the left operand come
first. One is refused if its operand is:

- a weight, a constant, an optimiser scalar, an output or an anchor, under any view;
- a value that a loop or a branch reads from outside it;
- any view but a reshape or an identity, or another operand of the same op too, as in x + x;
- made or read in another part of the program, such as another pipeline stage or the update;
- read by an op that cannot be moved ahead of the writer.

An op may overwrite a tensor once all its other readers, under any view, have run. The result is a new tensor
with readers of its own, all later still, so a chain of overwrites needs no further check.
"""

from ipusim import ops
from ipusim.ir import Context, Graph, Node, Role, Value, aliases
from ipusim.ops.transfer import IpuCopy
from ipusim.passes.inplace.order import MOST_VISITS, Order
from ipusim.passes.inplace.variants import offered, priority

# Through any other view the result would be scattered, repeated, or keep a larger tensor alive.
_WHOLE_VIEWS = (ops.Identity, ops.Reshape)


def in_place(graph: Graph) -> None:
    _InPlacer(graph, kept=set(), is_called=False).run()
    for region, nodes in graph.holders().items():
        in_place_in_region(region, {x for node in nodes for x in aliases.borrowed(node, region)})


def in_place_in_region(region: Graph, kept: set[Value]) -> None:
    """`kept` has the parameters that are the caller's own storage."""
    _InPlacer(region, kept, is_called=True).run()


class _InPlacer:
    def __init__(self, graph: Graph, kept: set[Value], is_called: bool) -> None:
        self._graph, self._kept, self._is_called = graph, kept, is_called
        self._order = Order(graph)
        self._returned = set(graph.outputs.values())
        self._viewed: dict[Value, Value] = {}  # the tensor of which a value is a whole view
        for node in graph:
            if isinstance(node.op, _WHOLE_VIEWS):
                self._viewed[node.output] = self._viewed.get(node.inputs[0], node.inputs[0])

    def run(self) -> None:
        candidates = [
            (priority(node, index), node, index)
            for node in self._graph
            if "InPlace" not in node.settings.excluded_patterns
            for index in offered(node)
        ]
        for rank, node, index in sorted(candidates, key=lambda each: (-each[0], -each[1].id, each[2])):
            if rank > 0 and node.overwrites is None:
                self._try(node, index)
        self._graph.arrange(self._order.nodes())

    def _try(self, node: Node, index: int) -> None:
        tensor = self._viewed.get(node.inputs[index], node.inputs[index])
        if not self._is_scratch(tensor, node) or len(tensor.consumers) > MOST_VISITS:
            return
        views = aliases.views(tensor)
        if not self._returned.isdisjoint(views) or sum(x in views for x in node.inputs) > 1:
            return
        readers = [each for each in aliases.readers(views) if each is not node]
        if all(self._can_go_first(n, node, views) for n in readers) and self._order.put_last(node, readers):
            node.overwrites = index
            for reader in readers:
                self._graph.constrain(reader, node)

    def _is_scratch(self, tensor: Value, writer: Node) -> bool:
        """Whether it is made afresh each time that the writer runs, in storage of its own."""
        if tensor.role is Role.INPUT:
            return tensor not in self._kept and writer.settings.context is Context.NORMAL
        maker = tensor.producer
        if not maker or maker.op.is_view or tensor.kind.is_optimizer_scalar:
            return False
        is_updated = maker.op.updates is not None and tensor is maker.output
        return not (is_updated or aliases.owner(tensor).is_state) and _run_together(maker, writer)

    def _can_go_first(self, reader: Node, writer: Node, views: dict[Value, None]) -> bool:
        if aliases.written(reader) in views:
            return False
        if self._is_called and not self._returned.isdisjoint(reader.outputs):
            return False
        return _run_together(reader, writer)


def _run_together(node: Node, writer: Node) -> bool:
    """Whether the node runs once for each run of the writer, on the same micro-batch, where it is scheduled.

    A pipeline makes all its copies together, at the end of the cycle.
    """
    own, theirs = node.settings, writer.settings
    if (own.context, own.stage) != (theirs.context, theirs.stage):
        return False
    return own.stage is None or not isinstance(node.op, IpuCopy)
