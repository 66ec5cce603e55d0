"""Reverse-mode differentiation of a graph."""

from collections.abc import Collection, Mapping

from ipusim import ops
from ipusim.dtypes import is_float
from ipusim.errors import Error
from ipusim.ir import Builder, Graph, Kind, Node, Role, Tag, Value
from ipusim.ops.derivative import JointlyDifferentiated
from ipusim.ops.views import reshaped
from ipusim.passes.multi.placement import streamed_nodes
from ipusim.passes.regions.close import close_regions
from ipusim.passes.regions.hoist import hoist_invariants
from ipusim.passes.training.region_gradients import Choice, Method, region_gradients
from ipusim.passes.training.sums import add_part


def backpropagate(
    graph: Graph, seeds: Mapping[Value, Value], wanted: Collection[Value], is_recomputed: Choice | None = None
) -> dict[Value, Value]:
    """Given the gradients of some values, build those of the `wanted` ones. Zero gradients are left out.

    Each new node has its forward node's settings and sources, and is marked as backward. Ops also build
    gradients that nobody wants, so prune afterwards. Inside a loop or a branch, the nodes that are recomputed
    run again in its gradient, and their results are not kept.
    """
    gradients = _differentiate(graph, seeds, wanted, is_recomputed)
    _name(graph, gradients, wanted)
    return {x: gradients[x] for x in wanted if x in gradients}


def _differentiate(
    graph: Graph, seeds: Mapping[Value, Value], wanted: Collection[Value], is_recomputed: Choice | None
) -> dict[Value, Value]:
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
        b = backward_builder(graph, node, f"{node.name}_grad")
        if isinstance(node.op, ops.Loop | ops.If):
            parts = region_gradients(b, node, dys, needed, Method(_differentiate, is_recomputed))
        elif isinstance(node.op, JointlyDifferentiated):
            parts = node.op.joint_grad(b, node, [x in needed for x in node.inputs], *dys)
        elif hasattr(node.op, "grad"):
            parts = node.op.grad(b, node, *dys)
        else:
            raise Error(f"{node} has no gradient; freeze the weights that come before it")
        for x, part in zip(node.inputs, parts, strict=True):
            if part is not None and x in needed:
                part = _unbroadcast(b, node, part, x)
                gradients[x] = add_part(b, gradients[x], part) if x in gradients else part
    hoist_invariants(graph)
    close_regions(graph)
    return gradients


def backward_builder(graph: Graph, forward: Node, name: str) -> Builder:
    return Builder(graph, name, forward.origin.sources, "Autodiff", forward.settings.but(backward=True))


def remove_detaches(graph: Graph) -> None:
    for each in (*graph.subgraphs(), graph):
        for node in each:
            if isinstance(node.op, ops.Detach | ops.WithGradient):
                Builder(each).like(node).node(ops.Identity(), node.inputs[0], outputs=node.outputs)
                each.erase(node)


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
