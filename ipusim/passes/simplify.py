"""Remove the needless nodes that exporters leave, and merge nodes that compute the same."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from ipusim import ops
from ipusim.dtypes import BOOL, is_float
from ipusim.ir import Builder, Graph, Node, Role, Value
from ipusim.ops.rules import broadcast
from ipusim.passes.fold import SMALL, folded, is_pure
from ipusim.passes.large_operands import is_weight, scale_small_operand, share_repeated_heads
from ipusim.passes.matching import both_orders, maker, operands_of, sole_maker
from ipusim.passes.rewrite import Pattern, pattern, rewrite


def simplify(graph: Graph) -> None:
    rewrite(graph, map(on_pure_nodes, _PATTERNS))


def on_pure_nodes(inner: Pattern) -> Pattern:
    """The pattern, kept away from updates and ordering constraints."""

    def apply(b: Builder, node: Node) -> Value | None:
        result = inner.apply(b, node) if is_pure(node) else None
        assert result is None or isinstance(result, Value)
        return result

    return replace(inner, apply=apply)


def _filler(x: Value) -> float | None:
    """The number in every element. Weights are not inspected: cost must not depend on their values."""
    if is_float(x.dtype) or x.type.size > SMALL:
        return x.scalar()
    array = x.known()
    return (
        array.flat[0].item() if array is not None and array.size and np.all(array == array.flat[0]) else None
    )


def _in_place_of(b: Builder, node: Node, x: Value) -> Value | None:
    """x, as the result of a node that only copies it. A copy of a variable is a snapshot, and stays."""
    if x.role is Role.VARIABLE:
        return None
    return x if x.shape == node.output.shape else b(ops.Broadcast(node.output.shape), x)


def _is_random(node: Node) -> bool:
    assert isinstance(node.op, ops.Elementwise)
    return any(each.op == "uniform" for each in node.op.expression([x.dtype for x in node.inputs]).nodes())


@pattern(ops.View, name="DropIdleView")
def drop_idle_view(b: Builder, node: Node) -> Value | None:
    x, y = node.inputs[0], node.output
    match node.op:
        case ops.Identity() | ops.Reshape() | ops.Broadcast() if x.shape == y.shape:
            return x
        case ops.Slice(ranges) if ranges == tuple(map(range, x.shape)):
            return x
        case ops.Concat():
            parts = [part for part in node.inputs if part.type.size]
            return parts[0] if len(parts) == 1 else None
        case ops.Transpose(perm):
            moved = [axis for axis in perm if x.shape[axis] != 1]
            return b(ops.Reshape(y.shape), x) if moved == sorted(moved) else None
    return None


@pattern(ops.Reshape, ops.Transpose, ops.Slice, ops.Broadcast, name="MergeViews")
def merge_views(b: Builder, node: Node) -> Value | None:
    if not (inner := maker(node.inputs[0], ops.View, node)):
        return None
    x = inner.inputs[0]
    match inner.op, node.op:
        case (ops.Reshape(), ops.Reshape()) | (ops.Broadcast(), ops.Broadcast()):
            return b(node.op, x)
        case ops.Transpose(first), ops.Transpose(second):
            return b(ops.Transpose(tuple(first[axis] for axis in second)), x)
        case ops.Slice(first_ranges), ops.Slice() as outer:
            return b(ops.Slice(tuple(r[i] for r, i in zip(first_ranges, outer.index, strict=True))), x)
        case ops.Broadcast(), _ if not x.shape:
            return b(ops.Broadcast(node.output.shape), x)
    return None


@pattern(ops.Reshape, name="TransposeWithoutFlattening")
def transpose_without_flattening(b: Builder, node: Node) -> Value | None:
    """PyTorch flattens the batch axes just to swap the last two."""
    transpose = maker(node.inputs[0], ops.Transpose, node)
    flatten = maker(transpose.inputs[0], ops.Reshape, node) if transpose else None
    if not transpose or not flatten or transpose.op != ops.Transpose((0, 2, 1)):
        return None
    x = flatten.inputs[0]
    batch, matrix = x.shape[:-2], x.shape[-2:]
    if flatten.output.shape[1:] != matrix or node.output.shape != batch + matrix[::-1]:
        return None
    return b(ops.Transpose.last_two(x.type.rank), x)


@pattern(ops.Reshape, name="AddBiasAfterReshape")
def add_bias_after_reshape(b: Builder, node: Node) -> Value | None:
    """A Gemm of flattened rows leaves a reshape between its bias and the ops it could fuse with."""
    add = sole_maker(b.graph, node.inputs[0], ops.Add, node)
    if not add or not maker(add.inputs[0], ops.MatMul, node):
        return None
    product, bias = add.inputs
    if not bias.shape == product.shape[-1:] == node.output.shape[-1:]:
        return None
    return b.like(add)(ops.Add(), b(node.op, product), bias)


@pattern(ops.Elementwise, name="ComputeBeforeBroadcast")
def compute_before_broadcast(b: Builder, node: Node) -> Value | None:
    """Element-wise ops broadcast by themselves, and need not repeat their work for each copy."""
    operands = [inner.inputs[0] if (inner := maker(x, ops.Broadcast, node)) else x for x in node.inputs]
    if operands == node.inputs or _is_random(node):
        return None
    if all(x.scalar() is not None for x in operands):  # folded at once, so that other patterns see the number
        y = folded(b.graph, f"{node.output.name}'", node.op, *operands)
    else:
        y = b(node.op, *operands)
    return y if y.shape == node.output.shape else b(ops.Broadcast(node.output.shape), y)


@pattern(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Pow, name="DropNeutralOperand")
def drop_neutral_operand(b: Builder, node: Node) -> Value | None:
    neutral = 0 if isinstance(node.op, ops.Add | ops.Sub) else 1
    for x, other in both_orders(node):
        if _filler(other) == neutral:
            return _in_place_of(b, node, x)
        if not isinstance(node.op, ops.Add | ops.Mul):
            break
    return None


@pattern(ops.Where, ops.Map, name="DropSettledChoice")
def drop_settled_choice(b: Builder, node: Node) -> Value | None:
    """A `where` with a known condition, `x and true`, and `x or false`."""
    match node.op:
        case ops.Where() if (condition := _filler(node.inputs[0])) is not None:
            return _in_place_of(b, node, node.inputs[1 if condition else 2])
        case ops.Map(body) if body.dtype == BOOL:
            for function, neutral in ((np.bitwise_and, True), (np.bitwise_or, False)):
                operands = operands_of(function, node.output) or []
                for x, other in zip(operands, reversed(operands), strict=True):
                    if _filler(other) == neutral:
                        return _in_place_of(b, node, x)
    return None


@pattern(ops.Pow, ops.Mul, name="ExpandPower")
def expand_power(b: Builder, node: Node) -> Value | None:
    """A general power takes a logarithm and an exponential."""
    x, y = node.inputs
    if isinstance(node.op, ops.Mul):
        return b(ops.Square(), x) if x is y else None
    if x.shape == node.output.shape and y.scalar() in (2, 3):
        square = b(ops.Square(), x)
        return square if y.scalar() == 2 else b(ops.Mul(), square, x)
    return None


@pattern(ops.Mul, name="NegateSmallerFactor")
def negate_smaller_factor(b: Builder, node: Node) -> Value | None:
    """A rotary embedding negates half of each head. Its sines, which all layers share, can be instead."""
    for x, table in both_orders(node):
        concat = sole_maker(b.graph, x, ops.Concat, node)
        if not concat or concat.op != ops.Concat(x.type.rank - 1) or table.shape[-1:] != x.shape[-1:]:
            continue
        negations = [sole_maker(b.graph, part, ops.Neg, node) for part in concat.inputs]
        if not any(negations) or table.type.size >= x.type.size or is_weight(table):
            continue
        parts, factors, start, axis = [], [], 0, table.type.rank - 1
        for part, negation in zip(concat.inputs, negations, strict=True):
            factor = b(
                ops.Slice.along(table.shape, axis, range(start, start := start + part.shape[-1])), table
            )
            parts.append(negation.inputs[0] if negation else part)
            factors.append(b(ops.Neg(), factor) if negation else factor)
        return b(node.op, b.like(concat)(concat.op, *parts), b(ops.Concat(axis), *factors))
    return None


@pattern(ops.Cast, name="MergeCasts")
def merge_casts(b: Builder, node: Node) -> Value | None:
    x = node.inputs[0]
    if x.dtype == node.output.dtype:
        return _in_place_of(b, node, x)
    inner = maker(x, ops.Cast, node)
    if inner and _holds_every_value(x, inner.inputs[0]):
        return b(node.op, inner.inputs[0])
    return None


def _holds_every_value(wide: Value, narrow: Value) -> bool:
    if narrow.dtype == BOOL:
        return True
    # NumPy calls int64 to double safe, though it rounds; and floats wrap differently when cast to integers.
    alike = is_float(wide.dtype) == is_float(narrow.dtype)
    return alike and bool(np.can_cast(narrow.dtype, wide.dtype, "safe"))


@pattern(ops.Reduce, name="DropIdleReduction")
def drop_idle_reduction(b: Builder, node: Node) -> Value | None:
    x = node.inputs[0]
    return _in_place_of(b, node, x) if x.shape == node.output.shape and x.type.size else None


@pattern(ops.Mul, ops.Add, name="FoldIntoConv")
def fold_into_conv(b: Builder, node: Node) -> Value | None:
    """Move a constant scale or shift of the channels, as from batch norm, into the weights and the bias."""
    for y, operand in both_orders(node):
        if not _is_per_channel(operand, y):
            continue
        bias = None
        if add := sole_maker(b.graph, y, ops.Add, node):
            y, bias = add.inputs
        conv = sole_maker(b.graph, y, ops.Conv, node)
        if not conv or (bias and not _is_per_channel(bias, y)):
            continue
        if bias:
            bias = folded(b.graph, f"{bias.name}'", node.op, bias, operand)
        if isinstance(node.op, ops.Add):
            return b(ops.Add(), y, bias) if bias else None
        x, w = conv.inputs
        if w.role is Role.CONSTANT and len(w.consumers) == 1 and w.dtype == y.dtype:
            per_filter = ops.Reshape((operand.type.size, *[1] * (w.type.rank - 1)))
            w = folded(b.graph, f"{w.name}'", ops.Mul(), w, folded(b.graph, "scale", per_filter, operand))
            y = b.like(conv)(conv.op, x, w)
            return b(ops.Add(), y, bias) if bias else y
    return None


@pattern(ops.Conv, name="PadInConv")
def pad_in_conv(b: Builder, node: Node) -> Value | None:
    """Zeros that were joined to a spatial axis become the convolution's own padding."""
    (x, w), op = node.inputs, node.op
    concat = sole_maker(b.graph, x, ops.Concat, node)
    assert isinstance(op, ops.Conv)
    if not concat or op.input_dilations:
        return None
    assert isinstance(concat.op, ops.Concat)
    axis, parts = concat.op.axis, concat.inputs
    kept = [index for index, part in enumerate(parts) if not _is_zeros(part)]
    if axis < 2 or len(kept) != 1:
        return None
    pads, (low, high), extents = list(op.pads), op.pads[axis - 2], [part.shape[axis] for part in parts]
    pads[axis - 2] = low + sum(extents[: kept[0]]), high + sum(extents[kept[0] + 1 :])
    return b(replace(op, pads=tuple(pads)), parts[kept[0]], w)


def _is_zeros(x: Value) -> bool:
    """A fill, whether or not it has been folded."""
    if x.producer and isinstance(x.producer.op, ops.Broadcast):
        x = x.producer.inputs[0]
    array = x.known() if x.type.size <= SMALL else None
    return array is not None and not array.any()


def _is_per_channel(x: Value, y: Value) -> bool:
    if x.role is not Role.CONSTANT or y.type.rank < 3 or x.type.rank > y.type.rank:
        return False
    channels = (1, y.shape[1], *[1] * (y.type.rank - 2))
    return broadcast(x.shape, channels) == channels


_PATTERNS = (
    drop_idle_view,
    merge_views,
    transpose_without_flattening,
    add_bias_after_reshape,
    compute_before_broadcast,
    drop_neutral_operand,
    drop_settled_choice,
    expand_power,
    negate_smaller_factor,
    merge_casts,
    drop_idle_reduction,
    fold_into_conv,
    pad_in_conv,
    scale_small_operand,
    share_repeated_heads,
)


def merge_common_subexpressions(graph: Graph) -> None:
    """Of nodes that compute the same in the same place, keep the first."""
    first_of: dict[Hashable, Node] = {}
    merged: dict[Node, list[str]] = {}
    for node in graph.sorted():
        if not is_pure(node):
            continue
        first = first_of.setdefault((node.op, node.settings, *map(_identity, node.inputs)), node)
        if first is not node:
            merged.setdefault(first, list(first.origin.sources)).extend(node.origin.sources)
            for old, new in zip(node.outputs, first.outputs, strict=True):
                graph.replace(old, new)
            graph.erase(node)
    for node, sources in merged.items():
        node.origin = replace(node.origin, sources=tuple(dict.fromkeys(sources)))


def _identity(x: Value) -> Hashable:
    """Exporters repeat numbers and index tables, so those count by their contents. Weights do not."""
    array = x.known() if x.type.size <= (1 if is_float(x.dtype) else SMALL) else None
    return x if array is None else (x.type, array.tobytes())
