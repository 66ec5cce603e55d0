"""Join a serialised projection to its cross-entropy, so that the logits never exist whole.

    loss = Nll(views(x @ w + bias), labels)      ->      loss = ProjectedNll(w, views(x), bias, labels)

A view that leaves the classes whole can be taken of x instead, as when a language model drops its last token.

The backward pass computes each piece of the logits again, so the projection takes four matmuls and not three.
With fewer classes than features there is nothing to gain, and the matmul is serialised like any other.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF, resized
from ipusim.ir import Builder, Graph, Node, Value, joint_sources
from ipusim.ops.axes import carried_axes
from ipusim.ops.projected_loss import ProjectedNll
from ipusim.ops.views import reshaped, zeros
from ipusim.passes.globs import matches_node
from ipusim.passes.matching import same_place
from ipusim.passes.prune import erase_dead


def project_losses(graph: Graph, pieces: Mapping[str, int]) -> None:
    for loss, path in _paths(graph):
        projection = path.nodes[-1]
        count = next((n for glob, n in reversed([*pieces.items()]) if matches_node(projection, glob)), 1)
        if 1 < count <= projection.output.shape[-1]:
            _join(graph, loss, path, int(count))


def projections(graph: Graph) -> list[Node]:
    """The matmuls that would join their losses, if they were serialised."""
    return [path.nodes[-1] for _, path in _paths(graph)]


@dataclass
class _Path:
    """From a loss back to the matmul that makes its logits."""

    nodes: list[Node] = field(default_factory=list)
    views: list[tuple[Node, int]] = field(default_factory=list)  # each with its result's axis of classes
    bias: Value | None = None


def _paths(graph: Graph) -> Iterator[tuple[Node, _Path]]:
    for node in graph:
        is_cross_entropy = isinstance(node.op, ops.Nll) and (node.op.logits or node.op.log_probability)
        if is_cross_entropy and (path := _path_to_projection(graph, node)):
            *stacks, width, classes = path.nodes[-1].inputs[1].shape
            if classes >= width > 0 and math.prod(stacks) == 1 and path.nodes[-1].output.type.size:
                yield node, path


def _path_to_projection(graph: Graph, loss: Node) -> _Path | None:
    """None if anything else needs the logits, or if they cross to another IPU or stage."""
    assert isinstance(loss.op, ops.Nll)
    path, y, is_logits = _Path(), loss.inputs[0], loss.op.logits
    axis: int | None = y.type.rank - 1
    while axis is not None and (node := y.producer) and len(y.consumers) == 1 and not graph.is_output(y):
        if not node.inputs or not same_place(node, loss):
            break
        path.nodes.append(node)
        is_last, x = axis == y.type.rank - 1, node.inputs[0]
        match node.op:
            case ops.MatMul(to=None) if is_logits and is_last:
                return path
            case ops.LogSoftmax() if not is_logits and node.op.axis == axis:
                is_logits = True
            case ops.Cast() if is_logits and not path.bias and (x.dtype, y.dtype) == (HALF, FLOAT):
                pass  # the loss is float already
            case ops.Add() if is_logits and is_last and not path.bias:
                x, path.bias = sorted(node.inputs, key=lambda each: -each.type.size)
                if x.shape != y.shape or not path.bias.shape[-1:] == (path.bias.type.size,) == y.shape[-1:]:
                    break
            case _:
                path.views.append((node, axis))
                axis = _axis_before(node, axis)
        y = x
    return None


def _axis_before(view: Node, axis: int) -> int | None:
    """The operand's axis that is this one of the result, whole and in order."""
    if not isinstance(view.op, ops.Identity | ops.Reshape | ops.Slice | ops.Transpose):
        return None
    shape, extent = view.inputs[0].shape, view.output.shape[axis]
    [carried] = carried_axes(view.op, [shape])
    return next((old for old, new in carried.items() if new == axis and shape[old] == extent), None)


def _join(graph: Graph, loss: Node, path: _Path, pieces: int) -> None:
    assert isinstance(loss.op, ops.Nll)
    projection = path.nodes[-1]
    sources = joint_sources([*reversed(path.nodes), loss])
    b = Builder(graph, added_by="ProjectLosses").like(projection).but(sources=sources, position=loss.position)
    x, w = projection.inputs
    width, classes = w.shape[-2:]
    x = reshaped(b, x, (*projection.output.shape[:-1], width))
    for view, axis in reversed(path.views):
        x = _same_view(b, view, axis, x, width)

    stored = w.producer.inputs[0] if w.producer and w.producer.op == ops.Transpose((1, 0)) else None
    bias = reshaped(b, path.bias, (classes,)) if path.bias else zeros(b, w.type.with_shape((classes,)))
    op = ProjectedNll(loss.op.reduction, loss.op.ignore_index, stored is not None, pieces)
    result = b(op, stored or reshaped(b, w, (width, classes)), x, bias, loss.inputs[1])
    last = ops.Identity() if result.dtype == loss.output.dtype else ops.Cast(loss.output.dtype)
    graph.move_constraints(loss, b.like(loss).node(last, result, outputs=loss.outputs))
    graph.erase(loss)
    erase_dead(graph, path.nodes[:1])


def _same_view(b: Builder, view: Node, axis: int, x: Value, width: int) -> Value:
    if isinstance(view.op, ops.Transpose):
        return b(view.op, x)
    if isinstance(view.op, ops.Slice):
        return b(ops.Slice((*view.op.ranges[:axis], range(width), *view.op.ranges[axis + 1 :])), x)
    shape = view.output.shape
    return reshaped(b, x, resized(shape, axis, width))
