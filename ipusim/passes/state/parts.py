"""Write straight into a part of some state.

A pure graph spells `cache[:, 3] = x` as a concatenation of x with the rest of the cache, and
`cache[1].index_copy_(...)` as a scatter into a slice, which a second node puts back. Each such nest of writes
becomes one `WriteIntoState`, of the innermost write and the views that lead to its place.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Op, Value
from ipusim.passes.fold import is_pure
from ipusim.passes.prune import erase_dead

WHOLE_VIEWS = (ops.Identity, ops.Reshape, ops.Transpose)


class _Write(NamedTuple):
    """A node whose result is these `views` of `whole`, with some elements changed."""

    node: Node
    whole: Value
    views: tuple[Op, ...]
    place: ops.Slice | None  # of the result, if the last operand simply replaces it
    operands: list[Value]


def write_into_part(graph: Graph, node: Node, states: Container[Value]) -> Value | None:
    """If the node changes some elements of one of the `states`, rewrite it and return the new value."""
    if not (outer := _as_write(node)) or outer.whole not in states:
        return None
    if node.output.type.size != outer.whole.type.size:
        return None
    nest = [outer]
    while inner := _put_back_by(nest[-1]):
        nest.append(inner)
    last, b = nest[-1], Builder(graph).like(nest[-1].node)
    if isinstance(last.node.op, ops.Concat) and last.place:
        op = ops.WriteIntoState(ops.Assign(), (*last.views, last.place))
    else:
        op = ops.WriteIntoState(last.node.op, last.views)
    written = b(op, outer.whole, *last.operands)
    for each in nest:
        result = written
        for view in each.views:
            result = b.like(each.node)(view, result)
        graph.replace(each.node.output, result)
        erase_dead(graph, [each.node])
    return written


def viewed(x: Value, kinds: tuple[type, ...] = (*WHOLE_VIEWS, ops.Slice)) -> tuple[Value, tuple[Op, ...]]:
    """What x is a view of, and the way from there."""
    views = []
    while x.producer and isinstance(x.producer.op, kinds) and len(x.producer.inputs) == 1:
        views.append(x.producer.op)
        x = x.producer.inputs[0]
    return x, tuple(reversed(views))


def _as_write(node: Node) -> _Write | None:
    if isinstance(node.op, ops.Scatter | ops.ScatterAdd) and is_pure(node):
        return _Write(node, *viewed(node.inputs[0]), _replaced_slice(node), node.inputs[1:])
    if isinstance(node.op, ops.Concat) and is_pure(node):
        return next(
            filter(None, (_as_new_part(node, node.op.axis, i) for i in range(len(node.inputs)))), None
        )
    return None


def _as_new_part(concat: Node, axis: int, index: int) -> _Write | None:
    """If all the other parts are slices of one tensor, and lie as they did there."""
    edges = np.cumsum([0, *(x.shape[axis] for x in concat.inputs)]).tolist()
    found = set()
    for start, x in zip(edges, concat.inputs, strict=False):
        if start == edges[index] and x is concat.inputs[index]:
            continue
        if not (maker := x.producer) or not isinstance(maker.op, ops.Slice):
            return None
        ranges, own = list(maker.op.ranges), maker.op.ranges[axis]
        ranges[axis] = range(first := own.start - start, first + edges[-1])
        if own != range(own.start, own.start + len(own)) or first < 0:
            return None
        found.add((maker.inputs[0], tuple(ranges)))
    if len(found) != 1:
        return None
    [(base, box)] = found
    if box[axis].stop > base.shape[axis]:
        return None
    whole, views = viewed(base)
    views += () if box == tuple(map(range, base.shape)) else (ops.Slice(box),)
    place = ops.Slice.along(concat.output.shape, axis, range(edges[index], edges[index + 1]))
    return _Write(concat, whole, views, place, [concat.inputs[index]])


def _put_back_by(outer: _Write) -> _Write | None:
    """The write whose result this one only returns to where it came from."""
    changed, way_back = viewed(part := outer.operands[-1], WHOLE_VIEWS)
    if not (outer.place and changed.producer and (inner := _as_write(changed.producer))):
        return None
    if inner.whole is not outer.whole or inner.node.settings != outer.node.settings:
        return None
    wanted = _elements(outer.whole, [*outer.views, outer.place, ops.Reshape(part.shape)])
    return inner if wanted and wanted == _elements(outer.whole, [*inner.views, *way_back]) else None


def _replaced_slice(node: Node) -> ops.Slice | None:
    """Of a scatter whose indices are known, and evenly spaced."""
    if not isinstance(node.op, ops.Scatter) or node.op.combiner != "replace":
        return None
    table, indices, _ = node.inputs
    if isinstance(node.op, ops.ScatterInRows):  # of one column, the same in every row
        number = viewed(indices, (ops.View,))[0].scalar() if indices.shape[-1] == 1 else None
        axis, known = table.type.rank - 1, None if number is None else np.array([number])
    else:
        axis, known = 0, indices.known()
    if known is None or not (places := known.ravel().tolist()):
        return None
    steps = range(places[0], places[-1] + 1, max(places[1] - places[0], 1) if places[1:] else 1)
    is_slice = places == list(steps) and places[0] >= 0 and places[-1] < table.shape[axis]
    return ops.Slice.along(table.shape, axis, steps) if is_slice else None


def _elements(x: Value, views: Sequence[Op]) -> tuple[int, list[int]] | None:
    """Where the view starts, and its stride along each axis that has a length. None if no strides serve."""
    shape, start = x.shape, 0
    strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    for view, following in zip(views, [*views[1:], None], strict=True):
        match view:
            case ops.Transpose(perm):
                shape, strides = tuple(shape[axis] for axis in perm), [strides[axis] for axis in perm]
            case ops.Slice(ranges):
                start += sum(r.start * stride for r, stride in zip(ranges, strides, strict=True))
                shape = tuple(map(len, ranges))
                strides = [r.step * stride for r, stride in zip(ranges, strides, strict=True)]
            case ops.Reshape(new) if not isinstance(following, ops.Reshape):
                unread = np.lib.stride_tricks.as_strided(np.empty(0, np.int8), shape, strides)
                try:
                    shape, strides = new, list(unread.reshape(new, copy=False).strides)
                except ValueError:
                    return None
    return start, [stride for stride, extent in zip(strides, shape, strict=True) if extent > 1]
