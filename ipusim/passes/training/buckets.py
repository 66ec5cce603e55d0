"""Merge the update's collectives into buckets, so that they pay their rounds and syncs once.

    as scheduled   scatter a, norm a, sum a, step a, gather a,   scatter b, norm b, sum b, step b, gather b
    in buckets     scatter a b,   norm a, norm b,   sum a b,   step a, step b,   gather a b

All that a bucket's weights need between two collectives is live at once. So the schedule is first cut into
stretches whose buckets are small beside an IPU's memory, and nodes move only within their stretch.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from ipusim import ops
from ipusim.ir import Graph, Node
from ipusim.ops.state_location import GatherWeight, ScatterGradient
from ipusim.target import Target

_BUCKET_SHARE = 1 / 16  # of an IPU's memory: 59 MB on a Mk2, where Graphcore's ResNet-50 jobs ask for 52
_SHARDED_BUCKETS = 4  # for each IPU at least, or their temporaries would take the memory that sharding saves
_LEAST_TILE_BYTES = 1024  # of a bucket that is cut for that reason


@dataclass
class Buckets:
    """The nodes of a bucket are consecutive, and lower to one step."""

    of: dict[Node, Node] = field(default_factory=dict)  # the first of its bucket


def merge_collectives(graph: Graph, target: Target) -> None:
    limits, buckets = _limits(graph, target), graph.facts(Buckets).of
    order: list[Node] = []
    for _, section in groupby(graph, _section):
        for stretch in _stretches(section, limits):
            for nodes in _in_turns(stretch):
                order += nodes
                if len(nodes) > 1 and _key(nodes[0]):
                    buckets |= dict.fromkeys(nodes, nodes[0])
    graph.arrange(order)


def _section(node: Node) -> Hashable:
    """A copy between IPUs has no IPU of its own, so nodes keep their side of it."""
    return node.settings.section, node.settings.ipu


def _key(node: Node) -> Hashable:
    """Equal for the collectives that can share a step. None for other nodes."""
    if isinstance(node.op, ops.AcrossShards):  # the next op of its layer waits for it
        return None
    if node.settings.backward and isinstance(node.op, ops.Collective) and len(node.outputs) == 1:
        return node.op, node.settings.ipu, node.output.dtype
    return None


def _bytes(node: Node) -> int:
    return max(node.inputs[0].type.bytes, node.output.type.bytes)


def _limits(graph: Graph, target: Target) -> dict[Hashable, float]:
    """The most bytes in a bucket, by key."""
    most = _BUCKET_SHARE * target.tiles * target.tile_bytes
    limits = {key: most for key in map(_key, graph) if key}
    sharded: Counter[Hashable] = Counter()
    for node in graph:
        if isinstance(node.op, ScatterGradient | GatherWeight):
            sharded[_key(node)] += _bytes(node)
    least = _LEAST_TILE_BYTES * target.tiles
    return limits | {key: min(most, max(least, size / _SHARDED_BUCKETS)) for key, size in sharded.items()}


def _stretches(nodes: Iterable[Node], limits: Mapping[Hashable, float]) -> Iterator[list[Node]]:
    stretch: list[Node] = []
    filled: Counter[Hashable] = Counter()
    for node in nodes:
        if key := _key(node):
            if filled[key] and filled[key] + _bytes(node) > limits[key]:
                yield stretch
                stretch, filled = [], Counter()
            filled[key] += _bytes(node)
        stretch.append(node)
    yield stretch


def _in_turns(nodes: list[Node]) -> list[list[Node]]:
    """In groups to run one after another. Collectives take the odd turns, each as early as it can.

    Any other node stays behind the collective that it followed, unless an earlier turn needs it.
    """
    if not any(map(_key, nodes)):
        return [nodes]
    turns: dict[Node, int] = {}
    for node in nodes:
        ready = max((turns[x] + turns[x] % 2 for x in node.predecessors() if x in turns), default=0)
        turns[node] = ready + bool(_key(node))
    behind = 0
    for node in nodes:
        if turns[node] % 2:
            behind = turns[node] + 1
        else:
            turns[node] = max(turns[node], behind)
    for node in reversed(nodes):
        if not turns[node] % 2:
            needed = (turns[x] - turns[x] % 2 for x in node.successors() if x in turns)
            turns[node] = min(turns[node], min(needed, default=turns[node]))
    groups: dict[tuple[int, Hashable], list[Node]] = {}
    for node in nodes:
        groups.setdefault((turns[node], _key(node)), []).append(node)
    return sorted(groups.values(), key=lambda group: turns[group[0]])
