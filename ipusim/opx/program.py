"""The shape of one run.

repeat iterations:
    repeat accumulation:  stream the inputs in; the nodes of the normal context, with their anchors
    the nodes of the accumulate-outer context
the final and the summed anchors

A pipeline takes the place of the inner loop, or of the outer one if there is no accumulation.
A graph with several programs has one such run for each. The first chooses the layouts of what they share.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from ipusim import tile
from ipusim.ir import Context, Graph, Node, Role, Value
from ipusim.opx.anchors import Anchor, Returned
from ipusim.opx.collective import grow_in_buckets
from ipusim.opx.lowering import Lowering
from ipusim.opx.pipeline import UPDATE, lower_pipeline
from ipusim.tile.arguments import copy_weights_in
from ipusim.tile.routines import share_routines

OPTIMIZER_FROM_HOST = "optimizer from host"


def lower(
    g: Lowering,
    graph: Graph,
    returns: Mapping[str, Returned],
    iterations: int,
    accumulation: int,
    pipelined: bool = False,
) -> None:
    """The graph is scheduled already. An input streams under its name, and output x under `x:out`."""
    g.variable_numbers = {x: number for number, x in enumerate(graph.with_role(Role.VARIABLE))}
    g.programs = {}
    with g.sequence() as from_host:
        _grow(g, graph, (node for node in graph if node.settings.context is Context.OPTIMIZER_FROM_HOST), [])
    for program in graph.programs:
        outputs = {name: y for name, y in graph.outputs.items() if graph.program_of(y) == program}
        anchors = [Anchor(g, name, y, returns.get(name, "all")) for name, y in outputs.items()]
        with g.sequence() as g.programs[program]:
            _run(g, graph, program, anchors, iterations, accumulation, pipelined)
    g.program, g.programs[OPTIMIZER_FROM_HOST] = g.programs[graph.programs[0]], from_host
    for state in g.variable_numbers:
        if state.is_state:
            g.tensor(state)  # even if nothing reads or changes it, each replica has its own
        if state.whole_shape is not None and state.of and state in g.tensors:
            g.divided_like |= dict.fromkeys(g.tensors[state].variables(), g.tensor(state.of))
    g.grow_postponed()
    g.complete_mappings()
    copy_weights_in(g)
    share_routines(g)


def _run(
    g: Lowering,
    graph: Graph,
    program: str,
    anchors: list[Anchor],
    iterations: int,
    accumulation: int,
    pipelined: bool,
) -> None:
    own = [node for node in graph if node.settings.program == program]
    nodes = {context: [node for node in own if node.settings.context is context] for context in Context}
    inputs = [x for x in graph.inputs if graph.program_of(x) == program]
    for anchor in anchors:
        anchor.start()
    if pipelined and accumulation == 1:
        lower_pipeline(g, graph, anchors, iterations)
    else:
        with _repeat(g, iterations):
            if pipelined:
                lower_pipeline(g, graph, anchors, accumulation)
            else:
                with _repeat(g, accumulation):
                    _micro_batch(g, graph, inputs, nodes[Context.NORMAL], anchors)
            with g.sequence() as update:
                _grow(g, graph, nodes[Context.ACCUMULATE_OUTER], anchors)
            update.phase = UPDATE if pipelined else None
            g.append(update)
    for anchor in anchors:
        anchor.finish()


def _micro_batch(
    g: Lowering, graph: Graph, inputs: Iterable[Value], nodes: Iterable[Node], anchors: list[Anchor]
) -> None:
    for x in inputs:
        g.stream_in(graph, x)
    _grow(g, graph, nodes, anchors)
    for anchor in anchors:
        producer = anchor.value.producer
        if not producer or producer.settings.context is Context.OPTIMIZER_FROM_HOST:
            anchor.record()


def _grow(g: Lowering, graph: Graph, nodes: Iterable[Node], anchors: list[Anchor]) -> None:
    for grown in grow_in_buckets(g, graph, nodes):
        for anchor in anchors:
            if anchor.value.producer in grown:
                anchor.record()


@contextmanager
def _repeat(g: Lowering, count: int) -> Iterator[None]:
    with g.sequence() as body:
        yield
    g.append(tile.Repeat(count, body) if count > 1 else body)
