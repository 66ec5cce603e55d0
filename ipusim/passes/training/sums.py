"""Add up the parts of a gradient."""

from collections.abc import Iterable

from ipusim import ops
from ipusim.ir import Builder, Node, Value
from ipusim.ops.views import margin


def add_part(b: Builder, total: Value, part: Value) -> Value:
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

    parts, end = [], 0
    for start, x in sorted(placed, key=lambda each: each[0]):
        if start < end:
            return None
        parts += [*margin(b, like, axis, start - end), x]
        end = start + x.shape[axis]
    return b(ops.Concat(axis), *parts, *margin(b, like, axis, like.shape[axis] - end))


def _is_zeros(x: Value) -> bool:
    return bool(
        x.producer and isinstance(x.producer.op, ops.Broadcast) and x.producer.inputs[0].scalar() == 0
    )
