"""Decide which constants are trained."""

import warnings

import numpy as np

from ipusim import ops
from ipusim.dtypes import is_float
from ipusim.errors import SimulationWarning
from ipusim.ir import Graph, Node, Stored, Value
from ipusim.ops.rules import normal_range
from ipusim.passes.inspection import contents, is_inspected


def is_trainable(x: Value) -> bool:
    """A parameter, unless it is a mask that its exporter did not mark as a buffer."""
    return x.stored_as is Stored.PARAMETER and not _is_mask(x)


def differentiable(graph: Graph, loss: Value) -> list[Value]:
    """The floating-point initialisers that the loss depends on, less batch normalisation's statistics."""
    reached = {loss}
    stack = [loss]
    while stack:
        node = stack.pop().producer
        if node and not isinstance(node.op, ops.Detach):
            new = [x for x in node.inputs if is_float(x.dtype) and x not in reached]
            reached.update(new)
            stack += new
    reached -= {x for node in graph for x in _statistics(node)}
    return [x for x in graph.values.values() if x.initializer and x in reached]


def _statistics(node: Node) -> list[Value]:
    """Those that the node updates, or applies in the fixed form: mean * (scale / sqrt(variance + eps))."""
    match node:
        case Node(op=ops.Assign(), inputs=[statistic, _]):
            return [statistic]
        case Node(op=ops.Mul(), inputs=[mean, Value(producer=Node(op=ops.Div(), inputs=[_, root]) as ratio)]):
            match root.producer:
                case Node(op=ops.Sqrt(), inputs=[Value(producer=Node(op=ops.Add(), inputs=[variance, _]))]):
                    is_one_node = node.origin.sources and node.origin.sources == ratio.origin.sources
                    if is_one_node and mean.shape == root.shape:  # the input is scaled by the same ratio
                        return [_before_cast(mean), _before_cast(variance)]
    return []


def _before_cast(x: Value) -> Value:
    return x.producer.inputs[0] if x.producer and isinstance(x.producer.op, ops.Cast) else x


def _is_mask(x: Value) -> bool:
    """Whether it holds an infinity or its dtype's extreme."""
    if (array := contents(x)) is not None:
        return bool((np.abs(array) >= normal_range(x.dtype)[1]).any())
    if presumed := is_inspected(x) and _is_added_before_softmax(x):  # its file is missing
        message = f"without its contents, {x.name!r} is taken for an attention mask, and is not trained"
        warnings.warn(message, SimulationWarning, stacklevel=1)
    return presumed


def _is_added_before_softmax(x: Value) -> bool:
    """As a mask over queries and keys is. A classifier's bias has a single axis."""
    if sum(extent > 1 for extent in x.shape) < 2:
        return False
    seen, stack = set(), [x]
    while stack:
        for node in stack.pop().consumers:
            if isinstance(node.op, ops.Softmax):
                return True
            if node not in seen and (node.op.is_view or isinstance(node.op, ops.Add | ops.Cast | ops.Where)):
                seen.add(node)
                stack += node.outputs
    return False
