"""Keep state in one stage of a pipeline."""

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Graph, Node, Role
from ipusim.ir.walks import ancestors
from ipusim.passes.multi.placement import put
from ipusim.passes.multi.stages import stage_of


def assign_in_first_reading_stage(graph: Graph) -> None:
    """The first stage to read a state needs its next value a cycle later, so it must also make it.

    Later stages get the old value as they would an input.
    """
    assigns = [node for node in graph if isinstance(node.op, ops.Assign)]
    for node in assigns:
        _gather_averages(node)
        _move(node, max(node.inputs[0].consumers, key=stage_of))
    while late := [node for node in assigns if stage_of(_first_reader(node)) < stage_of(node)]:
        for node in late:  # it may read other state in turn
            _move(node, _first_reader(node))
    for node in assigns:
        state, new = node.inputs
        for maker in _makers_from_itself(node):  # as a counter's, which any stage can step
            if stage_of(maker) > stage_of(node):
                _move(maker, node)
        if new.producer and stage_of(new.producer) > stage_of(node):
            reader = _first_reader(node)
            raise Error(
                f"the state {state.name!r} is read by {reader.name!r} in pipeline stage {stage_of(node)}, "
                f"but {new.producer.name!r} makes its next value in stage {stage_of(new.producer)}, when the "
                "next micro-batch has begun; put both in one stage, or turn pipeline off"
            )


def _gather_averages(assign: Node) -> None:
    """A batch norm may be applied in several stages. Its running averages can all wait for the last."""
    last = node = assign.inputs[1].producer
    while last and node and isinstance(node.op, ops.RunningAverage) and len(node.output.consumers) == 1:
        _move(node, last)
        node = node.inputs[0].producer


def _makers_from_itself(assign: Node) -> list[Node]:
    """The nodes that make the next value, if they read only constants and the state."""
    state, new = assign.inputs
    makers = ancestors([new])
    read = (x for node in makers for x in node.inputs if not x.producer)
    return makers if all(x is state or x.role is Role.CONSTANT for x in read) else []


def _first_reader(assign: Node) -> Node:
    readers = (node for node in assign.inputs[0].consumers if node is not assign)
    return min(readers, key=stage_of, default=assign)


def _move(node: Node, beside: Node) -> None:
    put(node, beside.settings.ipu, beside.settings.stage)
