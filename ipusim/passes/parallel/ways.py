"""The ways in which each kind of op can be divided among shards.

A way is one index of the op's loop nest, with the axis along which it runs in each operand and result.
[M, K] x [K, N] has three:

    index   left    right   result
    M       axis 0  whole   axis 0
    N       whole   axis 1  axis 1
    K       axis 1  axis 0  a partial sum

An op without a rule has none, so every shard computes all of it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias, TypeVar

from ipusim import ops
from ipusim.dtypes import Shape, is_float
from ipusim.ir import Op, Type
from ipusim.ops.loss import LabelledOp
from ipusim.ops.windows import AveragePoolGrad, MaxPoolGrad


class Port(NamedTuple):
    """How a way's index runs along an axis. Each of its steps may cover several neighbouring elements."""

    axis: int
    laps: int = 1  # it runs through its range this often, as the heads do along [batch * heads]
    window: range | None = None  # the axis has only this part of its range, as a slice has


class Way(NamedTuple):
    extent: int
    operands: tuple[Port | None, ...]  # None: each shard needs all of it
    results: tuple[Port | None, ...]  # None: each shard has one term of a sum

    @property
    def ports(self) -> tuple[Port | None, ...]:
        return *self.operands, *self.results

    @property
    def sums(self) -> bool:
        return None in self.results


Types: TypeAlias = Sequence[Type]
RuleT = TypeVar("RuleT", bound=Callable[..., Iterable[Way]])
_RULES: dict[type, Callable[..., Iterable[Way]]] = {}


def ways_of(op: Op, operands: Types, results: Types) -> list[Way]:
    """The better first. A subclass may mean something else, so only the element-wise ones inherit a rule."""
    rule = _RULES.get(ops.Elementwise if isinstance(op, ops.Elementwise | ops.Formula) else type(op))
    if rule is None or not all(x.size for x in (*operands, *results)):
        return []
    return [way for way in rule(op, operands, results) if way.extent > 1]


def aligned(operands: Types, results: Types, but: Iterable[int] = ()) -> list[Way]:
    """For tensors that broadcast together: a way along each axis, but those."""
    rank = max(x.rank for x in (*operands, *results))
    return [_along(axis - rank, operands, results) for axis in range(rank) if axis not in but]


def _along(from_end: int, operands: Types, results: Types) -> Way:
    def port(x: Type) -> Port | None:
        return Port(x.rank + from_end) if x.rank >= -from_end and x.shape[from_end] > 1 else None

    extent = max(x.shape[from_end] for x in (*operands, *results) if x.rank >= -from_end)
    return Way(extent, tuple(map(port, operands)), tuple(map(port, results)))


def _way(extent: int, operands: Iterable[int | None], *results: int | None) -> Way:
    ports = (tuple(None if axis is None else Port(axis) for axis in each) for each in (operands, results))
    return Way(extent, *ports)


def _rule(*kinds: type[Op]) -> Callable[[RuleT], RuleT]:
    def register(rule: RuleT) -> RuleT:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


@_rule(ops.Elementwise)
def _elementwise(op: ops.Elementwise | ops.Formula, operands: Types, results: Types) -> list[Way]:
    """A random number depends on its place in the whole, so a shard needs a key of its own."""
    keys = op.expression([x.dtype for x in operands]).random_keys()
    return [] if keys is None or any(operands[i].size > 1 for i in keys) else aligned(operands, results)


@_rule(ops.Identity, ops.Broadcast, ops.Bitcast, ops.CheckIndices, ops.CheckLabels, ops.Assign, ops.Snapshot)
@_rule(ops.ReplicatedAllReduce, ops.ReplicatedAllReduceInplace, ops.ReduceSum, ops.ReduceMean)
@_rule(ops.SquaredNorm, ops.LogSoftmax)
def _every_axis(op: Op, operands: Types, results: Types) -> list[Way]:
    return aligned(operands, results)


@_rule(ops.ReduceMax, ops.ReduceMin, ops.ReduceProd, ops.NormalizationGrad)
@_rule(ops.LayerNormalization, ops.RMSNormalization, ops.GroupNormalization, ops.BatchNormalization)
def _other_axes(op: ops.Reduce | ops.LayerNormalization, operands: Types, results: Types) -> list[Way]:
    return aligned(operands, results, but=op.axes)


@_rule(ops.Softmax, ops.SoftmaxGrad, ops.LogSoftmaxGrad)
def _softmax(op: ops.Softmax, operands: Types, results: Types) -> list[Way]:
    return aligned(operands, results, but=[op.axis])


@_rule(ops.GatherInRows, ops.ScatterInRows, ops.TopK)
def _rows(op: Op, operands: Types, results: Types) -> list[Way]:
    return aligned(operands, results, but=[operands[0].rank - 1])


@_rule(ops.Fft)
def _signals(op: Op, operands: Types, results: Types) -> list[Way]:
    return aligned(operands, results)[:-2]


@_rule(ops.MaxPool, ops.AveragePool, MaxPoolGrad, AveragePoolGrad)
def _pool(op: Op, operands: Types, results: Types) -> list[Way]:
    return aligned(operands, results)[:2]


@_rule(ops.Nll, ops.NllGrad, ops.SoftmaxGradDirect, ops.NlllWithSoftmaxGradDirect)
def _cross_entropy(op: LabelledOp, operands: Types, results: Types) -> Iterator[Way]:
    if op.logits or (isinstance(op, ops.Nll | ops.NllGrad) and op.log_probability):
        classes = operands[0].rank - 1
        gives = [classes if y.rank > classes else None for y in results]
        yield _way(operands[0].shape[classes], [classes, *[None] * (len(operands) - 1)], *gives)


@_rule(ops.Row)
def _row(op: ops.Row, operands: Types, results: Types) -> list[Way]:
    return [_way(extent, [axis + 1, None], axis) for axis, extent in enumerate(results[0].shape)]


@_rule(ops.Transpose)
def _transpose(op: ops.Transpose, operands: Types, results: Types) -> list[Way]:
    return [_way(results[0].shape[axis], [source], axis) for axis, source in enumerate(op.perm)]


@_rule(ops.Reshape)
def _reshape(op: ops.Reshape, operands: Types, results: Types) -> Iterator[Way]:
    """An axis spans the strides from its own to its outer neighbour's. A way is what two such spans share."""
    for source, (outer, inner) in enumerate(_spans(operands[0].shape)):
        for axis, (new_outer, new_inner) in enumerate(_spans(op.shape)):
            high, low = math.gcd(outer, new_outer), math.lcm(inner, new_inner)
            if high % low == 0:
                yield Way(high // low, (Port(source, outer // high),), (Port(axis, new_outer // high),))


def _spans(shape: Shape) -> Iterable[tuple[int, int]]:
    return pairwise(math.prod(shape[axis:]) for axis in range(len(shape) + 1))


@_rule(ops.Slice)
def _slice(op: ops.Slice, operands: Types, results: Types) -> Iterator[Way]:
    for axis, (kept, extent) in enumerate(zip(op.ranges, operands[0].shape, strict=True)):
        if kept == range(extent):
            yield _way(extent, [axis], axis)
        elif kept.step == 1 and math.gcd(extent, kept.start, kept.stop) > 1 < len(kept):
            yield Way(extent, (Port(axis),), (Port(axis, window=kept),))


@_rule(ops.Concat)
def _concat(op: ops.Concat, operands: Types, results: Types) -> Iterator[Way]:
    yield from aligned(operands, results, but=[op.axis])
    edges = list(accumulate((x.shape[op.axis] for x in operands), initial=0))
    if math.gcd(*edges) > 1:
        parts = tuple(Port(op.axis, window=range(*ends)) for ends in pairwise(edges))
        yield Way(edges[-1], parts, (Port(op.axis),))


@_rule(ops.MatMul)
def _matmul(op: ops.MatMul, operands: Types, results: Types) -> Iterator[Way]:
    (left, right), [y] = operands, results
    yield from aligned(operands, results)[:-2]
    yield _way(y.shape[-2], [left.rank - 2, None], y.rank - 2)
    yield _way(y.shape[-1], [None, right.rank - 1], y.rank - 1)
    yield _way(left.shape[-1], [left.rank - 1, right.rank - 2], None)


@_rule(ops.QuantizedMatMul)
def _quantized_matmul(op: ops.QuantizedMatMul, operands: Types, results: Types) -> Iterator[Way]:
    """The matrix is [columns, groups, ...], and a group is never cut."""
    x, *matrix = operands
    last, (written, read) = x.rank - 1, (1, 0) if op.backward else (0, 1)
    yield _way(matrix[0].shape[written], [None, *[written] * len(matrix)], last)
    yield _way(matrix[0].shape[read], [last, *[read] * len(matrix)], None)
    yield from (_way(x.shape[axis], [axis, *[None] * len(matrix)], axis) for axis in range(last))


@_rule(ops.Conv)
def _conv(op: ops.Conv, operands: Types, results: Types) -> Iterator[Way]:
    x, w = operands
    yield _way(x.shape[0], [0, None], 0)
    if op.groups > 1:
        yield _way(op.groups, [1, 0], 1)
    else:
        yield _way(w.shape[0], [None, 0], 1)
        yield _way(w.shape[1], [1, 1], None)


@_rule(ops.Gather)
def _gather(op: ops.Gather, operands: Types, results: Types) -> Iterator[Way]:
    """A shard that has only some of the rows gives zeros for the others."""
    table, indices = operands
    if table.dtype.itemsize > 1 if is_float(table.dtype) else table.dtype.kind != "b":
        yield _way(table.shape[op.axis], [op.axis, None], None)
    for axis, there in _beside_rows(table, indices, op.axis):
        yield _way(table.shape[axis], [axis, None], there)
    yield from (_way(extent, [None, axis], op.axis + axis) for axis, extent in enumerate(indices.shape))


@_rule(ops.ScatterAdd, ops.Scatter)
def _scatter(op: ops.ScatterAdd | ops.Scatter, operands: Types, results: Types) -> Iterator[Way]:
    table, indices, _ = operands
    rows = op.axis if isinstance(op, ops.ScatterAdd) else 0
    for axis, there in _beside_rows(table, indices, rows):
        yield _way(table.shape[axis], [axis, None, there], axis)
    if isinstance(op, ops.ScatterAdd):
        yield _way(table.shape[rows], [rows, None, None], rows)


def _beside_rows(table: Type, indices: Type, rows: int) -> list[tuple[int, int]]:
    """The table's other axes, each with its place in what a look-up gives."""
    return [(axis, axis + (axis > rows) * (indices.rank - 1)) for axis in range(table.rank) if axis != rows]
