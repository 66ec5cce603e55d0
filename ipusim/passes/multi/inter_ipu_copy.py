"""Copy each tensor to the IPUs that read it: once for each destination, and always from its source.

The copy of `t` on IPU d is named `t_c<d>`. A result's source is the IPU of its node, and a variable's is that
of its update. An input or a constant is held by the lowest IPU, or the earliest stage, that reads it.

A copy runs for every micro-batch, with two exceptions. That of a tunable hyper-parameter runs when the host
changes it, in `OptimizerFromHostFragment`. One that only the update reads runs once an update, in
`AccumulateOuterFragment`.
"""

from collections.abc import Iterable
from math import inf

from ipusim import ops
from ipusim.errors import Error, listed
from ipusim.ir import Builder, Context, Graph, Node, Role, Settings, Value, aliases
from ipusim.passes.remote.room import remote_source

_PASS = "InterIpuCopy"


def inter_ipu_copy(graph: Graph) -> bool:
    """Returns whether the nodes are placed."""
    graphs = [*graph.subgraphs(), graph]
    nodes = [node for each in graphs for node in each if not isinstance(node.op, ops.IpuCopy)]
    lacking = [repr(node.name) for node in nodes if node.settings.ipu is None]
    if len(lacking) == len(nodes):
        return False
    if lacking:
        raise Error(f"all nodes need an IPU, or none, but {listed(lacking, 5)} of {len(nodes)} have none")
    for each in graphs:
        router = _Router(each)
        arguments = each.inputs if each is not graph else []
        for x in arguments:
            router.route(x, x.ipu)  # a call leaves its argument where the first reader wants it
        for node in each:
            if not isinstance(node.op, ops.IpuCopy):
                for index, y in enumerate(node.outputs):
                    router.route(y, node.output_ipu(index), node.settings.stage)
        for x in [x for x in each.values.values() if x.role is not Role.RESULT and x not in arguments]:
            if len({node.input_ipu(index) for node, index in _reads(x)}) > 1:
                router.route(x, *_source(x))
        for copy in router.copies:
            copy.settings = copy.settings.but(context=_context(copy))
    return True


class _Router:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.copies: list[Node] = []

    def route(self, x: Value, source: int | None, stage: int | None = None) -> None:
        if (remote := remote_source(x)) and remote.data and not aliases.writers(remote):
            return  # each IPU loads it for itself
        if not (reads := [(node, index) for node, index in _reads(x) if node.input_ipu(index) != source]):
            return
        copies = (node for node in x.consumers if isinstance(node.op, ops.IpuCopy))
        made = {(copy.output_ipu(0), copy.settings.program): copy.output for copy in copies}
        for reader, index in sorted(reads, key=lambda each: each[0].id):
            destination = reader.input_ipu(index)
            assert source is not None and destination is not None
            if index == reader.op.updates:
                raise Error(
                    f"{reader} on IPU {destination} would update a mere copy of {x.name!r}, which is on "
                    f"IPU {source}; put it there"
                )
            if (place := (destination, reader.settings.program)) not in made:
                made[place] = self._copy(x, reader, source, destination, stage)
            self._graph.set_input(reader, index, made[place])

    def _copy(self, x: Value, reader: Node, source: int, destination: int, stage: int | None) -> Value:
        kind = {Role.RESULT: "made on", Role.INPUT: "given to"}.get(x.role, "stored on")
        reason = f"{x.name} is {kind} IPU {source}, and {reader.name} reads it on IPU {destination}"
        position = (x.producer or reader).position
        settings = Settings(stage=stage, program=reader.settings.program)
        b = Builder(self._graph, None, reader.origin.sources, _PASS, settings, position)
        op = ops.IpuCopy((source,), destination, reason)
        self.copies.append(b.node(op, x, outputs=[f"{x.name}_c{destination}"]))
        return self.copies[-1].output


def _reads(x: Value) -> list[tuple[Node, int]]:
    """Each reader that is no copy, with the index at which it reads."""
    return [
        (node, index)
        for node in x.consumers
        if not isinstance(node.op, ops.IpuCopy)
        for index, each in enumerate(node.inputs)
        if each is x
    ]


def _source(x: Value) -> tuple[int | None, int | None]:
    """The IPU that holds a stream, a constant or a variable, and the first stage that reads it there."""
    places = [(node.input_ipu(index), node.settings.stage) for node, index in _reads(x)]
    assigns = [node for node, index in _reads(x) if isinstance(node.op, ops.Assign) and not index]
    if writers := assigns or aliases.writers(x):
        ipus = sorted({node.settings.ipu or 0 for node in writers})
        if len(ipus) > 1:
            raise Error(f"{x.name!r} is updated on the IPUs {ipus}; put its updates on one")
        places = [place for place in places if place[0] == ipus[0]] or places
    pipelined = any(stage is not None for _, stage in places)
    direction = -1 if pipelined and all(node.settings.backward for node in x.consumers) else 1
    return min(places, key=lambda place: (inf if place[1] is None else place[1], direction * (place[0] or 0)))


def _context(copy: Node) -> Context:
    [x] = copy.inputs
    if x.kind.is_optimizer_scalar and _all_in(_setters(x), Context.OPTIMIZER_FROM_HOST):
        return Context.OPTIMIZER_FROM_HOST
    if _all_in(copy.output.consumers, Context.ACCUMULATE_OUTER):
        return Context.ACCUMULATE_OUTER
    return Context.NORMAL


def _setters(x: Value) -> list[Node]:
    """The nodes that compute or change it, as automatic loss scaling does."""
    return [x.producer] if x.producer else aliases.writers(x)


def _all_in(nodes: Iterable[Node], context: Context) -> bool:
    return all(node.settings.context is context for node in nodes)
