"""Give every node of a forward graph its IPU and its stage."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ipusim import ops
from ipusim.dtypes import Array
from ipusim.errors import Error, listed, unknown
from ipusim.ir import Graph, Node, Value, aliases


@dataclass(frozen=True)
class Placement:
    """Consecutive stretches of the model, in the terms of the options of the same names."""

    split: tuple[str, ...]
    """The first node of each stage but the first."""
    stage_ipus: tuple[int, ...]


def node_positions(graph: Graph) -> dict[str, int]:
    """Where each node and each module starts in the model's order. Taken early, it outlasts merges."""
    positions: dict[str, int] = {}
    for node in sorted(graph.sorted(), key=lambda node: node.settings.program != graph.programs[0]):
        for name in (node.name, *node.origin.sources):
            positions.setdefault(name, node.position)
    for name, position in list(positions.items()):
        for module in graph.places[name].modules if name in graph.places else ():
            positions.setdefault(module, position)
    return positions


def streamed_nodes(graph: Graph) -> list[Node]:
    """Those that depend on an input or on state, in order.

    The others only prepare weights, masks or random keys, rearrange state, or count.
    """
    state = (aliases.views(x) for x in graph.values.values() if x.is_state and not _is_count(x))
    resting, varying, nodes = {x for views in state for x in views}, set(graph.inputs), []
    for node in graph.sorted():
        if not varying.isdisjoint(node.inputs) or not (node.op.is_view or resting.isdisjoint(node.inputs)):
            varying.update(node.outputs)
            nodes.append(node)
    return nodes


def _is_count(state: Value) -> bool:
    """Whether it is a counter. One token of one prompt is a single number too, but has a batch's axes."""
    return state.shape in ((), (1,))


def crossing_bytes(nodes: Sequence[Node]) -> Array:
    """Before each node and after the last: the bytes that earlier nodes have made for later ones."""
    place = {node: index for index, node in enumerate(nodes)}
    changes = np.zeros(len(nodes) + 1)
    for index, node in enumerate(nodes):
        for y in node.outputs:
            changes[index + 1] += y.type.bytes
            changes[max((place.get(reader, index) for reader in y.consumers), default=index) + 1] -= (
                y.type.bytes
            )
    return changes.cumsum()


def clear_placement(graph: Graph) -> None:
    for each in (graph, *graph.subgraphs()):
        for node in each:
            if node.settings.ipu is not None or node.settings.stage is not None:
                put(node, None, None)


def put(node: Node, ipu: int | None, stage: int | None) -> None:
    if (ipu, stage) != (node.settings.ipu, node.settings.stage):
        node.settings = node.settings.but(ipu=ipu, stage=stage)


def place_by_split(graph: Graph, placement: Placement, positions: Mapping[str, int]) -> None:
    """A node that several were merged into goes with the last of them."""
    for name in placement.split:
        if name not in positions:
            raise unknown("node to split at", name, positions)
    for stage, (first, second) in enumerate(pairwise(placement.split), 1):
        if positions[second] < positions[first]:
            ordered = sorted(placement.split, key=positions.__getitem__)
            raise Error(
                f"stage {stage + 1} would feed the earlier stage {stage}: its first node {second!r} comes "
                f"before {first!r}; give split in the model's order: {listed(map(repr, ordered))}"
            )
    cuts = [positions[name] for name in placement.split]
    stages: dict[Node, int] = {}
    for node in streamed_nodes(graph):
        earlier = (stages.get(each, 0) for each in node.predecessors())
        stages[node] = max([bisect_right(cuts, node.position), *earlier])
    for node in reversed(graph.sorted()):
        if node not in stages:  # it goes to its first reader, so that a weight lives where it is used
            own = bisect_right(cuts, node.position)
            stages[node] = min((stages[each] for each in node.successors()), default=own)
    if empty := sorted(set(range(len(cuts) + 1)) - set(stages.values())):
        name = placement.split[max(empty[0] - 1, 0)]
        raise Error(f"stage {empty[0]} would have nothing to compute; move or drop the split at {name!r}")
    for node, stage in stages.items():
        put(node, placement.stage_ipus[stage], stage)


def assign_where_read(graph: Graph) -> None:
    """Of several programs, all must write a state on one IPU. That is where the first one reads it."""
    for x in (x for x in graph.values.values() if x.is_state):
        home = min(x.consumers, key=lambda node: (graph.programs.index(node.settings.program), node.position))
        moving = [node for node in x.consumers if isinstance(node.op, ops.Assign)]
        for node in moving:
            put(node, home.settings.ipu, home.settings.stage)
            moving += [y.producer for y in node.inputs if y.producer and _only_pads(y)]


def _only_pads(x: Value) -> bool:
    """Whether x only enlarges its operands, so that making it on its reader's IPU copies less."""
    return (
        bool(x.producer and isinstance(x.producer.op, ops.Concat | ops.Broadcast)) and len(x.consumers) == 1
    )


def place_by_attributes(graph: Graph, pipelined: bool) -> None:
    """Complete and check what the file says. IPU and stage each default to the other."""
    for setting, attribute in (("ipu", "__ipu_number"), ("stage", "__pipeline_stage")):
        lacking = [node for node in graph if getattr(node.settings, setting) is None]
        if 0 < len(lacking) < len(graph) and (pipelined or setting == "ipu"):
            raise Error(
                f"{len(graph) - len(lacking)} of the {len(graph)} nodes have the attribute {attribute}, but "
                f"not {_names(lacking)}; give it to all or to none, or pass split"
            )
    for node in graph:
        ipu, stage = node.settings.ipu, node.settings.stage
        put(node, stage if ipu is None else ipu, ipu if stage is None else stage)
    if pipelined:
        _check_stages(graph)


def _check_stages(graph: Graph) -> None:
    first_of: dict[int | None, Node] = {}
    for node in graph.sorted():
        ipu, stage = node.settings.ipu, node.settings.stage or 0
        if (first := first_of.setdefault(stage, node)).settings.ipu != ipu:
            raise Error(
                f"pipeline stage {stage} has {first} on IPU {first.settings.ipu} and {node} on IPU {ipu}; "
                "a stage runs on one IPU, so give them different stages"
            )
        for x in node.inputs:
            if x.producer and (made := x.producer.settings.stage or 0) > stage:
                raise Error(
                    f"pipeline stage {made} feeds the earlier stage {stage}: {x.producer} makes "
                    f"{x.name!r} for {node}; move that node to stage {made} or later (a later "
                    f"__pipeline_stage may return to IPU {ipu}), or turn pipeline off"
                )


def computes(node: Node) -> bool:
    return not isinstance(node.op, ops.View | ops.Assign)


def _names(nodes: Iterable[Node]) -> str:
    return listed(dict.fromkeys(repr(node.name) for node in nodes), 5)
