"""Automatic loss scaling: keep the gradients just under half's largest value, and skip broken updates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF, LARGEST_HALF
from ipusim.errors import Error
from ipusim.ir import Builder, Graph, Kind, Node, Tag, Type, Value
from ipusim.ir.walks import downstream
from ipusim.ops.elementwise import cast_to, mapped
from ipusim.ops.rules import normal_range
from ipusim.ops.state import Accumulation
from ipusim.passes.training.clipping import coordinator, squared_norm, sum_across_places, sums_by_place
from ipusim.passes.training.decompose import whole_gradients
from ipusim.passes.training.state import counter_tag, state_variable

_PASS = "AutomaticLossScale"


@dataclass(frozen=True)
class AutomaticScaling:
    initial: float = 1.0
    edge: float = 0.125  # a gradient is large from this share of half's largest value
    threshold: float = 1e-7  # the share of large gradients above which the scale is halved
    period: int = 1  # updates between changes
    every_gradient: bool = False  # is watched, and not only those of products and weights

    def __post_init__(self) -> None:
        if not (self.initial > 0 and 0 <= self.edge <= 1 and 0 <= self.threshold <= 1 and self.period >= 1):
            raise Error(f"{self} needs a positive initial scale and period, and shares from 0 to 1")


def automatic_loss_scale(
    graph: Graph,
    settings: AutomaticScaling,
    scale: Value,
    micro_batches: int,
    replicas: int,
) -> None:
    tracked = _tracked(graph, scale, settings.every_gradient)
    combos = whole_gradients(graph, _PASS, always_zero=True)
    if not combos:
        raise Error("automatic loss scaling needs a weight to train")
    b = coordinator(graph, combos, _PASS)
    large = _count_large(b, tracked, settings.edge * LARGEST_HALF)
    if replicas > 1:
        large = b(ops.ReplicatedAllReduce(replicas), large)
    allowed = settings.threshold * sum(x.type.size for x in tracked) * micro_batches * replicas
    finite = mapped(b, lambda squares: squares < np.inf, squared_norm(b, combos))
    _guard(b, combos, finite, scale)

    updates = state_variable(b, Tag(Kind.STATE, scale, "Step___"), Type(FLOAT, ()))
    updates = b(ops.Accumulate(Accumulation.ADD), updates, 1.0)
    due = mapped(b, lambda count: count % settings.period == 0, updates)
    lower = mapped(b, lambda count, finite: (count > allowed) | ~finite, large, finite)
    update = ops.LossScaleUpdate(*normal_range(scale.dtype))
    b(update, scale, due, lower, output=Tag(Kind.UPDATED, scale))


def _tracked(graph: Graph, scale: Value, every_gradient: bool) -> list[Value]:
    """The gradients to watch, each once, however it is viewed: the half ones, if there are any."""
    backward = downstream(scale.consumers)
    found: dict[Value, None] = {}
    for node in graph.sorted():
        if node in backward:
            for x in _watched_at(node, every_gradient):
                while x.producer and isinstance(x.producer.op, ops.Identity | ops.Reshape | ops.Transpose):
                    if x.producer.inputs[0] is scale:
                        break
                    x = x.producer.inputs[0]
                if x.producer in backward:
                    found[x] = None
    return [x for x in found if x.dtype == HALF] or list(found)


def _watched_at(node: Node, every_gradient: bool) -> list[Value]:
    if isinstance(node.op, ops.Combo):
        return node.inputs[1:2]
    if isinstance(node.op, ops.MatMul | ops.Conv):
        return [*node.inputs, node.output]
    if isinstance(node.op, ops.QuantizedMatMul):
        return [node.inputs[0], node.output]
    if every_gradient and not node.op.is_view:
        return [y for y in node.outputs if y.kind is Kind.GRADIENT]
    return []


def _count_large(b: Builder, tracked: Sequence[Value], edge: float) -> Value:
    """Over the micro-batches of an update, on one replica. A NaN counts as large."""

    def is_large(x: Any) -> Any:
        return (~(abs(x) < edge)).astype(x.dtype)

    counts = []
    for x in tracked:
        assert x.producer
        own = b.like(x.producer, f"{x.producer.name}_histogram")
        counts.append(own(ops.SquaredNorm(), mapped(own, is_large, x)))
    totals = []
    for count in sums_by_place(b, counts):
        assert count.producer
        there = b.like(count.producer, _PASS)
        counter = state_variable(b, counter_tag(there.settings, "Large"), Type(FLOAT, ()))
        add = there.node(ops.Accumulate(Accumulation.ADD), counter, count)
        once = there.with_settings(context=b.settings.context)
        b.graph.constrain(
            add, once.node(ops.AccumulatorZero(), counter, outputs=[Tag(Kind.UPDATED, counter)])
        )
        totals.append(add.output)
    return sum_across_places(b, totals)


def _guard(b: Builder, combos: Sequence[Node], finite: Value, scale: Value) -> None:
    """Make each combo wait for `finite`, and read scalars that follow the scale.

    The host writes those for a scale of 1.
    """
    followers: dict[tuple[Value, int | None, int | None], Value] = {}

    def following(x: Value, power: int, node: Node) -> Value:
        key = x, node.settings.ipu, node.settings.stage
        if power and key not in followers:
            assert x.tag
            there = b.like(node, _PASS)
            factor = cast_to(there, scale, x.dtype)
            followers[key] = there(
                ops.Mul() if power > 0 else ops.Div(), x, factor, output=x.tag._replace(suffix="")
            )
        return followers.get(key, x)

    for node in combos:
        assert isinstance(node.op, ops.Combo)
        weight, gradient, *written = node.inputs
        scalars = [
            following(x, slot.power, node) for x, slot in zip(written, node.op.recipe.scalars, strict=True)
        ]
        own = Builder(b.graph, added_by=node.origin.added_by).like(node)
        op = replace(node.op, guarded=True)
        b.graph.move_constraints(node, own.node(op, weight, gradient, *scalars, finite, outputs=node.outputs))
        b.graph.erase(node)
