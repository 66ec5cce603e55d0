"""Make each stage self-contained, so that the stages can work on different micro-batches at once.

Afterwards a tensor reaches a later stage in one of three ways: by copies that each go to the next stage,
through a stash on its own IPU, or because it is the same for every micro-batch.
"""

from collections.abc import Iterable

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Builder, Context, Graph, Kind, Node, Tag, Value, aliases
from ipusim.passes.multi.stages import stage_of
from ipusim.passes.prune import erase_dead

_PASS = "Pipeline"


def pipeline(graph: Graph) -> None:
    """For a graph with its copies. One that is left without a stage runs before the pipeline fills."""
    copied = {node.inputs[0]: None for node in _in_loop(graph) if isinstance(node.op, ops.IpuCopy)}
    ipus = {stage_of(node): node.settings.ipu or 0 for node in graph if not isinstance(node.op, ops.IpuCopy)}
    for x in copied:
        copies = [node for node in _in_loop(x.consumers) if isinstance(node.op, ops.IpuCopy)]
        if x.kind.is_optimizer_scalar:
            for copy in copies:
                copy.settings = copy.settings.but(stage=None)
        elif x.data and aliases.writers(x):
            raise _shared_weight(x, copies[0])
        else:
            _chain(graph, x, copies, ipus)
    order = graph.sorted()
    steady = _steady_values(graph, order)
    _rebuild_in_later_stages(graph, order, steady)
    for x in list(graph.values.values()):
        if x not in steady and (later := _later_readers(x)):
            _stash(graph, x, later)


def stage_count(graph: Graph) -> int:
    return 1 + max(map(stage_of, _in_loop(graph)), default=0)


def first_stage(x: Value) -> int:
    """The first stage in which x is there to be read. A copy arrives a stage after it is sent."""
    if x.producer:
        return stage_of(x.producer) + isinstance(x.producer.op, ops.IpuCopy)
    return min(map(stage_of, _in_loop(x.consumers)), default=0)


def _in_loop(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.settings.context is Context.NORMAL]


def _shared_weight(x: Value, copy: Node) -> Error:
    readers = [
        node for node in (*x.consumers, *copy.output.consumers) if not isinstance(node.op, ops.IpuCopy)
    ]
    first, second = sorted(
        (
            min((node for node in readers if node.settings.ipu == ipu), key=stage_of)
            for ipu in (x.ipu, copy.output.ipu)
        ),
        key=stage_of,
    )
    return Error(
        f"the weight {x.name!r} is used by {first.name!r} on IPU {first.settings.ipu} and by "
        f"{second.name!r} on IPU {second.settings.ipu}, but a pipeline cannot copy a weight that it trains; "
        "put both stages on one IPU (as stage_ipus=[0, 1, 0] does), freeze it, or turn pipeline off"
    )


def _chain(graph: Graph, x: Value, copies: list[Node], ipus: dict[int, int]) -> None:
    """Replace the direct copies of x by one chain of hops, which passes each destination in turn."""
    due = {copy: _first_stage_reading(copy.output) for copy in copies}
    current, stage = x, stage_of(copies[0])
    for copy in sorted(copies, key=due.__getitem__):
        assert isinstance(copy.op, ops.IpuCopy)
        for hop in range(stage, due[copy]):
            arrives = hop + 1 == due[copy]
            reason = copy.op.reason if arrives else f"on its way: {copy.op.reason}"
            b = Builder(graph, added_by=_PASS).like(copy).with_settings(stage=hop)
            to = copy.output if arrives else graph.temporary_name(x)
            current = b.node(ops.IpuCopy((ipus[hop],), ipus[hop + 1], reason), current, outputs=[to]).output
        assert current.producer
        graph.move_constraints(copy, current.producer)
        graph.erase(copy)
        stage = due[copy]


def _first_stage_reading(x: Value) -> int:
    return min(map(stage_of, _in_loop(x.consumers)))


def _steady_values(graph: Graph, order: list[Node]) -> set[Value]:
    """Stored tensors other than state, what is made of them alone, and what is made outside the loop."""
    steady = {x for x in graph.values.values() if x.data and not x.is_state}
    for node in order:
        if node.op.updates is not None:
            steady.add(node.output)
        elif node.settings.context is not Context.NORMAL or steady.issuperset(node.inputs):
            steady.update(node.outputs)
    return steady


def _later_readers(x: Value) -> dict[int, list[Node]]:
    first = first_stage(x)
    readers = [node for node in x.consumers if stage_of(node) > first]
    later: dict[int, list[Node]] = {}
    for node in sorted(_in_loop(readers), key=stage_of) if readers else ():
        later.setdefault(stage_of(node), []).append(node)
    return later


def _rebuild_in_later_stages(graph: Graph, order: list[Node], steady: set[Value]) -> None:
    """A view is free, and shares the stash of its operand. A form of a weight is too large to stash."""
    for node in reversed(_in_loop(order)):
        if node.op.updates is not None or isinstance(node.op, ops.IpuCopy):
            continue
        if node.output in steady or (node.op.is_view and not isinstance(node.op, ops.Slice)):
            twins: dict[int, Node] = {}
            for index, y in enumerate(node.outputs):
                for stage, readers in _later_readers(y).items():
                    if stage not in twins:
                        b = _beside(graph, readers, node.name)
                        outputs = [graph.temporary_name(each) for each in node.outputs]
                        twins[stage] = b.node(node.op, *node.inputs, outputs=outputs)
                        steady.update(twins[stage].outputs if y in steady else ())
                    graph.redirect(readers, y, twins[stage].outputs[index])
            if twins:
                erase_dead(graph, [node])


def _stash(graph: Graph, x: Value, later: dict[int, list[Node]]) -> None:
    stage, tag = first_stage(x), Tag(Kind.STASHED, x)
    b = _beside(graph, later[min(later)], tag.name).with_settings(stage=stage, backward=False)
    if x.producer:
        b = b.but(sources=x.producer.origin.sources, position=x.producer.position)
    ring = b(ops.Stash(max(later) - stage + 1), x, output=tag)
    for count, readers in enumerate(later.values()):
        tag = Tag(Kind.RESTORED, x, suffix=f"_{count}" if count else "")
        graph.redirect(readers, x, _beside(graph, readers, tag.name)(ops.Restore(), ring, output=tag))


def _beside(graph: Graph, readers: list[Node], name: str) -> Builder:
    first = min(readers, key=lambda node: node.position)
    return Builder(graph, added_by=_PASS).like(first, name).with_settings(priority=0.0)
