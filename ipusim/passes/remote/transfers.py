"""Give each node of a scheduled graph a copy, on the tiles, of the remote tensors that it touches.

    before   y = MatMul(x, w)    ...                                 m' = Moment(m, dw)    w' = Step(w, m')
    after    load w, MatMul      ...   load m, Moment, store m, load w, Step, store w

A copy is loaded just before the node that needs it, and stored straight after the last that writes it. It
serves further nodes until its IPU turns to another weight, and never beyond its stage. A node that reads a
slice, or gathers some rows, loads those alone.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Value
from ipusim.ops.optimizer import TracedTerm
from ipusim.ops.remote import RemoteGather, RemoteLoad, RemoteStore
from ipusim.ops.state_location import GatherWeight, ReplicaShard, ScatterGradient
from ipusim.passes.remote.regions import lend_to_regions, takes_remote
from ipusim.passes.remote.room import Room
from ipusim.passes.training.buckets import Buckets

_PASS = "RemoteTransfers"


def add_transfers(graph: Graph, room: Room) -> None:
    lend_to_regions(graph, room)
    for each in (*graph.subgraphs(), graph):
        _Transfers(each).add()


@dataclass
class _Copy:
    latest: Value
    for_update: bool
    after_writer: list[Node] | None = None  # where its store goes, if it has been written


class _Transfers:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._b = graph, Builder(graph, added_by=_PASS)
        self._variables = {x: x for x in graph.values.values() if x.is_remote}  # also by each writer's result
        self._viewed: dict[Value, list[Value]] = {}  # the variables, by a view of them alone
        self._stored: dict[Value, Value] = {}  # by variable, the result of its last store in this section
        self._readers: dict[Value, list[Node]] = {}  # of those contents
        self._copies: dict[int | None, dict[Value, _Copy]] = {}  # by IPU and variable
        self._order: list[list[Node]] = []

    def add(self) -> None:
        graph, buckets = self._graph, self._graph.facts(Buckets).of
        for _, nodes in groupby(list(graph), lambda node: node.settings.section):
            for _, together in groupby(nodes, lambda node: buckets.get(node, node)):
                self._visit([node for node in together if not self._waits_for_reader(node)])
            for ipu, copies in self._copies.items():
                self._drop(ipu, list(copies))
            self._stored, self._readers = {}, {}
        for view in reversed(self._viewed):
            assert view.producer
            graph.erase(view.producer)
        graph.arrange([node for nodes in self._order for node in nodes])
        _reuse_once_stored(graph)

    def _waits_for_reader(self, node: Node) -> bool:
        """A view of remote tensors is made again for each node that reads it."""
        if waits := node.op.is_view and all(map(self._behind, node.inputs)):
            self._viewed[node.output] = [variable for x in node.inputs for variable in self._behind(x)]
        return waits

    def _behind(self, x: Value) -> list[Value]:
        return [self._variables[x]] if x in self._variables else self._viewed.get(x, [])

    def _visit(self, nodes: list[Node]) -> None:
        """One node, or a bucket of collectives, between which nothing may come."""
        operands = [(node, i, x) for node in nodes for i, x in enumerate(node.inputs) if self._behind(x)]
        wanted: dict[int | None, set[Value]] = {}
        for node, index, x in operands:
            if not _only_divides(node, index):
                wanted.setdefault(node.input_ipu(index), set()).update(map(_weight, self._behind(x)))
        for ipu, weights in wanted.items():
            self._drop(ipu, [x for x in self._copies.setdefault(ipu, {}) if _weight(x) not in weights])
        self._order.append([])
        for node, index, x in operands:
            self._graph.set_input(node, index, self._operand(node, index, x))
        after: list[Node] = []
        self._order += [nodes, after]
        for node, index, x in operands:
            if index == node.overwrites:
                variable = self._variables[node.output] = self._variables[x]
                if isinstance(node.op, RemoteStore):
                    self._stored[variable] = node.output
                else:
                    copy = self._copies[node.input_ipu(index)][variable]
                    copy.latest, copy.after_writer = node.output, after

    def _operand(self, node: Node, index: int, x: Value) -> Value:
        ipu, variable = node.input_ipu(index), self._behind(x)[0]
        b = self._b.like(node).with_settings(ipu=ipu)
        copy = self._copies.get(ipu, {}).get(variable)
        if _only_divides(node, index) or isinstance(node.op, RemoteStore):
            return self._remote(b, x, node)
        if self._is_addressable(x):
            if takes_remote(node, index):
                self._drop(ipu, [variable] if copy else [])
                return self._remote(b, x, node)
            if (
                isinstance(node.op, ops.Gather)
                and not (index or copy)
                and node.output.type.size < x.type.size
            ):
                node.op = RemoteGather(node.op.axis)
                return self._remote(b, x, node)
        if isinstance(node.op, ReplicaShard | GatherWeight) and copy and not copy.for_update:
            self._drop(ipu, [variable])  # its layout says which elements are in which replica's shard
        return self._local(b, x, _is_update(node))

    def _local(self, b: Builder, x: Value, for_update: bool) -> Value:
        copies, variable = self._copies[b.settings.ipu], self._behind(x)[0]
        if x in self._variables:
            if variable not in copies:
                for_update &= variable.is_trained or variable.mapped_like is not None
                copies[variable] = _Copy(self._load(b, x, for_update), for_update)
            return copies[variable].latest
        assert x.producer
        if isinstance(x.producer.op, ops.Slice) and self._is_addressable(x) and variable not in copies:
            return self._load(b, x, for_update=False)
        return self._view(b, x.producer, [self._local(b, each, for_update) for each in x.producer.inputs])

    def _load(self, b: Builder, x: Value, for_update: bool) -> Value:
        [variable], remote = self._behind(x), self._remote(b, x)
        name = self._graph.temporary_name(variable)
        load = b.named(f"{variable.name}_load").node(RemoteLoad(for_update), remote, outputs=[name])
        self._order[-1].append(load)
        self._readers.setdefault(variable, []).append(load)
        return load.output

    def _remote(self, b: Builder, x: Value, reader: Node | None = None) -> Value:
        """The same view of what the streaming memory holds by now."""
        [variable] = self._behind(x)
        if reader:
            self._readers.setdefault(variable, []).append(reader)
        if x in self._variables:
            return self._stored.get(variable, variable)
        assert x.producer
        return self._view(b, x.producer, [self._remote(b, x.producer.inputs[0])])

    def _view(self, b: Builder, like: Node, inputs: list[Value]) -> Value:
        own = b.but(name=like.name, sources=like.origin.sources, added_by=like.origin.added_by)
        self._order[-1].append(own.node(like.op, *inputs, outputs=[self._graph.temporary_name(like.output)]))
        return self._order[-1][-1].output

    def _is_addressable(self, x: Value) -> bool:
        """Whether x shows each element of one variable once at most."""
        while x not in self._variables:
            assert x.producer
            if isinstance(x.producer.op, ops.Broadcast | ops.Concat):
                return False
            x = x.producer.inputs[0]
        return True

    def _drop(self, ipu: int | None, variables: Iterable[Value]) -> None:
        for variable in variables:
            copy = self._copies[ipu].pop(variable)
            if copy.after_writer is not None:
                assert copy.latest.producer
                b = self._b.like(copy.latest.producer, f"{variable.name}_store")
                store = b.node(RemoteStore(), self._stored.get(variable, variable), copy.latest)
                for reader in self._readers.pop(variable):
                    self._graph.constrain(reader, store)
                self._stored[variable] = store.output
                copy.after_writer.append(store)


def _weight(variable: Value) -> Value:
    """The one whose accumulator or state it is, if it is no weight itself."""
    return variable.of or variable


def _only_divides(node: Node, index: int) -> bool:
    """Such an operand gives its layout, and is not read."""
    return isinstance(node.op, ReplicaShard | ScatterGradient) and index == 1


def _is_update(node: Node) -> bool:
    return isinstance(node.op, ops.Formula | ops.SquaredNorm | ReplicaShard | GatherWeight)


def _reuse_once_stored(graph: Graph) -> None:
    """The step's direction can take the place of the moment that it is computed from."""
    for store in [node for node in graph if isinstance(node.op, RemoteStore)]:
        moment = store.inputs[1]
        match [node for node in moment.consumers if node is not store]:
            case [Node(op=TracedTerm(updates=None), inputs=[first, *_], overwrites=None) as reader]:
                if first is moment and reader.output.type == moment.type and not graph.is_output(moment):
                    reader.overwrites = 0
                    graph.constrain(store, reader)
