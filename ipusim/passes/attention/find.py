"""Find attention by its structure: what follows a softmax row by row, as far as the next products."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ipusim import ops
from ipusim.ir import Graph, Node, Role, Value, aliases
from ipusim.passes.attention.axes import Axes, operand_axes, result_axis, summed_axes

_FARTHEST = 32  # nodes upstream, over which a mask is made again


class Result(NamedTuple):
    """What a loop hands out: the pieces of a node's result, along `axis`, or else their sum."""

    node: Node
    axis: int | None
    operand_axes: Axes


@dataclass(eq=False)
class Part:
    """One loop's work: the forward pass, or the backward."""

    results: list[Result]
    inside: dict[tuple[Value, int], Axes] = field(default_factory=dict)
    """What the loop makes piece by piece, along which axis, and from which pieces."""
    operands: dict[Value, None] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        made = (x.producer for x, _ in self.inside if x.producer)
        return list(dict.fromkeys([*made, *(result.node for result in self.results)]))


@dataclass(eq=False)
class Attention:
    graph: Graph
    softmax: Node
    queries: int
    parts: list[Part]


def attentions_in(graph: Graph, anchored: Collection[str]) -> Iterator[Attention]:
    softmaxes = [node for node in graph if isinstance(node.op, ops.Softmax)]
    if not softmaxes:
        return
    places = {node: place for place, node in enumerate(graph.sorted())}
    wanted = graph.returned(anchored)
    taken: set[Node] = set()
    for softmax in softmaxes:
        assert isinstance(softmax.op, ops.Softmax)
        y, keys = softmax.output, softmax.op.axis
        axis = y.type.rank - 1 - (keys == y.type.rank - 1)
        if axis < 0 or keys < y.type.rank - 2 or y.shape[axis] < 2 or not y.type.size or softmax in taken:
            continue
        parts = _Search(softmax, axis, y.shape[keys], places, wanted).parts()
        nodes = {node for part in parts for node in part.nodes}
        if parts and taken.isdisjoint(result.node for part in parts for result in part.results):
            taken |= nodes
            yield Attention(graph, softmax, y.shape[axis], parts)


class _Search:
    def __init__(
        self, softmax: Node, axis: int, keys: int, places: Mapping[Node, int], wanted: Collection[Value]
    ) -> None:
        self._softmax, self._queries, self._keys = softmax, softmax.output.shape[axis], keys
        self._places, self._wanted = places, wanted
        self._axes = {softmax.output: axis}  # of the weights, and of what follows from them row by row
        self._ends: dict[Node, Result] = {}

    def parts(self) -> list[Part]:
        """There are none if the scores are needed whole, or if this is no attention."""
        self._follow()
        grouped: defaultdict[Hashable, list[Result]] = defaultdict(list)
        for result in sorted(self._results(), key=lambda each: self._places[each.node]):
            node, own = result.node, result.node.settings
            if not own.backward and node not in self._ends and self._is_wide(node.output, result.axis):
                return []
            grouped[own.ipu, own.stage, own.context, own.backward].append(result)
        parts = [self._part(results) for results in grouped.values()]
        if not parts or not self._is_attention(parts[0]) or not all(map(self._can_be_one_node, parts)):
            return []
        return parts

    def _follow(self) -> None:
        found = [self._softmax.output]
        for x in found:
            for node in x.consumers:
                if node in self._ends or not self._axes.keys().isdisjoint(node.outputs):
                    continue
                if node.settings.backward and node.op == ops.Add():
                    continue  # it joins other layers' gradients, as that of a bias which they share
                if axes := summed_axes(node, x, self._axes[x]):
                    self._ends[node] = Result(node, None, axes)
                elif (axis := result_axis(node, x, self._axes[x], self._queries)) is None:
                    continue
                elif isinstance(node.op, ops.MatMul):
                    self._ends[node] = self._result(node, axis)
                else:
                    self._axes[node.output] = axis
                    found.append(node.output)

    def _results(self) -> list[Result]:
        """Element-wise work that leads to no product or reduction stays outside."""
        results, inside = list(self._ends.values()), set(self._ends)
        nodes = [x.producer for x in self._axes if x.producer]
        for node in sorted(nodes, key=self._places.__getitem__, reverse=True):
            y = node.output
            is_routine = isinstance(node.op, ops.Softmax | ops.SoftmaxGrad | ops.Reduce)
            if is_routine or not inside.isdisjoint(y.consumers):
                inside.add(node)
                if y in self._wanted or not inside.issuperset(y.consumers):
                    results.append(self._result(node, self._axes[y]))
        return results

    def _result(self, node: Node, axis: int) -> Result:
        return Result(node, axis, operand_axes(node, axis, self._queries) or [])

    def _part(self, results: list[Result]) -> Part:
        part, ipu = Part(results), results[0].node.settings.ipu
        verdicts: dict[tuple[Value, int], bool] = {}

        def is_made_inside(x: Value, axis: int, distance: int = 0) -> bool:
            """The loop makes each tensor that is as wide as the scores, and each that derives from one."""
            if (x, axis) not in verdicts:
                node = x.producer
                axes = node and distance < _FARTHEST and operand_axes(node, axis, self._queries)
                if not node or not axes or (node.settings.ipu != ipu and _reads_variable(node)):
                    verdicts[x, axis] = False
                else:
                    cut = [] if isinstance(node.op, ops.MatMul) else zip(node.inputs, axes, strict=True)
                    verdicts[x, axis] = (
                        self._axes.get(x) == axis
                        or self._is_wide(x, axis)
                        or any(i is not None and is_made_inside(each, i, distance + 1) for each, i in cut)
                    )
            return verdicts[x, axis]

        pending = [(result.node, result.operand_axes, False) for result in results]
        for node, axes, is_factor in pending:
            is_factor |= isinstance(node.op, ops.MatMul)
            for x, axis in zip(node.inputs, axes, strict=True):
                if axis is not None and (x, axis) in part.inside:
                    continue
                # A product's factors, such as q, come from outside. Only their transposes are made inside,
                # so that two products which read q share one stack of its pieces.
                is_narrow = is_factor and x not in self._axes
                if axis is None or not (maker := x.producer):
                    part.operands[x] = None
                elif isinstance(maker.op, ops.Transpose) if is_narrow else is_made_inside(x, axis):
                    part.inside[x, axis] = operand_axes(maker, axis, self._queries) or []
                    pending.append((maker, part.inside[x, axis], is_narrow))
                else:
                    part.operands[x] = None
        return part

    def _is_wide(self, x: Value, axis: int | None) -> bool:
        return any(2 * extent > self._keys for i, extent in enumerate(x.shape) if i != axis)

    def _is_attention(self, forward: Part) -> bool:
        """The softmax has a product on each side."""
        products = [node for node in forward.nodes if isinstance(node.op, ops.MatMul)]
        return {node in self._ends for node in products} == {False, True}

    def _can_be_one_node(self, part: Part) -> bool:
        """No operand may need a result, and nothing that goes may be asked for by name."""
        results = {result.node for result in part.results}
        if any(x in self._wanted and x.producer not in results and _is_backward(x) for x, _ in part.inside):
            return False
        first, seen = min(map(self._places.__getitem__, results)), set[Node]()
        pending = [x.producer for x in part.operands if x.producer]
        while pending:
            if (node := pending.pop()) not in seen and self._places[node] >= first:
                seen.add(node)
                pending += node.predecessors()
        return seen.isdisjoint(results)


def _reads_variable(node: Node) -> bool:
    return any(owner.role is Role.VARIABLE for x in node.inputs for owner in aliases.owners(x))


def _is_backward(x: Value) -> bool:
    return x.producer is not None and x.producer.settings.backward
