"""Make whatever reads a variable run before the op that overwrites it."""

from ipusim import ops
from ipusim.ir import RUN_ORDER, Builder, Graph, Kind, aliases
from ipusim.ir.walks import downstream


def order_updates(graph: Graph) -> None:
    """A reader that depends on the update, or runs in a later context, is meant to see the new value."""
    for writer in graph:
        if writer.op.updates is None or not (rivals := aliases.rivals(writer)):
            continue
        turn, earlier = RUN_ORDER.index(writer.settings.context), writer.predecessors()
        readers = [x for x in rivals if x not in earlier and RUN_ORDER.index(x.settings.context) <= turn]
        later = downstream([writer]) if readers else set()
        for reader in readers:
            if reader not in later:
                graph.constrain(reader, writer)
    graph.updates_are_ordered = True


def snapshot_returned_weights(graph: Graph) -> None:
    """An output that only views a weight or the loss scale would be sent after the update, as they are."""
    for name, y in graph.outputs.items():
        updated = (x for x in aliases.owners(y) if x.is_trained or x.kind is Kind.LOSS_SCALE)
        if any(x.name != name and y in aliases.views(x) for x in updated):
            beside = y.producer or min(y.consumers, key=lambda node: node.id)
            b = Builder(graph, added_by="UpdateOrdering").like(beside)
            graph.outputs[name] = b(ops.Snapshot("a weight is returned"), y, output=f"{y.name}/old")
