"""Fetch the next node's weights to the I/O tiles while the other tiles compute.

    before   load a,              MatMul a,   load b,                MatMul b,   load c,   MatMul c
    after    load a, prefetch b,  MatMul a,   take b,  prefetch c,   MatMul b,   take c,   MatMul c

The I/O tiles hold one node's weights at a time. What exceeds their room is loaded directly, as before.

Stores are never overlapped. `take` crosses the exchange from the few I/O tiles, so prefetching pays only if
the computation takes longer than that copy, as it does for a large batch.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Value
from ipusim.ops.remote import RemoteLoad, RemotePrefetch
from ipusim.passes.remote.room import Room


def prefetch_weights(graph: Graph, room: Room) -> None:
    for each in (*graph.subgraphs(), graph):
        # A region has the I/O tiles to itself.
        runs = groupby(list(each), lambda node: (node.settings.section, node.settings.ipu, node.op.regions()))
        each.arrange([node for _, nodes in runs for node in _with_prefetches(each, list(nodes), room)])


def _with_prefetches(graph: Graph, nodes: list[Node], room: Room) -> list[Node]:
    places: dict[Node, float] = {node: place for place, node in enumerate(nodes)}
    for earlier, loads in pairwise(_loads_by_reader(nodes)):
        free = places[earlier[-1]]  # from then on, the I/O tiles hold no weight
        if sum(_own_share(load).infer(load.output.type).bytes for load in loads) > room.prefetched:
            continue
        for load in loads:
            views, stored = _views(load.inputs[0])
            if not stored.producer or places.get(stored.producer, -1) < free:
                for node in (*views, *_prefetch(graph, load)):
                    places.pop(node, None)  # ties keep the order of entry
                    places[node] = free + 0.5
    return sorted(places, key=places.__getitem__)


def _loads_by_reader(nodes: list[Node]) -> Iterator[list[Node]]:
    others = (node for node in nodes if not node.op.is_view)
    for are_loads, group in groupby(others, lambda node: isinstance(node.op, RemoteLoad)):
        if are_loads:
            yield list(group)


def _views(x: Value) -> tuple[list[Node], Value]:
    """In order, and what they are views of."""
    views: list[Node] = []
    while x.producer and x.producer.op.is_view:
        views.insert(0, x.producer)
        x = x.producer.inputs[0]
    return views, x


def _own_share(load: Node) -> ops.Slice:
    assert isinstance(load.op, RemoteLoad)
    return load.op.shares(load.output.shape)[0]


def _prefetch(graph: Graph, load: Node) -> list[Node]:
    """The new nodes. The load then reads their result."""
    b, [remote] = Builder(graph, added_by="Prefetch").like(load), load.inputs
    share = b.node(_own_share(load), remote, outputs=[graph.temporary_name(remote)])
    fetch = b.node(RemotePrefetch(), share.output, outputs=[graph.temporary_name(remote)])
    load.inputs.append(remote)
    graph.set_input(load, 1, fetch.output)
    return [share, fetch]
