"""A graph as the planner sees it: one flat list of places where values meet, each with its ways."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from ipusim import ops
from ipusim.ir import Graph, Kind, Node, Op, Role, Value
from ipusim.passes.parallel.ways import Port, Way, aligned, ways_of


@dataclass(eq=False)
class Site:
    """A node, unless it is of a subclass."""

    graph: Graph
    node: Node
    operands: list[Value]
    results: list[Value]
    ways: Sequence[Way] = ()

    @property
    def values(self) -> tuple[Value, ...]:
        """In the order of a way's ports."""
        return *self.operands, *self.results

    def is_a(self, *kinds: type[Op]) -> bool:
        """Whether it is a node with such an op."""
        return type(self) is Site and isinstance(self.node.op, kinds)

    def ports(self, way: Way) -> Iterator[tuple[Value, Port]]:
        """The operands and results that the way divides."""
        pairs = zip(self.values, way.ports, strict=True)
        return ((x, port) for x, port in pairs if port)


class Tie(Site):
    """From a weight to some of its optimiser's state, which is divided as the weight is."""


@dataclass(eq=False)
class Entry(Site):
    """From one operand of a loop or a branch to the parameters that stand for it."""

    index: int = 0


@dataclass(eq=False)
class Exit(Site):
    """From a result of each region of a loop or a branch, to that of the node."""

    index: int = 0


def sites_of(graph: Graph) -> list[Site]:
    """In an order that can run, with each loop's body in the loop's place."""
    holders = graph.holders()
    known: dict[Hashable, list[Way]] = {}  # layers repeat

    def inside(graph: Graph) -> Iterator[Site]:
        for node in graph.sorted():
            regions = node.op.regions()
            if isinstance(node.op, ops.Loop | ops.If) and all(len(holders[each]) == 1 for each in regions):
                yield from _entries(graph, node)
                for region in regions:
                    yield from inside(region)
                yield from _exits(graph, node)
            else:
                types = [x.type for x in node.inputs]
                if (key := (node.op, *types)) not in known:
                    known[key] = ways_of(node.op, types, [y.type for y in node.outputs])
                yield Site(graph, node, list(node.inputs), node.outputs, known[key])

    return [*_ties(graph), *inside(graph)]


def _entries(graph: Graph, node: Node) -> Iterator[Entry]:
    """What a loop carries, and what a branch tests, stay whole."""
    if isinstance(node.op, ops.Loop):
        whole, parameters = node.op.carried, [[x] for x in node.op.parameters]
    else:
        whole, parameters = (
            1,
            [[], *map(list, zip(*(each.inputs for each in node.op.regions()), strict=True))],
        )
    for index, (x, own) in enumerate(zip(node.inputs, parameters, strict=True)):
        yield Entry(graph, node, [x], own, _passing_on([x], own) if index >= whole else [], index)


def _exits(graph: Graph, node: Node) -> Iterator[Exit]:
    whole = node.op.carried if isinstance(node.op, ops.Loop) else 0
    for index, own in enumerate(zip(*(each.outputs.values() for each in node.op.regions()), strict=True)):
        y = node.outputs[index]
        yield Exit(graph, node, list(own), [y], _passing_on(own, [y]) if index >= whole else [], index)


def _ties(graph: Graph) -> Iterator[Tie]:
    for x in graph.with_kind(Kind.STATE, Kind.ACCUMULATOR):
        if x.role is Role.VARIABLE and x.consumers and x.of and x.of.shape == x.shape:
            yield Tie(graph, next(iter(x.consumers)), [x.of], [x], _passing_on([x.of], [x]))


def _passing_on(operands: Sequence[Value], results: Sequence[Value]) -> list[Way]:
    """Along the axes that they all have, which a stack's first is not."""
    ways = aligned([x.type for x in operands], [y.type for y in results])
    return [way for way in ways if all(way.ports) and operands[0].type.size and results[0].type.size]
