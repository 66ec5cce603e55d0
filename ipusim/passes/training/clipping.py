"""Clip gradients by their joint norm."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Value
from ipusim.kernels.activations import widen
from ipusim.ops.elementwise import mapped
from ipusim.passes.training.decompose import whole_gradients

_PASS = "ClipWeightGradientsByNorm"


class ClipGroup(NamedTuple):
    max_norm: float
    weights: Collection[str] | None = None  # None is all of them


def clip_by_norm(graph: Graph, groups: Sequence[ClipGroup], loss_scale: Value | float, terms: int) -> None:
    """The norm is that of the true gradient: the collected one, over the loss scale and over `terms`."""
    combos = whole_gradients(graph, _PASS)
    for group in groups:
        members = [node for node in combos if group.weights is None or node.inputs[0].name in group.weights]
        if not members:
            continue
        b = coordinator(graph, members, _PASS)
        scale = loss_scale if isinstance(loss_scale, Value) else b.constant(loss_scale, np.dtype(np.float32))
        factor = mapped(b, partial(_factor, group.max_norm, terms), squared_norm(b, members), scale)
        for node in members:
            own = b.like(node, f"{node.name}_clip")
            graph.set_input(node, 1, mapped(own, _scaled, node.inputs[1], factor))


def _factor(max_norm: float, terms: int, squares: Any, loss_scale: Any) -> Any:
    norm = np.sqrt(squares) / (loss_scale.astype(squares.dtype) * terms)
    return np.minimum(max_norm / (norm + 1e-6), 1)  # PyTorch's guard against a zero norm


def _scaled(gradient: Any, factor: Any) -> Any:
    wide = widen(gradient)
    return (wide * factor.astype(wide.dtype)).astype(gradient.dtype)


def coordinator(graph: Graph, combos: Sequence[Node], added_by: str) -> Builder:
    """Builds what all the combos wait for, beside the one whose gradient comes last."""
    last = max(combos, key=lambda node: node.position)
    return Builder(graph, added_by, (), added_by, last.settings, last.position)


def squared_norm(b: Builder, combos: Iterable[Node]) -> Value:
    """Of all the combos' gradients together."""
    squares = []
    for node in combos:
        gradient = node.inputs[1]
        known = [each.output for each in gradient.consumers if isinstance(each.op, ops.SquaredNorm)]
        squares.append(known[0] if known else b.like(node, f"{node.name}_norm")(ops.SquaredNorm(), gradient))
    return sum_across_places(b, squares)


def sum_across_places(b: Builder, scalars: Iterable[Value]) -> Value:
    return reduce(partial(b, ops.Add()), sums_by_place(b, scalars))


def sums_by_place(b: Builder, scalars: Iterable[Value]) -> list[Value]:
    """A total for each IPU and stage, made there, so that one number crosses a link."""
    places: dict[tuple[int | None, int | None], list[Node]] = {}
    for x in scalars:
        assert x.producer
        places.setdefault((x.producer.settings.ipu, x.producer.settings.stage), []).append(x.producer)
    totals = []
    for nodes in places.values():
        there = Builder(
            b.graph, b.name, (), b.added_by, nodes[-1].settings, max(node.position for node in nodes)
        )
        if len(nodes) == 1:
            totals.append(nodes[0].output)
        else:
            row = there(ops.Concat(0), *(there(ops.Reshape((1,)), node.output) for node in nodes))
            totals.append(there(ops.Reshape(()), there(ops.ReduceSum((0,)), row)))
    return totals
