"""The operators that turn extents into numbers or numbers into extents, for operands that vary."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, INT32, INT64, Array, is_float
from ipusim.errors import Error
from ipusim.ir import Type, Value
from ipusim.onnx_io.converters import constants, cumulative, indexing, reductions, scatters, views
from ipusim.onnx_io.limits import check_table
from ipusim.onnx_io.registry import (
    CONVERTERS,
    Conversion,
    Converter,
    Function,
    Item,
    Operand,
    Subgraph,
    as_tensor,
)
from ipusim.onnx_io.varying.builder import VaryingBuilder
from ipusim.onnx_io.varying.lengths import Extents, is_constant

OVERRIDES: dict[tuple[str, str], Conversion] = {}
"""By domain and operator."""

_FAR = 2**40  # beyond any extent, yet safe to add to


def _overrides(operator: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OVERRIDES["", operator] = Converter(1, function, containers=False)
        return function

    return register


def _columns(shapes: Array) -> Extents:
    return dict(enumerate(shapes.T))


@_overrides("Shape")
def shape(b: VaryingBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    if is_constant(table := b.lengths.shape(x)[:, start:end]):
        return b.constant(table[0], INT64)
    if (key := ("shape", b.settings, table.tobytes())) not in b.lengths.built:
        b.lengths.built[key] = b.stack([b.from_table(column) for column in table.T])
    return b.lengths.built[key]


@_overrides("Size")
def size(b: VaryingBuilder, x: Value) -> Value:
    return b.from_table(b.lengths.shape(x).prod(axis=1))


@_overrides("Range")
def arange(b: VaryingBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    if not (step := b.number(delta)):
        raise Error("its step is 0")
    first, last = (b.table_of(x)[:, 0] for x in (start, limit))
    counts = np.ceil((last - first) / step).clip(0).astype(INT64)
    check_table(most := int(counts.max()))
    steps = b.table("range", Type(start.dtype, (most,)), lambda: step * np.arange(most))
    return b.marked(b(ops.Add(), b.reshape(start, ()), steps), {0: counts})


@_overrides("ConstantOfShape")
def constant_of_shape(b: VaryingBuilder, shape: Value, *, value: Value | None = None) -> Value:
    return _expanded(b, b.reshape(value, ()) if value else b.constant(0, FLOAT), b.table_of(shape))


@_overrides("EyeLike")
def eye_like(b: VaryingBuilder, like: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    return b.marked(constants.eye_like(b, like, dtype=dtype, k=k), b.extents(like))


@_overrides("Expand")
def expand(b: VaryingBuilder, x: Value, shape: Value) -> Value:
    return _expanded(b, x, b.table_of(shape))


def _expanded(b: VaryingBuilder, x: Value, wanted: Array) -> Value:
    rank = max(x.type.rank, wanted.shape[1])
    x = b.reshape(x, (*[1] * (rank - x.type.rank), *x.shape))
    own, wanted = b.lengths.shape(x), np.pad(wanted, [(0, 0), (rank - wanted.shape[1], 0)], constant_values=1)
    is_spread = np.array(x.shape) == 1
    fits = is_spread & (wanted >= 0) | (wanted == 1) | (wanted == own)
    b.lengths.check(fits.all(axis=1), f"cannot expand {x.name!r} for every length of the sequence")
    room = np.where(is_spread, wanted.max(axis=0), x.shape).tolist()
    extents = _columns(np.where(is_spread, wanted, own))
    return b.marked(b.broadcast(b.bare(x), room), extents, b.lengths.zeroed.get(x, ()))


@_overrides("Tile")
def tile(b: VaryingBuilder, x: Value, repeats: Value) -> Value:
    """An axis of 1 may be repeated a varying number of times."""
    counts = b.table_of(repeats)
    if counts.shape[1] != x.type.rank:
        raise Error(f"cannot repeat {x.type} by {counts[0].tolist()}")
    is_single = np.array(x.shape) == 1
    if not is_constant(others := np.where(is_single, 1, counts)):
        raise Error("a number of repeats that changes with the length of the sequence is not supported")
    return _expanded(b, views.tile(b, x, b.constant(others[0], INT64)), np.where(is_single, counts, 1))


@_overrides("Reshape")
def reshape(b: VaryingBuilder, x: Value, shape: Operand, *, allowzero: int = 0) -> Value:
    own, wanted = b.lengths.shape(x), b.table_of(shape).astype(INT64)
    if not allowzero:
        shared = np.s_[:, : min(own.shape[1], wanted.shape[1])]
        wanted[shared] = np.where(wanted[shared] == 0, own[shared], wanted[shared])
    sizes = own.prod(axis=1, keepdims=True)
    wanted = np.where(wanted == -1, sizes // abs(wanted.prod(axis=1, keepdims=True)).clip(1), wanted)
    fits = (wanted.prod(axis=1) == sizes[:, 0]) & (wanted >= 0).all(axis=1)
    b.lengths.check(fits, f"cannot reshape {x.name!r} for every length of the sequence")
    return _reshaped(b, x, wanted)


@_overrides("Flatten")
def flatten(b: VaryingBuilder, x: Value, *, axis: int = 1) -> Value:
    halves = np.hsplit(b.lengths.shape(x), [axis if axis == x.type.rank else b.axis(axis, x)])
    return _reshaped(b, x, np.stack([half.prod(axis=1) for half in halves], axis=1))


def _reshaped(b: VaryingBuilder, x: Value, wanted: Array) -> Value:
    own, room = b.lengths.shape(x), wanted.max(axis=0).tolist()
    varying = [axis for axis, column in enumerate(wanted.T) if not is_constant(column)]
    for old, new in zip(sorted(b.extents(x)), varying, strict=False):  # a cache keeps its spare room
        room[new] = room[new] * x.shape[old] // max(int(own[:, old].max()), 1)
    if not x.type.size:
        return b.marked(b.full(room, 0, x.dtype), _columns(wanted))
    is_view = math.prod(room) == x.type.size and b.reshaped_extents(x, tuple(room)) is not None
    if is_view and np.array_equal(b.lengths.shape(y := b.reshape(x, room)), wanted):
        return y
    return _repacked(b, x, wanted)


def _repacked(b: VaryingBuilder, x: Value, wanted: Array) -> Value:
    """A reshape that moves the padding, as from [heads, sequence] to one axis, is a look-up."""
    own, room = b.lengths.shape(x), tuple(wanted.max(axis=0).tolist())
    same = 0  # trailing axes, which are looked up whole
    while same < min(x.type.rank, len(room)) - 1 and (own[:, -1 - same] == room[-1 - same]).all():
        if not is_constant(wanted[:, -1 - same]) or x.shape[-1 - same] != room[-1 - same]:
            break
        same += 1
    leading, place = room[: len(room) - same], b.constant(0, INT64)
    for axis in range(len(leading)):
        place = b(ops.Add(), b(ops.Mul(), place, b.from_table(wanted[:, axis])), b.positions(leading, axis))
    coordinates: list[Value] = []
    for axis in reversed(range(x.type.rank - same)):
        extent = b.from_table(own[:, axis].clip(1))
        coordinates.insert(0, b.map(np.remainder, place, extent))
        place = b.map(np.floor_divide, place, extent)
    return b.marked(indexing.gather_at(b, b.bare(x), coordinates), _columns(wanted))


@_overrides("Slice")
def slice_(
    b: VaryingBuilder,
    x: Value,
    starts: Operand,
    ends: Operand,
    axes: Operand | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, lasts = (b.table_of(each).astype(INT64).clip(-_FAR, _FAR).T for each in (starts, ends))
    for axis, first, last, step in views.slices_by_axis(b, x, firsts, lasts, axes, steps):
        extent, back = b.lengths.shape(x)[:, axis], int(step < 0)
        first = np.where(first < 0, first + extent, first).clip(0, extent - back)
        last = np.where(last < 0, last + extent, last).clip(-back, extent - back)
        counts = (-((first - last) // max(min(step, _FAR), -_FAR))).clip(0)
        if step != 1 or not np.array_equal(counts, extent):
            x = _sliced(b, x, axis, first, counts, step if counts.max() > 1 else 1)
    return x


def _sliced(b: VaryingBuilder, x: Value, axis: int, first: Array, counts: Array, step: int) -> Value:
    most, last = int(counts.max()), x.shape[axis] - 1
    if is_constant(first) or not most:
        y = b.slice(b.bare(x), axis, range(int(first[0]), int(first[0]) + most * step, step))
    else:
        offsets = b.constant(step * np.arange(most), INT64)
        places = b.map(lambda i, j: np.minimum(np.maximum(i + j, 0), last), b.from_table(first), offsets)
        y = b(ops.Gather(axis), b.bare(x), places)
    return b.marked(y, b.extents(x) | {axis: counts}, b.lengths.zeroed.get(x, set()) - {axis})


def _from_front(b: VaryingBuilder, indices: Value, table: Value, axis: int) -> Value:
    """Bare indices that are safe in their own padding, and never count from the end of the table's."""
    if axis in b.extents(table):
        indices = b.cast(indices, INT64)
        indices = b.map(lambda i, n: np.where(i < 0, i + n, i), indices, b.extent(table, axis))
    if indices in b.lengths.tables:
        numbers, extent = b.table_of(indices), b.lengths.shape(table)[:, [axis]]
        is_inside = ((-extent <= numbers) & (numbers < extent)).all(axis=1)
        b.lengths.check(np.asarray(is_inside), "an index is out of range for some lengths of the sequence")
    return b.bare(b.filled(indices))


@_overrides("Gather")
def gather(b: VaryingBuilder, table: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = b.axis(axis, table)
    y = indexing.gather(b, b.bare(table), _from_front(b, indices, table, axis), axis=axis)
    own, listed = b.lengths.shape(table), b.lengths.shape(indices)
    if not (b.extents(table) or b.extents(indices)):
        return y
    zeroed = (
        i if i < axis else i + indices.type.rank - 1 for i in b.lengths.zeroed.get(table, ()) if i != axis
    )
    return b.marked(y, _columns(np.hstack([own[:, :axis], listed, own[:, axis + 1 :]])), zeroed)


@_overrides("GatherElements")
def gather_elements(b: VaryingBuilder, table: Value, indices: Value, *, axis: int = 0) -> Value:
    places = _from_front(b, indices, table, b.axis(axis, table))
    return b.marked(indexing.gather_elements(b, b.bare(table), places, axis=axis), b.extents(indices))


def _listed(b: VaryingBuilder, table: Value, indices: Value, batch_dims: int = 0) -> Value:
    last = indices.type.rank - 1
    if last < 0 or last in b.extents(indices) or not 0 < indices.shape[last] <= table.type.rank - batch_dims:
        raise Error(f"indices {indices.type} do not suit {table.type}")
    columns = (b.pick(indices, last, i) for i in range(indices.shape[last]))
    return b.stack([_from_front(b, x, table, batch_dims + i) for i, x in enumerate(columns)], last)


@_overrides("GatherND")
def gather_nd(b: VaryingBuilder, table: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    y = indexing.gather_nd(b, b.bare(table), _listed(b, table, indices, batch_dims), batch_dims=batch_dims)
    rest = b.lengths.shape(table)[:, batch_dims + indices.shape[-1] :]
    return b.marked(y, _columns(np.hstack([b.lengths.shape(indices)[:, :-1], rest])))


@_overrides("ScatterND")
def scatter_nd(
    b: VaryingBuilder, table: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    """The updates that are padding go to a spare row."""
    coordinates = indexing.listed_coordinates(b, table, _listed(b, table, indices))
    rows, places = indexing.flattened(b, b.bare(table), coordinates)
    count = rows.shape[0]
    places = b.bare(b.filled(b.marked(places, b.extents(indices)), number=count))
    rows = scatters.scatter_at(
        b, b.bare(b.widened_to(rows, 0, count + 1)), [places], b.bare(updates), reduction
    )
    return b.marked(b.reshape(b.slice(rows, 0, range(count)), table.shape), b.extents(table))


@_overrides("CumSum")
def running_sum(b: VaryingBuilder, x: Value, axis: Operand, *, exclusive: int = 0, reverse: int = 0) -> Value:
    terms = b.bare(b.filled(x, b.axes(axis, x.type.rank)))
    return b.marked(
        cumulative.running_sum(b, terms, axis, exclusive=exclusive, reverse=reverse), b.extents(x)
    )


@_overrides("ReduceMean")
def mean(
    b: VaryingBuilder,
    x: Value,
    axes: Operand | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    along = reductions.reduced_axes(b, x, axes, noop_with_empty_axes)
    reduced = partial(reductions.reduce_over, axes=along, keepdims=keepdims, noop_with_empty_axes=1)
    if b.extents(x).keys().isdisjoint(along):
        return reduced("ReduceMean", b, x)
    terms = b.widened(x) if is_float(x.dtype) else x
    total = reduced("ReduceSum", b, terms)
    count = reduce(partial(b, ops.Mul()), (b.extent(x, axis) for axis in along))
    return b.cast(b(ops.Div(), total, b.cast(count, total.dtype)), x.dtype)


@_overrides("If")
def if_(
    b: VaryingBuilder, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Item]:
    """Unless constants decide, both branches run, since the rows of a batch may go different ways."""
    if b.known(condition) is not None:
        return (then_branch if b.decision(condition) else else_branch).inline(b)
    pairs = zip(map(as_tensor, then_branch.inline(b)), map(as_tensor, else_branch.inline(b)), strict=True)
    results = []
    for x, y in pairs:
        if not np.array_equal(b.lengths.shape(x), b.lengths.shape(y)):
            raise Error(
                f"a run chooses between {x.type} and {y.type}, and an IPU needs static "
                "shapes; if the length decides, give a smaller max_length"
            )
        results.append(b(ops.Where(), b.reshape(condition, ()), x, y))
    return results


def group_query_attention(
    b: VaryingBuilder, inputs: Sequence[Item | None], attributes: dict[str, Any]
) -> Sequence[Item]:
    """It keeps to `seqlens_k` by itself, so it gets the whole cache, as one buffer for past and present."""
    tensors = [x and as_tensor(x) for x in inputs] + [None] * (8 - len(inputs))
    query, past, cos = tensors[0], tensors[3], tensors[7]
    if not query or query.type.rank != 3 or (past and past.type.rank != 4):
        raise Error("it takes a query of 3 axes, and a past of 4")
    new = b.lengths.shape(query)[:, 1]
    total = new + b.lengths.shape(past)[:, 2] if past else new
    if cos and cos.shape and attributes.get("do_rotary"):
        b.lengths.check(total <= cos.shape[0], f"its rotary tables have only {cos.shape[0]} positions")
    tensors = [x and b.bare(b.filled(x)) for x in tensors]
    tensors[6] = b.constant(total.max(), INT32)
    attributes = attributes | {"sliding_window_cache": 0}  # keeping older keys too changes no result
    y, *present = map(
        as_tensor, CONVERTERS["com.microsoft", "GroupQueryAttention"][0](b, tensors, attributes)
    )
    return [b.marked(y, {1: new}), *(b.marked(x, {2: total}, [2]) for x in present)]


OVERRIDES["com.microsoft", "GroupQueryAttention"] = group_query_attention
