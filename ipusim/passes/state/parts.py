"""Write straight into a part of some state.

PyTorch spells `cache[1].index_copy_(...)` as a scatter into a slice, and a second one that puts the whole
slice back. The two become one scatter into the cache, seen through the slice.
"""

from collections.abc import Sequence

import numpy as np

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Op, Value
from ipusim.passes.fold import is_pure
from ipusim.passes.prune import erase_dead

WHOLE_VIEWS = (ops.Identity, ops.Reshape, ops.Transpose)


def scatter_into_part(graph: Graph, outer: Node) -> None:
    """If the node only puts back a slice that another scatter has changed."""
    nest = [outer]
    while inner := _put_back_by(nest[-1]):
        nest.append(inner)
    if len(nest) == 1:
        return
    (whole, views), b = _viewed(nest[-1].inputs[0]), Builder(graph).like(nest[-1])
    written = b(ops.ScatterIntoState(nest[-1].op, views), whole, *nest[-1].inputs[1:])
    for node in nest:
        result = written
        for view in _viewed(node.inputs[0])[1]:
            result = b.like(node)(view, result)
        graph.replace(node.output, result)
        erase_dead(graph, [node])


def _put_back_by(outer: Node) -> Node | None:
    if not (place := _replaced_slice(outer)):
        return None
    changed, on_the_way_back = _viewed(outer.inputs[2], WHOLE_VIEWS)
    if not (inner := changed.producer) or not isinstance(inner.op, ops.Scatter | ops.ScatterAdd):
        return None
    (whole, to_outer), (same, to_inner) = _viewed(outer.inputs[0]), _viewed(inner.inputs[0])
    if same is not whole or inner.settings != outer.settings or not (is_pure(inner) and is_pure(outer)):
        return None
    wanted = _elements(whole, [*to_outer, place, ops.Reshape(outer.inputs[2].shape)])
    return inner if wanted and wanted == _elements(whole, [*to_inner, *on_the_way_back]) else None


def _replaced_slice(node: Node) -> ops.Slice | None:
    """Of a scatter whose indices are known, and evenly spaced."""
    if not isinstance(node.op, ops.Scatter) or node.op.combiner != "replace":
        return None
    table, indices, _ = node.inputs
    if isinstance(node.op, ops.ScatterInRows):  # of one column, the same in every row
        number = _viewed(indices, (ops.View,))[0].scalar() if indices.shape[-1] == 1 else None
        axis, known = table.type.rank - 1, None if number is None else np.array([number])
    else:
        axis, known = 0, indices.known()
    if known is None or not (places := known.ravel().tolist()):
        return None
    steps = range(places[0], places[-1] + 1, max(places[1] - places[0], 1) if places[1:] else 1)
    is_slice = places == list(steps) and places[0] >= 0 and places[-1] < table.shape[axis]
    return ops.Slice.along(table.shape, axis, steps) if is_slice else None


def _viewed(x: Value, kinds: tuple[type, ...] = (*WHOLE_VIEWS, ops.Slice)) -> tuple[Value, tuple[Op, ...]]:
    """What x is a view of, and the way from there."""
    views = []
    while x.producer and isinstance(x.producer.op, kinds) and len(x.producer.inputs) == 1:
        views.append(x.producer.op)
        x = x.producer.inputs[0]
    return x, tuple(reversed(views))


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
