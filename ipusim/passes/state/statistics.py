"""Give each running statistic one next value.

A front end that meets a batch norm assigns it `RunningAverage(statistic, seen)` there and then. The layer may
be applied again, or inside a loop or a branch, so the averages are chained, through regions too.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ipusim import ops
from ipusim.dtypes import FLOAT
from ipusim.ir import Builder, Graph, Node, Value
from ipusim.ops.scopes import Carried, End, EndLoop, Scope, enclosing, scope_of


def take_running_averages(graph: Graph) -> dict[Value, list[Node]]:
    """Remove the front end's assignments. Returns the averages of each statistic, in the model's order."""
    averages: dict[Value, list[Node]] = {}
    for node in sorted(graph, key=lambda node: (node.position, node.id)):
        average = node.inputs[1].producer if isinstance(node.op, ops.Assign) else None
        if average and isinstance(average.op, ops.RunningAverage):
            averages.setdefault(node.inputs[0], []).append(average)
            graph.erase(node)
    return averages


def after_averages(graph: Graph, statistic: Value, averages: Sequence[Node]) -> Value:
    """The statistic's next value. It also stands for the statistic where a batch norm returns that."""
    if statistic.dtype.itemsize < FLOAT.itemsize and any(map(scope_of, averages)):
        # Small steps would be lost to rounding, so they add up in float, for one last average to round.
        first, last = (Builder(graph).like(averages[i]).with_settings(scope=None) for i in (0, -1))
        wide = _chained(graph, first(ops.Cast(FLOAT), statistic), averages, None)
        new = last(ops.RunningAverage(0), statistic, wide)
    else:
        new = _chained(graph, statistic, averages, None)
    for node in list(statistic.consumers):
        if isinstance(node.op, ops.Identity) and not node.output.consumers and not scope_of(node):
            graph.set_input(node, 0, new)
    graph.outputs |= {name: new for name, y in graph.outputs.items() if y is statistic}
    return new


def _chained(graph: Graph, x: Value, averages: Sequence[Node], scope: Scope | None) -> Value:
    """What becomes of x in a scope that holds all the averages."""

    def holder(average: Node) -> Node:
        """The average itself, or the end of the outermost region that has it."""
        inner = next((each for each in enclosing(scope_of(average)) if each.parent is scope), None)
        ends = (node for node in graph if isinstance(node.op, End) and inner in node.op.scopes)
        return next(ends) if inner else average

    for node, inside in [(node, list(group)) for node, group in groupby(averages, holder)]:
        if isinstance(node.op, End):
            x = _through_region(graph, x, inside, node)
        else:
            graph.set_input(node, 0, x)
            node.output.type, x = x.type, node.output
    return x


def _through_region(graph: Graph, x: Value, averages: Sequence[Node], end: Node) -> Value:
    """Replace the end by one with a further result."""
    b, op, inputs, outputs = (
        Builder(graph).like(end),
        end.op,
        list(end.inputs),
        list[str | Value](end.outputs),
    )
    assert isinstance(op, End)

    def after(start: Value, scope: Scope) -> Value:
        return _chained(
            graph, start, [each for each in averages if scope in enclosing(scope_of(each))], scope
        )

    if isinstance(op, EndLoop):
        carried, index = b(Carried(op.scopes[0]), x), op.carried
        inputs.insert(1 + op.carried + op.scanned + index, after(carried, op.scopes[0]))
        inputs.insert(1 + index, carried)
        op = replace(op, carried=op.carried + 1)
    else:
        index = len(outputs)
        inputs.insert(1 + index, after(x, op.scopes[0]))
        inputs.append(after(x, op.scopes[1]))
    outputs.insert(index, x.name)
    longer = b.node(op, *inputs, outputs=outputs)
    graph.erase(end)
    return longer.outputs[index]
