"""Choose a split: the slowest IPU as fast as possible, with each IPU's memory in bounds.

The nodes form a chain of pieces, and a stage is a run of pieces. Tables hold the cost of every run, and
dynamic programming picks the cuts. Where the first and the last nodes share a weight, a further stage that
returns to IPU 0 is tried too.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ipusim import ops
from ipusim.dtypes import Array
from ipusim.errors import Error, listed
from ipusim.ir import Graph, Node, Role, Value
from ipusim.passes.fold import SMALL
from ipusim.passes.multi.estimate import Estimator, size_bytes
from ipusim.passes.multi.placement import Placement, computes, streamed_nodes

_MOST_CUTS = 400  # the tables are the square of this
_USABLE = 0.6  # of an IPU's memory; code, temporaries and uneven tiles take the rest
_SHARPNESS = 8  # the sum of the loads to this power stands for the largest, and still ranks the others


def balance(
    graph: Graph,
    positions: Mapping[str, int],
    estimator: Estimator,
    ipus: int,
    stage_ipus: Sequence[int] = (),
    pipelined: bool = False,
) -> Placement:
    chain = Chain(graph, positions, estimator, pipelined)
    layouts = [tuple(stage_ipus or range(ipus))]
    if len(layouts[0]) > len(chain.names) + 1:
        raise Error(
            f"the model can be cut into at most {len(chain.names) + 1} stages, not {len(layouts[0])}; "
            "use fewer IPUs, or give the others to replicas"
        )
    if chain.shared and not stage_ipus:
        layouts.append((*range(ipus), 0))
    score, cuts, layout = min((*chain.best_cuts(layout), layout) for layout in layouts)
    if score == np.inf:
        tied = listed(repr(x.name) for x in chain.shared if x.role is Role.VARIABLE)
        raise Error(
            f"no split over {ipus} IPUs keeps each of the tied weights {tied} on one IPU, as a pipeline "
            "needs; give split and stage_ipus, or turn pipeline off"
        )
    return Placement(tuple(chain.names[cut - 1] for cut in cuts[1:-1]), layout)


class Chain:
    """Cut c lies before piece c. Each table is indexed by the two cuts round a stage."""

    def __init__(self, graph: Graph, positions: Mapping[str, int], estimator: Estimator, pipelined: bool):
        self._estimator, self._pipelined = estimator, pipelined
        nodes = streamed_nodes(graph)
        crossing = _crossing_bytes(nodes)
        starts = _cut_places(nodes, positions, crossing)
        self.names = [nodes[start].name for start in starts]
        """Of the node that starts each piece but the first."""
        edges = np.array([0, *starts, len(nodes)])
        self._entering = crossing[edges]
        cycles = {node: estimator.cycles(node) for node in nodes}
        for x in (*graph.inputs, *graph.outputs.values()):
            if (node := x.producer or min(x.consumers, key=_position, default=None)) in cycles:
                assert node
                cycles[node] += estimator.host_cycles(x)
        self._cycles = _runs(list(cycles.values()), edges)
        self._cycles += estimator.link_cycles(1) * np.add.outer(self._entering, self._entering) / 2
        self._kept = _runs([estimator.kept_bytes(node) for node in nodes], edges)
        self._cycles[np.tril_indices(len(edges))] = np.inf

        self.shared: list[Value] = []
        """The stored tensors that several pieces read."""
        self._parted = np.zeros_like(self._cycles)  # the cost of holding only some readers of those
        stored, updating = np.zeros((2, len(edges)))  # by the cut that ends the first reader's piece
        for x, readers in _readers(graph, nodes).items():
            before = np.searchsorted(readers, edges)
            end = np.flatnonzero(before)[0]
            stored[end] += estimator.stored_bytes(x)
            updating[end] = max(updating[end], estimator.update_bytes(x))
            if before[end] < len(readers) and (x.role is Role.VARIABLE or x.type.size > SMALL):
                self.shared.append(x)
                inside = before - before[:, None]
                forbidden = pipelined and x.role is Role.VARIABLE
                cost = np.inf if forbidden else estimator.link_cycles(size_bytes(x))
                self._parted += np.where((inside > 0) & (inside < len(readers)), cost, 0)
        largest = np.maximum.accumulate(np.triu(np.tile(updating, (len(edges), 1)), 1), axis=1)
        self._stored = _runs(stored[1:].tolist(), np.arange(len(edges))) + largest

    def best_cuts(self, stage_ipus: Sequence[int]) -> tuple[float, list[int]]:
        """The score, lower for better, and the cuts from the start of the chain to its end."""
        tables = [self._tables(stage, stage_ipus) for stage in range(len(stage_ipus))]
        sharers = [[i for i, each in enumerate(stage_ipus) if each == ipu] for ipu in stage_ipus]
        # At first, the stages of one IPU get equal shares. Then each in turn adapts to what the others took.
        loads = [self._load(table * len(group)) for table, group in zip(tables, sharers, strict=True)]
        score, cuts = _cheapest(loads)
        for stage, group in [each for each in enumerate(sharers) if len(each[1]) > 1] * 2:
            if score == np.inf:
                break
            trial = list(loads)
            for index, table in enumerate(tables):
                if len(sharers[index]) > 1 and index != stage:
                    trial[index] = np.full_like(table[0], np.inf)
                    others = sum(tables[i][:, cuts[i], cuts[i + 1]] for i in sharers[index])
                    counted = index == sharers[index][0] and stage not in sharers[index]
                    trial[index][cuts[index], cuts[index + 1]] = self._load(np.asarray(others)) * counted
            taken = sum(tables[i][:, cuts[i], cuts[i + 1]] for i in group if i != stage)
            trial[stage] = self._load(tables[stage] + np.reshape(taken, (2, 1, 1)))
            score, cuts = _cheapest(trial)
        return score, cuts

    def _tables(self, stage: int, stage_ipus: Sequence[int]) -> Array:
        """The cycles and the bytes of this stage."""
        slots = 2 * (len(stage_ipus) - 1 - stage) + 1 if self._pipelined else 1
        if self._estimator.recompute:
            kept = self._kept + slots * self._entering[:, None]
        else:
            kept = self._kept * slots
        alone = stage_ipus.count(stage_ipus[stage]) == 1
        return np.stack([self._cycles + self._parted if alone else self._cycles, self._stored + kept])

    def _load(self, costs: Array) -> Array:
        """Memory counts only once it is short, and then for far more than time."""
        target = self._estimator.target
        overflow = np.maximum(costs[1] / (_USABLE * target.tiles * target.tile_bytes), 1)
        return np.asarray((costs[0] / self._cycles[0, -1] * overflow**3) ** _SHARPNESS)


def _position(node: Node) -> int:
    return node.position


def _cheapest(loads: Sequence[Array]) -> tuple[float, list[int]]:
    best, origins = loads[0][0], []
    for load in loads[1:]:
        totals = best[:, None] + load
        origins.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    cuts = [len(best) - 1]
    for origin in reversed(origins):
        cuts.append(int(origin[cuts[-1]]))
    return float(best[-1]), [0, *reversed(cuts)]


def _runs(costs: Sequence[float], edges: Array) -> Array:
    before = np.concatenate([[0.0], np.cumsum(costs)])[edges]
    return np.asarray(np.maximum(before - before[:, None], 0))


def _crossing_bytes(nodes: Sequence[Node]) -> Array:
    """What is made before each node, and read by it or a later one."""
    place = {node: index for index, node in enumerate(nodes)}
    changes = np.zeros(len(nodes) + 1)
    for index, node in enumerate(nodes):
        for y in node.outputs:
            changes[index + 1] += size_bytes(y)
            changes[max((place[reader] for reader in y.consumers), default=index) + 1] -= size_bytes(y)
    return changes.cumsum()


def _cut_places(nodes: Sequence[Node], positions: Mapping[str, int], crossing: Array) -> list[int]:
    """Before nodes that a name can point at. An Nll stays with its softmax, so that their gradients fuse."""
    places, computed = [], False
    for index, node in enumerate(nodes):
        named = index and nodes[index - 1].position < positions.get(node.name, -1) <= node.position
        follows_softmax = isinstance(node.op, ops.Nll) and not node.op.logits
        if named and computed and computes(node) and not follows_softmax:
            places.append(index)
        computed |= computes(node)
    groups = np.array_split(places, min(len(places), _MOST_CUTS)) if places else []
    return [int(group[crossing[group].argmin()]) for group in groups]


def _readers(graph: Graph, nodes: Sequence[Node]) -> dict[Value, list[int]]:
    """For each stored tensor, the places in the chain that read it, directly or in another form."""
    places: dict[Node, set[int]] = {node: {index} for index, node in enumerate(nodes)}
    for node in reversed(graph.sorted()):
        if node not in places:
            places[node] = set().union(*(places[each] for each in node.successors()))
    stored = (x for x in graph.values.values() if x.data)
    found = {x: sorted(set().union(*(places[node] for node in x.consumers))) for x in stored}
    return {x: readers for x, readers in found.items() if readers}
