"""Decide which constants are trained."""

import warnings
from collections.abc import Collection

import numpy as np

from ipusim import ops
from ipusim.dtypes import is_float
from ipusim.errors import Error, SimulationWarning
from ipusim.ir import Graph, Node, Value
from ipusim.ops.rules import normal_range


def trainable(graph: Graph, loss: Value) -> list[Value]:
    """The differentiable initialisers, less masks and single numbers, which exporters store as weights."""
    return [x for x in differentiable(graph, loss) if x.type.size > 1 and not _is_mask(x)]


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
        case Node(op=ops.RunningAverage(), inputs=[statistic, _]):
            return [statistic]
        case Node(op=ops.Mul(), inputs=[mean, Value(producer=Node(op=ops.Div(), inputs=[_, root]) as ratio)]):
            match root.producer:
                case Node(op=ops.Sqrt(), inputs=[Value(producer=Node(op=ops.Add(), inputs=[variance, _]))]):
                    if node.origin.sources and node.origin.sources == ratio.origin.sources:
                        return [_before_cast(mean), _before_cast(variance)]
    return []


def _before_cast(x: Value) -> Value:
    return x.producer.inputs[0] if x.producer and isinstance(x.producer.op, ops.Cast) else x


def _is_mask(x: Value) -> bool:
    """Whether it holds an infinity or its dtype's extreme.

    A mask is applied element by element, so the large weights of products and look-ups are never read.
    """
    assert x.data
    if x.data.deferred and not all(isinstance(op, ops.Elementwise) for op in _readers(x)):
        return False
    try:
        contents = x.data.load()
    except Error:  # a profile needs no weights, and a run will say that they are missing
        if presumed := _is_added_before_softmax(x):
            message = f"without its contents, {x.name!r} is taken for an attention mask, and is not trained"
            warnings.warn(message, SimulationWarning, stacklevel=1)
        return presumed
    return bool((np.abs(contents) >= normal_range(x.dtype)[1]).any())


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


def _readers(x: Value) -> Collection[object]:
    """The ops that read x, directly or through views."""
    found, stack = [], [x]
    while stack:
        for node in stack.pop().consumers:
            if node.op.is_view:
                stack += node.outputs
            else:
                found.append(node.op)
    return found
