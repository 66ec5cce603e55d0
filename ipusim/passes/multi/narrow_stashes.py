"""Store what waits for the backward pass in a narrower dtype: stashes, and what recomputation starts from.

The forward pass goes on with the exact tensor, so only gradients change. Integers, single numbers, statistics
and the rows that a loop keeps of each trip are stored as they are. A chip without FP8 converts in software.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ipusim import ops
from ipusim.dtypes import SMALLEST_NORMAL_HALF, DType, is_float
from ipusim.errors import Error
from ipusim.ir import Builder, Context, Graph, Kind, Node, Tag, Value
from ipusim.ops.elementwise import mapped
from ipusim.ops.rules import normal_range
from ipusim.passes.multi.placement import streamed_nodes
from ipusim.passes.prune import erase_dead

_PASS = "NarrowStashes"


def narrow_stashes(graph: Graph, dtype: DType) -> None:
    """For a graph with its clones and its stashes."""
    forward = [node for node in streamed_nodes(graph) if not node.settings.backward]
    activations = list(filter(_is_activation, (*graph.inputs, *(y for x in forward for y in x.outputs))))
    stashes = [node for x in activations for node in x.consumers if _is_for_gradients(node)]
    checkpoints = [x for x in activations if any(node.output.kind is Kind.RECOMPUTED for node in x.consumers)]
    if not stashes and not checkpoints:
        raise Error("stash_precision has nothing to work on: no activation is stashed, or recomputed from")
    for stash in stashes:
        if stash.output.dtype.itemsize > dtype.itemsize:
            _narrow_stash(graph, stash, dtype)
    for x in checkpoints:
        if x.dtype.itemsize > dtype.itemsize:
            _narrow_checkpoint(graph, x, _backward(x.consumers), dtype)


def _is_activation(x: Value) -> bool:
    """A statistic beside an op's result, such as a norm's mean, is small, and every element depends on it."""
    is_statistic = x.type.size <= 1 or bool(x.producer and x.type.size < x.producer.output.type.size)
    return is_float(x.dtype) and not is_statistic and x.kind not in (Kind.STASHED, Kind.RESTORED)


def _is_for_gradients(stash: Node) -> bool:
    return isinstance(stash.op, ops.Stash) and all(node.settings.backward for node in stash.output.consumers)


def _backward(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.settings.backward and node.settings.context is Context.NORMAL]


def _narrow_stash(graph: Graph, stash: Node, dtype: DType) -> None:
    x, b = stash.inputs[0], Builder(graph, added_by=_PASS).like(stash)
    code = _Code(x.dtype, dtype)
    rings = [b(stash.op, part, output=Tag(Kind.STASHED, part)) for part in code.narrowed(b, x)]
    restores = list(stash.output.consumers)
    for restore in restores:
        b = b.like(restore)
        parts = [b(restore.op, ring, output=Tag(Kind.RESTORED, ring.of)) for ring in rings]
        graph.replace(restore.output, code.widened(b, parts))
    erase_dead(graph, restores)


def _narrow_checkpoint(graph: Graph, x: Value, readers: list[Node], dtype: DType) -> None:
    code, first = _Code(x.dtype, dtype), min(readers, key=lambda node: node.position)
    b = Builder(graph, added_by=_PASS).like(first, f"{x.name}/kept").with_settings(priority=0.0)
    # At once, so that x can go as soon as the forward pass has done with it.
    early = b.but(position=x.producer.position if x.producer else 0)
    restored = code.widened(b, code.narrowed(early.with_settings(backward=False, priority=1.0), x))
    graph.redirect(readers, x, restored)


@dataclass(frozen=True)
class _Code:
    """Half holds a tensor as it is. FP8's range is too short for that, so a scale goes with it."""

    wide: DType
    narrow: DType

    def narrowed(self, b: Builder, x: Value) -> list[Value]:
        """What is out of range saturates, as a mask's minus infinity must."""
        most, dtype = normal_range(self.narrow)[1], self.narrow
        if dtype.itemsize > 1:
            return [mapped(b.named(f"{x.name}/narrow"), lambda x: np.clip(x, -most, most).astype(dtype), x)]
        b, axes = b.named(f"{x.name}/scale"), tuple(range(x.type.rank))
        low, high = (b(ops.Reshape(()), b(op(axes), x)) for op in (ops.ReduceMin, ops.ReduceMax))
        limits = (
            SMALLEST_NORMAL_HALF,
            normal_range(self.wide)[1] / 256,
        )  # times any FP8 number, it stays finite
        scale = mapped(b, lambda low, high: np.clip(np.maximum(-low, high) / most, *limits), low, high)
        inverse = mapped(b, np.reciprocal, scale)
        b = b.named(f"{x.name}/narrow")
        return [mapped(b, lambda x, by: np.clip(x * by, -most, most).astype(dtype), x, inverse), scale]

    def widened(self, b: Builder, parts: list[Value]) -> Value:
        x = b(ops.Cast(self.wide), parts[0])
        return b(ops.Mul(), x, parts[1]) if parts[1:] else x
