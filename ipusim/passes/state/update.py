"""Choose how and when each state is overwritten. It is the first part of scheduling.

    sums --Reshape--> rows --Add--> rows' --Reshape--> sums' --Assign--> sums
                                                         `--> other readers

Here the Add can write into the state itself, and nothing is left for the Assign to do. That takes a chain
from the old value to the new, of whole views and of ops that can overwrite their operand, whose views cancel.
Otherwise the Assign copies the new value in. Either way, all that read the old contents go first.
"""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ipusim import ops
from ipusim.dtypes import Shape
from ipusim.ir import Builder, Context, Graph, Node, Value, aliases
from ipusim.ir.walks import downstream
from ipusim.passes.inplace.variants import offered
from ipusim.passes.state.parts import WHOLE_VIEWS, viewed, write_into_part


class _Link(NamedTuple):
    """A node on the way from the old value to the new, and the input by which that way enters it."""

    node: Node
    operand: int


def update_state(graph: Graph) -> None:
    assigns = [node for node in graph if isinstance(node.op, ops.Assign)]
    if assigns:
        _write_into_parts(graph, assigns)
    for node in assigns:
        _snapshot_for_late_readers(graph, node)
    copying = [node for node in assigns if not _update_in_place(graph, node)]
    for node in copying:
        _update_by_copy(graph, node)


def _write_into_parts(graph: Graph, assigns: list[Node]) -> None:
    """Apply `write_into_part` to each node on the way from a state's old value to its new one."""
    order, on_the_way = graph.sorted(), {node.inputs[1] for node in assigns}
    for node in reversed(order):
        if (node.op.is_view or _passes_on(node)) and node.output in on_the_way:
            on_the_way.update(node.inputs)
    states = {node.inputs[0] for node in assigns}
    for node in order:
        if node not in graph or node.output not in on_the_way:
            continue
        if written := write_into_part(graph, node, states):
            states.add(written)
        elif any(viewed(node.inputs[index], WHOLE_VIEWS)[0] in states for index in _passes_on(node)):
            states.add(node.output)


def _snapshot_for_late_readers(graph: Graph, assign: Node) -> None:
    """Copy the old value for the host, and for the readers that cannot run before it changes."""
    state, new = assign.inputs
    for x in aliases.views(state):
        if x.producer and not _beside(assign, [x.producer]):
            continue
        returned = [name for name, y in graph.outputs.items() if y is x]
        if x is new and x is not state:  # the variable is about to hold just this
            graph.outputs |= dict.fromkeys(returned, assign.output)
        elif returned:
            graph.outputs |= dict.fromkeys(returned, _snapshot(graph, x, assign, "the old value is returned"))
        if late := [node for node in _readers([x], assign) if _is_late(node, assign)]:
            graph.redirect(late, x, _snapshot(graph, x, assign, f"{late[0].name} needs the old value"))


def _readers(values: Iterable[Value], assign: Node) -> list[Node]:
    return _beside(assign, aliases.readers(values))


def _beside(assign: Node, nodes: Iterable[Node]) -> list[Node]:
    """Those of its own program. The others never run while it does."""
    return [node for node in nodes if node.settings.program == assign.settings.program]


def _is_late(reader: Node, writer: Node) -> bool:
    """A pipeline makes all its copies at the end of the cycle."""
    if reader.settings.context is not Context.NORMAL:
        return True
    return writer.settings.stage is not None and isinstance(reader.op, ops.IpuCopy)


def _update_in_place(graph: Graph, assign: Node) -> bool:
    state, new = assign.inputs
    if (chain := _chain(state, new)) is None or not _views_cancel(chain):
        return False
    writes = [link for link in chain if not link.node.op.is_view]
    rivals: dict[Node, list[Node]] = {}
    old = state
    for writer, index in writes:
        lost = aliases.views(old)
        rivals[writer] = [node for node in _readers(lost, assign) if node not in (writer, assign)]
        is_kept = any(map(graph.is_output, lost)) or any(_is_late(node, writer) for node in rivals[writer])
        if is_kept or _reads_elsewhere(writer, index, lost) or not _can_precede(rivals[writer], writer):
            return False
        old = writer.output
    for writer, index in writes:
        writer.overwrites = index
        for node in rivals[writer]:
            graph.constrain(node, writer)
    graph.replace(assign.output, new)
    graph.erase(assign)
    return True


def _reads_elsewhere(writer: Node, index: int, lost: Container[Value]) -> bool:
    """Whether it may read an element that it has overwritten by then."""
    others = [x for i, x in enumerate(writer.inputs) if i != index and x in lost]
    return any(x is not writer.inputs[index] or not isinstance(writer.op, ops.Elementwise) for x in others)


def _update_by_copy(graph: Graph, assign: Node) -> None:
    state = assign.inputs[0]

    def rivals() -> list[Node]:
        return [node for node in _readers(aliases.views(state), assign) if node is not assign]

    if not _can_precede(rivals(), assign):  # as when two states change places
        readers = [node for node in _beside(assign, state.consumers) if node is not assign]
        graph.redirect(readers, state, _snapshot(graph, state, assign, "other state needs the old value"))
    assign.overwrites = 0
    for node in rivals():
        graph.constrain(node, assign)


def _chain(state: Value, new: Value) -> list[_Link] | None:
    """The shortest, if there is any."""
    last: dict[Value, _Link | None] = {state: None}
    queue = [state]
    for x in queue:
        for node in x.consumers:
            if x in (operands := {node.inputs[i]: i for i in _passes_on(node)}) and node.output not in last:
                last[node.output] = _Link(node, operands[x])
                queue.append(node.output)
    if new not in last:
        return None
    chain = []
    while link := last[new]:
        chain.append(link)
        new = link.node.inputs[link.operand]
    return chain[::-1]


def _passes_on(node: Node) -> list[int]:
    """The inputs whose storage could be the result's."""
    if node.overwrites is not None or isinstance(node.op, ops.Assign):
        return []
    if isinstance(node.op, (*WHOLE_VIEWS, ops.Scatter, ops.WriteIntoState, ops.RunningAverage)):
        return [0]
    return offered(node) if node.op.reusable is None else []  # a routine may decline to


def _views_cancel(chain: Sequence[_Link]) -> bool:
    """Whether every element ends where it began. All but a transpose keep the elements' order."""
    pending: list[tuple[Shape, tuple[int, ...]]] = []  # transposes, each with the shape that it applies to
    for node, _ in chain:
        if isinstance(node.op, ops.Transpose):
            shape, perm = node.inputs[0].shape, node.op.perm
            if pending and tuple(pending[-1][0][axis] for axis in pending[-1][1]) == shape:
                shape, earlier = pending.pop()
                perm = tuple(earlier[axis] for axis in perm)
            if (moved := [axis for axis in perm if shape[axis] > 1]) != sorted(moved):
                pending.append((shape, perm))
    return not pending


def _can_precede(readers: Iterable[Node], writer: Node) -> bool:
    others = set(readers).difference(writer.predecessors())
    return not others or others.isdisjoint(downstream([writer]))


def _snapshot(graph: Graph, x: Value, assign: Node, reason: str) -> Value:
    b = Builder(graph, added_by="Schedule").like(x.producer or assign)
    return b(ops.Snapshot(reason), x, output=f"{x.name}/old")
