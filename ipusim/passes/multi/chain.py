"""A forward graph as a chain of pieces that are never split. A stage is a run of pieces.

piece    0       1       2       3
      |-------|-------|-------|-------|
cut   0       1       2       3       4
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ipusim import ops
from ipusim.dtypes import Array
from ipusim.ir import Graph, Node, Role, Value, aliases
from ipusim.ops.scopes import EndLoop, Entry, Scope, enclosing, scope_of
from ipusim.passes.fold import SMALL
from ipusim.passes.multi.placement import Placement, computes, crossing_bytes, streamed_nodes

_MOST_CUTS = 400  # the search's tables are the square of this


class Split(NamedTuple):
    stage_ipus: tuple[int, ...]
    cuts: tuple[int, ...]  # from 0 to the number of pieces


class Tie(NamedTuple):
    """A weight, or a large constant, that several pieces read."""

    weight: Value
    pieces: list[int]

    @property
    def is_trained(self) -> bool:
        return self.weight.role is Role.VARIABLE and not self.weight.is_state


class Chain:
    def __init__(
        self, graph: Graph, positions: Mapping[str, int], split: Sequence[str] = (), pipelined: bool = False
    ) -> None:
        """With a `split`, its stages are the pieces."""
        self.graph, self.streamed = graph, (nodes := streamed_nodes(graph))
        crossing = crossing_bytes(nodes)
        if split:
            reached = np.maximum.accumulate([0, *(node.position for node in nodes)])[1:]
            starts = np.searchsorted(reached, [positions[name] for name in split]).tolist()
        else:
            starts = _cut_places(graph, nodes, positions, crossing, _amid_state(nodes) if pipelined else ())
        self.names = list(split) or [nodes[start].name for start in starts]
        """Of the node that starts each piece but the first."""
        self.crossing_bytes = crossing[[0, *starts, len(nodes)]]
        """At each cut."""

        served = _served(graph, nodes)
        own = dict(zip(nodes, np.searchsorted(starts, range(len(nodes)), "right").tolist(), strict=True))
        self.piece = {
            x: own[x] if x in own else min(map(own.__getitem__, served[x]), default=0) for x in served
        }
        """Of each node. One that depends on no input goes with its first reader."""
        stored = (x for x in graph.values.values() if x.data)
        readers = {x: set().union(*(served[node] for node in x.consumers)) for x in stored}
        self.readers: dict[Value, set[Node]] = {x: found for x, found in readers.items() if found}
        """The streamed nodes that read each stored tensor, directly or in a form such as its transpose."""
        ties = (Tie(x, sorted({own[node] for node in found})) for x, found in self.readers.items())
        self.ties = [x for x in ties if len(x.pieces) > 1 and (x.is_trained or x.weight.type.size > SMALL)]

    def __len__(self) -> int:
        return len(self.names) + 1

    def first_piece(self, x: Value) -> int:
        """The one that makes x, or else the first to read it."""
        nodes = [x.producer] if x.producer else x.consumers
        return min((self.piece[node] for node in nodes), default=0)

    def orders(self, ipus: int) -> list[tuple[int, ...]]:
        """The IPUs of the stages. A last stage that returns to IPU 0 can keep a tied weight there."""
        return [tuple(range(ipus)), (*range(ipus), 0)][: 1 + bool(self.ties)]

    def placement(self, split: Split) -> Placement:
        return Placement(tuple(self.names[cut - 1] for cut in split.cuts[1:-1]), split.stage_ipus)


def _cut_places(
    graph: Graph, nodes: Sequence[Node], positions: Mapping[str, int], crossing: Array, barred: Container[int]
) -> list[int]:
    """The indices of the nodes at which a stage may start. The option `split` must be able to name each.

    An Nll stays with its softmax, so that their gradients fuse.
    """
    places, computed = [], False
    loops = {scope for node in graph if isinstance(node.op, EndLoop) for scope in node.op.scopes}
    unended: set[Scope] = set()  # loops stay whole
    for index, node in enumerate(nodes):
        named = index and nodes[index - 1].position < positions.get(node.name, -1) <= node.position
        follows_softmax = isinstance(node.op, ops.Nll) and not node.op.logits
        if (
            named
            and computed
            and computes(node)
            and not follows_softmax
            and not unended
            and index not in barred
        ):
            places.append(index)
        computed |= computes(node)
        unended |= loops.intersection(
            enclosing(node.op.scope if isinstance(node.op, Entry) else scope_of(node))
        )
        if isinstance(node.op, EndLoop):
            unended.difference_update(node.op.scopes)
    groups = np.array_split(places, min(len(places), _MOST_CUTS)) if places else []
    return [int(group[crossing[group].argmin()]) for group in groups]


def _amid_state(nodes: Sequence[Node]) -> set[int]:
    """The places between the first reader of some state and the maker of its next value."""
    place = {node: index for index, node in enumerate(nodes)}
    barred: set[int] = set()
    for node in nodes:
        maker = node.inputs[1].producer if isinstance(node.op, ops.Assign) else None
        if maker and maker in place and not isinstance(maker.op, ops.RunningAverage):  # those can be moved
            readers = aliases.readers(aliases.views(node.inputs[0]))
            barred.update(range(min(place[x] for x in readers if x in place) + 1, place[maker] + 1))
    return barred


def _served(graph: Graph, streamed: Sequence[Node]) -> dict[Node, set[Node]]:
    """For each node, the streamed nodes that it prepares an operand for. A streamed node serves itself."""
    served = {node: {node} for node in streamed}
    for node in reversed(graph.sorted()):
        if node not in served:
            served[node] = set().union(*(served[each] for each in node.successors()))
    return served
