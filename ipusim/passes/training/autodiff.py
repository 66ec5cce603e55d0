"""Reverse-mode differentiation of a graph."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ipusim import ops
from ipusim.dtypes import is_float
from ipusim.errors import Error
from ipusim.ir import Builder, Graph, Kind, Node, Role, Tag, Value
from ipusim.ops.views import reshaped, zeros
from ipusim.passes.multi.placement import streamed_nodes


def backpropagate(
    graph: Graph, seeds: Mapping[Value, Value], wanted: Collection[Value]
) -> dict[Value, Value]:
    """Given the gradients of some values, build those of the `wanted` ones. Zero gradients are left out.

    Each new node has its forward node's settings and sources, and is marked as backward. Ops also build
    gradients that nobody wants, so prune afterwards.
    """
    order = _forward_order(graph)
    needed = set(wanted)
    for node in order:
        if not needed.isdisjoint(node.inputs):
            needed.update(y for y in node.outputs if is_float(y.dtype))
    gradients = dict(seeds)
    for node in reversed(order):
        dys = [gradients.get(y) for y in node.outputs]
        if not any(dys) or needed.isdisjoint(node.inputs):
            continue
        if not hasattr(node.op, "grad"):
            raise Error(f"{node} has no gradient; freeze the weights that come before it")
        b = backward_builder(graph, node, f"{node.name}_grad")
        for x, part in zip(node.inputs, node.op.grad(b, node, *dys), strict=True):
            if part is not None and x in needed:
                part = _unbroadcast(b, node, part, x)
                gradients[x] = _add(b, gradients[x], part) if x in gradients else part
    _name(graph, gradients, wanted)
    return {x: gradients[x] for x in wanted if x in gradients}


def backward_builder(graph: Graph, forward: Node, name: str) -> Builder:
    return Builder(graph, name, forward.origin.sources, "Autodiff", replace(forward.settings, backward=True))


def remove_detaches(graph: Graph) -> None:
    for node in graph:
        if isinstance(node.op, ops.Detach):
            Builder(graph).like(node).node(ops.Identity(), *node.inputs, outputs=node.outputs)
            graph.erase(node)


def _forward_order(graph: Graph) -> list[Node]:
    """What is computed from weights alone comes just before its first use.

    Reversed, that finishes each weight's gradient early, so that it need not be kept for long.
    """
    order = graph.sorted()
    due = {node: index for index, node in enumerate(order)}
    streamed = set(streamed_nodes(graph))
    for node in reversed(order):
        if node not in streamed:
            due[node] = min((due[later] for later in node.successors()), default=due[node])
    return graph.sorted(key=lambda node: due[node])


def _unbroadcast(b: Builder, node: Node, gradient: Value, x: Value) -> Value:
    """Sum over the axes along which x was broadcast."""
    extents = (1,) * (gradient.type.rank - x.type.rank) + x.shape
    fits = len(extents) == gradient.type.rank and gradient.dtype == x.dtype
    if not fits or any(own not in (1, full) for own, full in zip(extents, gradient.shape, strict=True)):
        raise Error(f"{node} gave {gradient.type} as the gradient of {x}")
    axes = tuple(axis for axis, extent in enumerate(extents) if extent != gradient.shape[axis])
    return reshaped(b, b(ops.ReduceSum(axes), gradient) if axes else gradient, x.shape)


def _add(b: Builder, total: Value, part: Value) -> Value:
    """The gradients of look-ups and of slices are mostly zeros, which are never added."""
    match total.producer, part.producer:
        case _, Node(op=ops.ScatterAdd() as scatter, inputs=[table, indices, updates]) if _is_zeros(table):
            return b(scatter, total, indices, updates)
        case Node(op=ops.Concat() as concat) as first, Node(op=other) as second if other == concat:
            if joined := _overlay(b, total, concat.axis, (first, second)):
                return joined
    return b(ops.Add(), total, part)


def _overlay(b: Builder, like: Value, axis: int, concats: Iterable[Node]) -> Value | None:
    """One concatenation of the parts that are not zero, if they do not overlap."""
    placed = []
    for concat in concats:
        start = 0
        for x in concat.inputs:
            placed += [] if _is_zeros(x) else [(start, x)]
            start += x.shape[axis]

    def gap(width: int) -> list[Value]:
        shape = (*like.shape[:axis], width, *like.shape[axis + 1 :])
        return [zeros(b, like.type.with_shape(shape))] if width else []

    parts, end = [], 0
    for start, x in sorted(placed, key=lambda each: each[0]):
        if start < end:
            return None
        parts += [*gap(start - end), x]
        end = start + x.shape[axis]
    return b(ops.Concat(axis), *parts, *gap(like.shape[axis] - end))


def _is_zeros(x: Value) -> bool:
    return bool(
        x.producer and isinstance(x.producer.op, ops.Broadcast) and x.producer.inputs[0].scalar() == 0
    )


def _name(graph: Graph, gradients: dict[Value, Value], wanted: Collection[Value]) -> None:
    """Several tensors may share one gradient. The first names it, and a wanted one gets an alias."""
    wanted = set(wanted)
    for x, gradient in gradients.items():
        tag = Tag(Kind.GRADIENT, x)
        if gradient.role is Role.RESULT and gradient.kind is not Kind.GRADIENT:
            graph.rename(gradient, tag)
        elif x in wanted and gradient.tag != tag and (beside := gradient.producer or x.producer):
            b = Builder(graph, added_by="Autodiff").like(beside).with_settings(backward=True)
            gradients[x] = b(ops.Identity(), gradient, output=tag)
