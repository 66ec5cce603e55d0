"""Replace calls by the nodes of their subgraphs, or give each IPU a subgraph of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Settings, Value


def inline_calls(graph: Graph) -> None:
    if not graph.subgraphs():
        return
    while calls := [node for node in graph if isinstance(node.op, ops.Call)]:
        for call in calls:
            _inline(graph, call)
        graph.arrange(graph.sorted())


def place_callees(graph: Graph) -> None:
    """The nodes of a subgraph that have no IPU take that of the call."""
    placed: dict[tuple[Graph, int | None], Graph] = {}

    def visit(caller: Graph) -> None:
        for call in caller:
            if isinstance(call.op, ops.Call):
                if (key := (call.op.callee, call.settings.ipu)) not in placed:
                    placed[key] = _on_ipu(*key)
                    visit(placed[key])
                call.op = ops.Call(placed[key])

    visit(graph)


def _inline(graph: Graph, call: Node) -> None:
    assert isinstance(call.op, ops.Call)
    site = Builder(graph).like(call)

    def builder(node: Node) -> Builder:
        sources = (*call.origin.sources, *node.origin.sources)
        settings = _inherited(node.settings, call.settings)
        return replace(site, name=f"{call.name}/{node.name}", sources=sources, settings=settings)

    results = _replay(call.op.callee, graph, call.inputs, builder, f"{call.name}/")
    for y, result in zip(call.outputs, results, strict=True):
        inner = result.producer and result.producer.id > call.id
        (site.like(result.producer) if result.producer and inner else site).node(
            ops.Identity(), result, outputs=[y]
        )
    graph.erase(call)


def _on_ipu(callee: Graph, ipu: int | None) -> Graph:
    nodes = list(callee)
    copy = Graph(f"{callee.name}_ipu{ipu}" if any(x.settings.ipu is None for x in nodes) else callee.name)
    b = Builder(copy, settings=Settings(ipu=ipu))

    def builder(node: Node) -> Builder:
        return replace(b.like(node), settings=_inherited(node.settings, b.settings))

    results = _replay(callee, copy, [b.input(x.name, x.type) for x in callee.inputs], builder)
    # A node touches each input and output, so that each has an IPU.
    copy.outputs = {
        name: y if y.producer else b(ops.Identity(), y)
        for name, y in zip(callee.outputs, results, strict=True)
    }
    return copy


def _replay(
    callee: Graph,
    graph: Graph,
    arguments: Sequence[Value],
    builder: Callable[[Node], Builder],
    prefix: str = "",
) -> list[Value]:
    """Build the callee's nodes in `graph`, and return what stands for its outputs."""
    values = dict(zip(callee.inputs, arguments, strict=True))
    for x in callee.values.values():
        if x.data:
            values[x] = graph.add_value(prefix + x.name, x.type, x.role, x.data)
            values[x].initializer = False  # the model does not store it under this name
    for node in callee.sorted():
        op = ops.RandomKey(graph.next_id) if isinstance(node.op, ops.RandomKey) else node.op
        outputs = [prefix + y.name for y in node.outputs]
        made = builder(node).node(op, *(values[x] for x in node.inputs), outputs=outputs)
        values.update(zip(node.outputs, made.outputs, strict=True))
    return [values[y] for y in callee.outputs.values()]


def _inherited(own: Settings, call: Settings) -> Settings:
    names = ("ipu", "stage", "recompute", "partials", "memory_proportion", "scope")
    unset = {name: getattr(call, name) for name in names if getattr(own, name) is None}
    return replace(own, program=call.program, **unset)
