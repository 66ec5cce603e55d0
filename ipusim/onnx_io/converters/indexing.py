"""Look-ups by index, and selection by position."""

import math
from collections.abc import Collection, Sequence
from functools import partial, reduce
from typing import NamedTuple, Self

import numpy as np

from ipusim import ops
from ipusim.dtypes import BOOL, INT64, Array, Shape, resized
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.kernels.indexing import checked_indices
from ipusim.onnx_io.converters.views import repeat
from ipusim.onnx_io.quantized_weights import rows_of
from ipusim.onnx_io.registry import OnnxBuilder, Operand, check_rank, check_shape, converts

_MOST_INSPECTED = 2**16  # indices; more are not worth working out in the hope of a view
_LONGEST_ROW = 8192  # elements: 32 KiB, about a twentieth of a tile
_KEEPING_REPEATS = (ops.Broadcast, ops.Cast, ops.Identity, ops.Reshape, ops.Slice, ops.Transpose)


@converts("Gather")
def gather(b: OnnxBuilder, table: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = b.axis(axis, table)
    result = ops.Gather(axis).infer(table.type, indices.type)
    if axis == 0 and (rows := rows_of(b, table, indices)):
        return rows
    known = b.known(indices) if 0 < indices.type.size <= _MOST_INSPECTED else None
    if known is not None and (view := _as_view(b, table, axis, known.ravel())):
        return b.reshape(view, result.shape)
    return b(ops.Gather(axis), table, indices)


def take(b: OnnxBuilder, table: Value, axis: int, indices: Array) -> Value:
    return gather(b, table, b.constant(indices, INT64, "indices"), axis=axis)


def _as_view(b: OnnxBuilder, table: Value, axis: int, indices: Array) -> Value | None:
    """Evenly spaced indices, each as often as the next, but for the first and the last: as in upsampling."""
    indices = checked_indices(indices, table.shape[axis])
    starts = np.flatnonzero(np.diff(indices, prepend=-1))
    kept, counts = indices[starts].tolist(), np.diff(starts, append=len(indices)).tolist()
    step = kept[1] - kept[0] if len(kept) > 1 else 1
    steps = range(kept[0], kept[-1] + step, step)
    if kept != list(steps) or len(set(counts[1:-1])) > 1:
        return None
    if len(set(counts)) == 1:
        return repeat(b, b.slice(table, axis, steps), axis, counts[0])
    runs = (steps[:1], counts[0]), (steps[1:-1], counts[1]), (steps[-1:], counts[-1])
    return b(ops.Concat(axis), *(repeat(b, b.slice(table, axis, run), axis, n) for run, n in runs if run))


@converts("GatherElements")
def gather_elements(b: OnnxBuilder, table: Value, indices: Value, *, axis: int = 0) -> Value:
    if whole := WholeRows.of(b, table, indices, axis := b.axis(axis, table)):
        return whole.restored(b, gather_at(b, b.transpose(table, whole.order), whole.coordinates))
    if not within_short_rows(table, indices, axis):
        return gather_at(b, table, element_coordinates(b, table, indices, axis))
    return b.move_axis(b(ops.GatherInRows(), *(b.move_axis(x, axis, -1) for x in (table, indices))), -1, axis)


class WholeRows(NamedTuple):
    """Indices that were expanded along features, as in message passing, address whole rows."""

    order: list[int]
    """Of the axes, with the features last."""
    coordinates: list[Value]
    """Along the other axes."""

    @classmethod
    def of(cls, b: OnnxBuilder, table: Value, indices: Value, axis: int) -> Self | None:
        if indices.type.rank != table.type.rank or not indices.type.size:
            return None
        features = sorted(i for i in repeated_axes(indices) - {axis} if indices.shape[i] == table.shape[i])
        if math.prod(table.shape[i] for i in features) == 1:
            return None
        others = [i for i in range(table.type.rank) if i not in features]
        coordinates = element_coordinates(b, table, first_along(b, indices, features), axis)
        kept = [b.reshape(coordinates[i], [coordinates[i].shape[j] for j in others]) for i in others]
        return cls(others + features, kept)

    def restored(self, b: OnnxBuilder, x: Value) -> Value:
        return b.transpose(x, map(self.order.index, range(len(self.order))))


def repeated_axes(x: Value) -> set[int]:
    """Those along which views alone show that nothing varies."""
    single = {axis for axis, extent in enumerate(x.shape) if extent == 1}
    if not x.producer or not isinstance(x.producer.op, _KEEPING_REPEATS):
        return single
    source = x.producer.inputs[0]
    repeated = repeated_axes(source)
    if isinstance(x.producer.op, ops.Transpose):
        return {axis for axis, old in enumerate(x.producer.op.perm) if old in repeated}
    if isinstance(x.producer.op, ops.Reshape):
        # An axis is a range of strides, and may not meet one that varies.
        varying = [_strides(source.shape, axis) for axis in range(source.type.rank) if axis not in repeated]
        spans = enumerate(_strides(x.shape, axis) for axis in range(x.type.rank))
        apart = (i for i, (low, high) in spans if all(not a % high or not low % z for a, z in varying))
        return single.union(apart) if x.type.size else single
    added = x.type.rank - source.type.rank
    return single.union(range(added), (axis + added for axis in repeated))


def _strides(shape: Shape, axis: int) -> tuple[int, int]:
    return math.prod(shape[axis + 1 :]), math.prod(shape[axis:])


def first_along(b: OnnxBuilder, x: Value, axes: Collection[int]) -> Value:
    return b(ops.Slice(tuple(range(n)[: 1 if axis in axes else n] for axis, n in enumerate(x.shape))), x)


def within_short_rows(table: Value, indices: Value, axis: int) -> bool:
    """Then each tile can keep whole rows, and need not see the indices of the others."""
    rows = [x.shape[:axis] + x.shape[axis + 1 :] for x in (table, indices)]
    return table.type.rank == indices.type.rank and rows[0] == rows[1] and table.shape[axis] <= _LONGEST_ROW


def element_coordinates(b: OnnxBuilder, table: Value, indices: Value, axis: int) -> list[Value]:
    """Of the elements that have the indices' own positions, except along one axis."""
    extents = enumerate(zip(indices.shape, table.shape, strict=False))
    if indices.type.rank != table.type.rank or any(i != axis and n > limit for i, (n, limit) in extents):
        raise Error(f"indices {indices.type} do not suit {table.type}")
    return [
        b(ops.CheckIndices(extent), indices) if i == axis else b.positions(indices.shape, i)
        for i, extent in enumerate(table.shape)
    ]


@converts("GatherND")
def gather_nd(b: OnnxBuilder, table: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return gather_at(b, table, listed_coordinates(b, table, indices, batch_dims))


def listed_coordinates(b: OnnxBuilder, table: Value, indices: Value, batch_dims: int = 0) -> list[Value]:
    """The last axis of the indices lists a coordinate for each leading axis of the table."""
    shape, depth = indices.shape[:-1], indices.shape[-1] if indices.shape else 0
    fits = 0 <= batch_dims <= len(shape) and 0 < depth <= table.type.rank - batch_dims
    if not fits or shape[:batch_dims] != table.shape[:batch_dims]:
        raise Error(f"indices {indices.type} with {batch_dims} batch axes do not suit {table.type}")
    extents = enumerate(table.shape[batch_dims : batch_dims + depth])
    given = (b(ops.CheckIndices(extent), b.pick(indices, len(shape), i)) for i, extent in extents)
    return [*(b.positions(shape, axis) for axis in range(batch_dims)), *given]


def flattened(b: OnnxBuilder, table: Value, coordinates: Sequence[Value]) -> tuple[Value, Value]:
    """The table with its leading axes as one, and the coordinates along those as rows of that."""
    leading, rest = table.shape[: len(coordinates)], table.shape[len(coordinates) :]
    terms = (b(ops.Mul(), x, math.prod(leading[axis + 1 :])) for axis, x in enumerate(coordinates))
    return b.reshape(table, (math.prod(leading), *rest)), reduce(partial(b, ops.Add()), terms)


def gather_at(b: OnnxBuilder, table: Value, coordinates: Sequence[Value]) -> Value:
    return gather(b, *flattened(b, table, coordinates))


@converts("ReverseSequence")
def reverse_sequence(
    b: OnnxBuilder, x: Value, sequence_lens: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    if {batch_axis, time_axis} != {0, 1} or x.type.rank < 2:
        raise Error(f"the batch and the time must be the first two axes of {x.type}")
    check_shape(sequence_lens, (x.shape[batch_axis],))
    batch, time = b.positions(x.shape[:2], batch_axis), b.positions(x.shape[:2], time_axis)
    lengths = b.reshape(b(ops.CheckIndices(x.shape[time_axis] + 1), sequence_lens), batch.shape)
    source = b.map(lambda t, length: np.where(t < length, length - 1 - t, t), time, lengths)
    return gather_at(b, x, [batch, source] if time_axis else [source, batch])


@converts("Compress")
def compress(b: OnnxBuilder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    check_rank(condition, 1)
    x = b.reshape(x, (x.type.size,)) if axis is None else x
    return take(b, x, axis or 0, np.flatnonzero(b.array(condition)))


@converts("TopK")
def top_k(
    b: OnnxBuilder, x: Value, k: Operand, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """The results are always sorted, which `sorted=0` allows."""
    axis = b.axis(axis, x)
    node = b.node(ops.TopK(b.integer(k), bool(largest)), b.move_axis(x, axis, -1))
    return [b.move_axis(y, -1, axis) for y in node.outputs]


@converts("OneHot")
def one_hot(b: OnnxBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    if not 0 < (classes := b.number(depth)) < 2**31:
        raise Error(f"it cannot have {classes} classes")
    check_shape(values, (2,))
    [axis], classes = b.axes(axis, indices.type.rank + 1), int(classes)
    shape = (*indices.shape[:axis], classes, *indices.shape[axis:])
    wanted = b.reshape(b.cast(indices, INT64), resized(shape, axis, 1))
    if b.opset >= 11:
        wanted = b.map(lambda index: np.where(index < 0, index + classes, index), wanted)
    hot = b(ops.Equal(), wanted, b.positions(shape, axis))
    return b(ops.Where(), hot, b.pick(values, 0, 1), b.pick(values, 0, 0))


@converts("Trilu")
def triangle(b: OnnxBuilder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.type.rank < 2:
        raise Error(f"{x.type} is not a matrix")
    rows, columns = (b.positions(x.shape[-2:], axis) for axis in (0, 1))
    diagonal = b(ops.Add(), rows, b.reshape(k, ())) if k else rows
    dropped = b(ops.Less() if upper else ops.Greater(), columns, diagonal)
    return b(ops.Where(), dropped, b.constant(0, x.dtype), x)


@converts("NonZero")
def non_zero(b: OnnxBuilder, x: Value) -> Value:
    """Only of a constant, as the result's shape depends on the values."""
    return b.constant(np.argwhere(np.atleast_1d(b.array(b.cast(x, BOOL)))).T, INT64)
