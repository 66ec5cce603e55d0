"""The Opxs of collectives, and the merging of a bucket's into one step.

A message goes from a tile to the same tile of another IPU. So the members' operands are laid out alike, and
each tile of a whole tensor holds the same part of every member's slice. What lies otherwise is copied first.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Literal, TypeAlias

from ipusim import ops, tile
from ipusim.errors import Error
from ipusim.ir import Graph, Node, joint_sources
from ipusim.opx.collective_layout import quickest_layout
from ipusim.opx.lowering import Lowering, opx
from ipusim.origin import Origin
from ipusim.passes.training.buckets import Buckets
from ipusim.tile import Layout, Tensor
from ipusim.tile.collective_plan import Kind
from ipusim.tile.groups import Group
from ipusim.tile.mapping import shifted, stacked
from ipusim.tile.program import Collective
from ipusim.tilelib.shard_index import shard_index

_AllReduce: TypeAlias = ops.ReplicatedAllReduce | ops.ShardAllReduce | ops.AllReduce
_Scatter: TypeAlias = (
    ops.ReplicatedReduceScatter | ops.ShardReduceScatter | ops.ShardSlice | ops.ReduceScatter
)
_AllGather: TypeAlias = ops.ReplicatedAllGather | ops.ShardAllGather | ops.AllGather


@opx(ops.ShardIndex)
def own_index(g: Lowering, node: Node, op: ops.ShardIndex) -> Tensor:
    return shard_index(g, node.name)


@opx(ops.ReplicatedAllReduce, ops.ShardAllReduce, ops.AllReduce)
def all_reduce(g: Lowering, node: Node, op: _AllReduce, *xs: Tensor) -> list[Tensor]:
    members = _Members(g, node, op)
    layout = members.quickest("all-reduce", given := members.layout_like(xs[0]))
    if layout is not given:
        sums = members.copies(xs, layout, "a small tensor crosses the links sooner from fewer tiles")
    elif node.overwrites is not None and xs[0].is_writable:
        sums = list(xs)
    else:
        sums = members.copies(xs, layout, "the all-reduce must leave its operand as it was")
    how = op.how if isinstance(op, ops.ShardAllReduce) else _adding(op)
    g.append(tile.AllReduce(sums, how, members.group))
    return sums


@opx(ops.ReplicatedReduceScatter, ops.ShardReduceScatter, ops.ShardSlice, ops.ReduceScatter)
def reduce_scatter(g: Lowering, node: Node, op: _Scatter, *xs: Tensor) -> list[Tensor]:
    members, y = _Members(g, node, op), node.output
    with g.on_ipu(members.ipus[0]):
        layout = g.balanced(y.shape, y.dtype)
    if not isinstance(op, ops.ShardSlice):
        layout = members.quickest("reduce-scatter", layout)
    wholes = members.aligned([members.slices(x, op.axis) for x in xs], members.stacked(layout))
    shards = members.variables(xs[0], layout)
    how: Literal["add", "mean", "local"] = "local" if isinstance(op, ops.ShardSlice) else _adding(op)
    g.append(tile.ReduceScatter(wholes, shards, how, members.group))
    return shards


@opx(ops.ReplicatedAllGather, ops.ShardAllGather, ops.AllGather)
def all_gather(g: Lowering, node: Node, op: _AllGather, *xs: Tensor) -> list[Tensor]:
    members = _Members(g, node, op)
    layout = members.quickest("all-gather", members.layout_like(xs[0]))
    shards, wholes = members.aligned(xs, layout), members.variables(xs[0], members.stacked(layout))
    g.append(tile.AllGather(shards, wholes, members.group))
    order = [*range(1, op.axis + 1), 0, *range(op.axis + 1, xs[0].rank + 1)]
    return [x.transpose(order).reshape(node.output.shape) for x in wholes]


def _adding(op: _AllReduce | _Scatter) -> Literal["add", "mean"]:
    return "mean" if not isinstance(op, ops.AcrossShards) and op.mean else "add"


class _Members:
    """Those that the graph describes, each with its operand. A layout is given as it lies on the first."""

    def __init__(self, g: Lowering, node: Node, op: ops.Collective) -> None:
        self._g, self._name, self._dtype = g, node.name, node.outputs[0].dtype
        self.group: Group
        if isinstance(op, ops.AcrossIpus):
            if node.settings.stage is not None:
                raise Error(f"{node} spans IPUs, but a stage of a pipeline is on one; leave pipeline off")
            self.ipus, self._size, self.group = op.ipus, len(op.ipus), tile.Ipus(len(op.ipus))
        elif isinstance(op, ops.AcrossShards):
            if op.shards != g.shards:
                raise Error(f"{node} is for {op.shards} shards, but tensor_parallel is {g.shards}")
            self.ipus, self._size, self.group = (node.settings.ipu or 0,), op.shards, tile.Shards()
        else:
            assert isinstance(op, ops.AcrossReplicas)
            self.ipus, self._size = (node.settings.ipu or 0,), op.replicas
            self.group = tile.Replicas(op.replicas, op.stride)
            self.group.groups(g.replicas)

    def layout_like(self, x: Tensor) -> Layout:
        with self._g.on_ipu(self.ipus[0]):
            layout = self._g.layout(x)
            is_stored_once = not x.has_repeats and layout.elements.total() == x.size
            return layout if is_stored_once else self._g.balanced(x.shape, x.dtype)

    def slices(self, x: Tensor, axis: int) -> Tensor:
        """With a new first axis, for the members."""
        split = x.reshape((*x.shape[:axis], self._size, x.shape[axis] // self._size, *x.shape[axis + 1 :]))
        return split.transpose([axis, *range(axis), *range(axis + 1, split.rank)])

    def stacked(self, layout: Layout) -> Layout:
        return stacked(layout, self._size)

    def quickest(self, kind: Kind, layout: Layout) -> Layout:
        """Only a collective over shards, which every layer waits for, is worth moving to fewer tiles."""
        if not isinstance(self.group, tile.Shards):
            return layout
        return quickest_layout(self._g, kind, layout, self._dtype)

    def variables(self, like: Tensor, layout: Layout) -> list[Tensor]:
        return [self._variable(like, layout, ipu) for ipu in self.ipus]

    def copies(self, xs: Sequence[Tensor], layout: Layout, reason: str) -> list[Tensor]:
        for x, ipu in zip(xs, self.ipus, strict=True):
            self._g.suggest(x, partial(self._on, ipu, layout))
        copies = self.variables(xs[0], layout)
        self._g.append(tile.Copy(xs, copies, reason))
        return copies

    def aligned(self, xs: Sequence[Tensor], layout: Layout) -> list[Tensor]:
        """The operands themselves, if they have this layout or none yet."""
        places = list(zip(xs, self.ipus, strict=True))
        for x, ipu in places:
            self._g.suggest(x, partial(self._on, ipu, layout))
        if all(x.layout is self._on(ipu, layout) and not x.has_repeats for x, ipu in places):
            return list(xs)
        return self.copies(xs, layout, "the members of a collective must lay their parts out alike")

    def _variable(self, like: Tensor, layout: Layout, ipu: int) -> Tensor:
        with self._g.on_ipu(ipu):
            return self._g.variable(like.dtype, layout.shape, self._name, layout=self._on(ipu, layout))

    def _on(self, ipu: int, layout: Layout) -> Layout:
        return shifted(layout, (ipu - self.ipus[0]) * self._g.target.tiles)


def grow_in_buckets(g: Lowering, graph: Graph, nodes: Iterable[Node]) -> Iterator[list[Node]]:
    """Append the nodes' steps. It yields the nodes whose results have just become ready."""
    buckets = graph.facts(Buckets).of
    for _, members in groupby(nodes, lambda node: buckets.get(node, node)):
        if len(together := list(members)) == 1:
            g.grow(together[0])
        else:
            _grow_bucket(g, together)
        yield together


def _grow_bucket(g: Lowering, nodes: Sequence[Node]) -> None:
    """The Opx of each node ends in a collective. They become one, after all that they have to prepare."""
    with g.sequence() as preparations:
        for node in nodes:
            g.grow(node)
    steps = []
    for own in preparations.programs:
        assert isinstance(own, tile.Sequence)
        step = own.programs.pop()
        assert isinstance(step, Collective)
        steps.append(step)
    name = f"{nodes[0].name} and {len(nodes) - 1} more"
    origin = Origin(name, nodes[0].origin.type, joint_sources(nodes), "MergeCollectives")
    merged = steps[0].on(
        (x for each in steps for x in each.wholes), (x for each in steps for x in each.shards)
    )
    g.append(preparations, tile.Sequence([merged], origin))
