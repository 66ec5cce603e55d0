"""Keep the optimiser's state in streaming memory, and fetch each part only for its weight's update."""

import math
from collections.abc import Collection, Iterable

from ipusim.errors import Error
from ipusim.ir import Builder, Context, Graph, Node, Value, aliases
from ipusim.ops.optimizer import TracedTerm
from ipusim.ops.state_location import RemoteLoad, RemoteStore


def offload_state(graph: Graph, state: Iterable[Value], accumulates: bool, anchored: Collection[str]) -> None:
    b = Builder(graph, added_by="OffloadState")
    for x in state:
        readers, writers = list(x.consumers), aliases.writers(x)
        if kept := [y.name for y in (x, *(node.output for node in writers)) if y.name in anchored]:
            raise Error(f"cannot anchor {kept[0]!r}: with offload_state it leaves the tiles; use read()")
        if accumulates and writers[0].settings.context is Context.NORMAL:
            raise Error(
                "offload_state cannot move a velocity that also accumulates every micro-batch's gradient; "
                "it takes no more memory than an accumulator would, so leave offload_state off"
            )
        x.is_remote = True
        loaded = b.like(readers[0], f"{x.name}_load")(RemoteLoad(), x, output=graph.temporary_name(x))
        graph.replace(x, loaded)
        at_once = b.like(writers[-1], f"{x.name}_store").with_settings(priority=math.inf)
        _reuse_once_stored(graph, at_once.node(RemoteStore(), x, writers[-1].output))


def _reuse_once_stored(graph: Graph, store: Node) -> None:
    """The step's direction can take the place of the moment that it is computed from."""
    moment = store.inputs[1]
    match [node for node in moment.consumers if node is not store]:
        case [Node(op=TracedTerm(updates=None), inputs=[first, *_]) as reader]:
            if first is moment and reader.output.type == moment.type:
                reader.overwrites = 0
                graph.constrain(store, reader)
