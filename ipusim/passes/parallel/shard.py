"""Rewrite the graph of a whole model into that of one shard.

The plan says how each value is shared, and how each site wants its operands. Where the two differ, the value
is converted. Every site then computes just what it did, or its own part of that. So the pass need know
nothing of gradients or optimisers, and runs after them.

Padding may hold anything, and is masked wherever it would enter a sum.
"""

import warnings
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import cache

from ipusim import ops
from ipusim.errors import Error, SimulationWarning
from ipusim.ir import Builder, Context, Graph, Kind, Role, Settings, Sharding, Value, aliases
from ipusim.passes.parallel import conversions
from ipusim.passes.parallel.division import Division
from ipusim.passes.parallel.flow import Flow
from ipusim.passes.parallel.local import localize
from ipusim.passes.parallel.plan import Plan, plan
from ipusim.passes.parallel.sites import Entry, Exit, Site, Tie, sites_of
from ipusim.passes.parallel.ways import Way

_PASS = "TensorParallel"


@dataclass
class Parts:
    """A graph's facts: the values of which a shard has only a part or a term."""

    values: set[Value] = field(default_factory=set)


def shard(graph: Graph, shards: int, anchored: Collection[str] = ()) -> None:
    returned = {name: graph.values[name] for name in anchored if name in graph.values} | graph.outputs
    flow = Flow(sites_of(graph), returned.values())
    made = plan(flow, shards)
    if not made.ways:
        message = f"tensor_parallel={shards} divides nothing: no matmul or convolution has a weight to share"
        warnings.warn(message, SimulationWarning, stacklevel=1)
    rewriter = _Rewriter(flow, made)
    for site in flow.sites:
        rewriter.rewrite(site)
    for name, y in returned.items():
        if y in made.divisions or y in made.partial:
            graph.outputs[name] = rewriter.returned(graph, name, y)
    graph.facts(Parts).values = {*made.divisions, *made.partial, *rewriter.taken}


def check_anchors(graph: Graph, anchored: Collection[str]) -> None:
    """Later passes copy, stash and recompute a shard's parts, and nothing gathers those copies."""
    for name in anchored:
        x = graph.outputs[name]
        while original := _copied(x):
            x = original
        if x in graph.facts(Parts).values:
            instead = f"anchor {x.name!r}" if x is not graph.outputs[name] else "leave tensor_parallel off"
            raise Error(f"cannot anchor {name!r}: each shard has only a part of it; {instead}")


class _Rewriter:
    def __init__(self, flow: Flow, made: Plan) -> None:
        self._flow, self._plan = flow, made
        self._converted: dict[Hashable, Value] = {}
        self._whole_shapes = {x: x.shape for x in made.divisions}
        self._indices = cache(Division.indices)
        self.taken: list[Value] = []
        for x, division in made.divisions.items():
            self._divide(x, division)

    def rewrite(self, site: Site) -> None:
        graph, node, way = site.graph, site.node, self._plan.ways.get(site)
        b = Builder(graph, added_by=_PASS).like(node)
        wanted = self._plan.wanted.get(site) or [None] * len(site.operands)
        match site:
            case Tie():
                pass
            case Entry(operands=[x]):
                graph.set_input(node, site.index, self._as(b, x, wanted[0]))
            case Exit():
                for region, y, division in zip(node.op.regions(), site.operands, wanted, strict=True):
                    inside = b.but(graph=region, settings=Settings(ipu=node.settings.ipu))
                    inside = inside.like(beside) if (beside := y.producer) else inside
                    region.outputs[list(region.outputs)[site.index]] = self._as(inside, y, division)
            case _:
                masked = self._masked(site, way) if way else []
                for index, (x, division) in enumerate(zip(site.operands, wanted, strict=True)):
                    new = self._term(b, site, x) if site in self._plan.terms else self._as(b, x, division)
                    if division and division.padding and index in masked:
                        new = conversions.without_padding(_doing(b, "mask"), new, division)
                    if new is not x:
                        assert index != node.overwrites, f"{node} would overwrite a mere copy of {x}"
                        graph.set_input(node, index, new)
                if way:
                    own = b.but(added_by=node.origin.added_by)
                    localize(own, node, wanted[0], self._plan.divisions.get(node.output))

    def returned(self, graph: Graph, name: str, y: Value) -> Value:
        """A variable that is returned under its own name shows what the micro-batch has written."""
        writers = [node for node in aliases.writers(y) if node.settings.context is Context.NORMAL]
        if y.data and y.name == name and writers:
            y = writers[-1].output
        b = Builder(graph, added_by=_PASS).like(y.producer or next(iter(y.consumers)))
        return self._whole(b if y.producer else b.with_settings(context=Context.NORMAL), y)

    def _masked(self, site: Site, way: Way) -> list[int]:
        """The operands whose padding must be zero. If a weight's is finite, zeros beside it are enough.

        It stays finite in training, since the products of the backward pass give it no gradient.
        """
        divided = [index for index, port in enumerate(way.operands) if port]
        if isinstance(site.node.op, ops.PRODUCTS):
            finite = self._flow.plain_weights(site)
            others = [index for index in divided if site.operands[index] not in finite]
            if way.sums:
                return others or divided
            return others if site.node.settings.backward else []
        if isinstance(site.node.op, ops.NormalizationGrad) and way.sums:
            return divided
        return divided[:1] if way.sums and site.is_a(ops.Reduce, ops.SquaredNorm) else []

    def _as(self, b: Builder, x: Value, division: Division | None) -> Value:
        return self._part(b, x, division) if division else self._whole(b, x)

    def _whole(self, b: Builder, x: Value) -> Value:
        division = self._plan.divisions.get(x)
        if not division and x not in self._plan.partial:
            return x
        b = b.like(x.producer).with_settings(ipu=x.ipu) if x.producer else b
        if (key := _key(b, x, None)) not in self._converted:
            if not division:
                whole = _doing(b, "all_reduce")(ops.ShardAllReduce(self._plan.shards), x)
            elif self._is_plain_constant(x):
                whole = self._stored_again(b.graph, x)
            else:
                whole = conversions.gathered(_doing(b, "all_gather"), x, division)
            self._converted[key] = whole
        return self._converted[key]

    def _part(self, b: Builder, x: Value, division: Division) -> Value:
        if self._plan.divisions.get(x) == division:
            return x
        if (key := _key(b, x, division)) not in self._converted:
            if self._is_plain_constant(x):
                self._divide(part := self._stored_again(b.graph, x), division)
            else:
                part = conversions.own_part(_doing(b, "own_part"), self._whole(b, x), division)
            self._converted[key] = part
            self.taken.append(part)
        return self._converted[key]

    def _term(self, b: Builder, site: Site, x: Value) -> Value:
        if x in self._plan.terms[site]:
            return x
        return conversions.as_term(_doing(b, "term"), self._whole(b, x))

    def _divide(self, x: Value, division: Division) -> None:
        if x.data:
            x.sharding = Sharding(x.shape, division.axis, self._indices(division))
        x.type = x.type.with_shape(division.local_shape(x.shape))

    def _is_plain_constant(self, x: Value) -> bool:
        return x.role is Role.CONSTANT and x not in self._flow.matrices

    def _stored_again(self, graph: Graph, x: Value) -> Value:
        whole = x.type.with_shape(self._whole_shapes.get(x, x.shape))
        twin = graph.add_value(graph.temporary_name(x), whole, Role.CONSTANT, x.data)
        twin.initializer = False
        return twin


def _copied(x: Value) -> Value | None:
    if x.producer and isinstance(x.producer.op, ops.IpuCopy):
        return x.producer.inputs[x.producer.outputs.index(x)]
    return x.of if x.kind in (Kind.STASHED, Kind.RESTORED, Kind.RECOMPUTED) else None


def _key(b: Builder, x: Value, division: Division | None) -> Hashable:
    """Readers share a conversion if they run in the same place and part of the program."""
    here = b.settings
    return x, division, here.program, here.context, here.ipu, here.stage, here.backward


def _doing(b: Builder, role: str) -> Builder:
    return b.named(f"{b.name}_{role}")
