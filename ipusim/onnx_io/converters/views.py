"""Operators that rearrange, cut, repeat and pad. All become views."""

import math
from collections.abc import Collection, Iterator
from itertools import accumulate, pairwise
from typing import Any

from ipusim import ops
from ipusim.dtypes import resized
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.registry import Item, OnnxBuilder, Operand, check_choice, converts
from ipusim.ops.rules import broadcast


@converts("Identity", containers=True)
def identity(b: OnnxBuilder, x: Item) -> Item:
    return x


@converts("Reshape")
def reshape(b: OnnxBuilder, x: Value, shape: Operand, *, allowzero: int = 0) -> Value:
    extents = b.ints(shape)
    if not allowzero:
        extents = [x.shape[i] if n == 0 and i < x.type.rank else n for i, n in enumerate(extents)]
    if extents.count(-1) == 1 and (rest := -math.prod(extents)) > 0 and x.type.size % rest == 0:
        extents[extents.index(-1)] = x.type.size // rest
    return b.reshape(x, extents)


@converts("Flatten")
def flatten(b: OnnxBuilder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.type.rank else b.axis(axis, x)
    return b.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze(b: OnnxBuilder, x: Value, axes: Operand | None = None) -> Value:
    if axes is None:
        return b.reshape(x, (n for n in x.shape if n != 1))
    dropped = b.axes(axes, x.type.rank)
    return b.reshape(x, (n for axis, n in enumerate(x.shape) if axis not in dropped))


@converts("Unsqueeze")
def unsqueeze(b: OnnxBuilder, x: Value, axes: Operand) -> Value:
    shape = list(x.shape)
    for axis in sorted(b.axes(axes, x.type.rank + len(b.ints(axes)))):
        shape.insert(axis, 1)
    return b.reshape(x, shape)


@converts("Transpose")
def transpose(b: OnnxBuilder, x: Value, *, perm: list[int] | None = None) -> Value:
    return b(ops.Transpose(tuple(reversed(range(x.type.rank)) if perm is None else perm)), x)


@converts("Concat")
def concat(b: OnnxBuilder, first: Value, *rest: Value, axis: int) -> Value:
    return b(ops.Concat(b.axis(axis, first)), first, *rest)


@converts("Split")
def split(
    b: OnnxBuilder, x: Value, split: Operand | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis, count = b.axis(axis, x), len(b.wanted)
    extent = x.shape[axis]
    if not count:
        raise Error("it has no outputs")
    if split is None:
        ends = [min(extent, (part + 1) * -(-extent // count)) for part in range(count)]
    else:
        ends = list(accumulate(b.ints(split)))
    if len(ends) != (num_outputs or count) or ends[-1:] != [extent] or [0, *ends] != sorted([0, *ends]):
        raise Error(f"cannot split axis {axis} of {x.type} at {ends} into {count} outputs")
    return [b.slice(x, axis, range(start, end)) for start, end in pairwise([0, *ends])]


@converts("Slice")
def slice_(
    b: OnnxBuilder,
    x: Value,
    starts: Operand,
    ends: Operand,
    axes: Operand | None = None,
    steps: Value | None = None,
) -> Value:
    ranges = [range(extent) for extent in x.shape]
    for axis, first, last, step in slices_by_axis(b, x, b.ints(starts), b.ints(ends), axes, steps):
        first = max(first, -x.shape[axis])  # unlike Python, ONNX steps backwards from 0 for a start too low
        kept = ranges[axis][first:last:step]
        ranges[axis] = kept if len(kept) > 1 else range(kept[0], kept[0] + 1) if kept else range(0)
    return b(ops.Slice(tuple(ranges)), x)


def slices_by_axis(
    b: OnnxBuilder,
    x: Value,
    firsts: Collection[Any],
    lasts: Collection[Any],
    axes: Operand | None,
    steps: Value | None,
) -> Iterator[tuple[int, Any, Any, int]]:
    """The axis, start, end and step of each cut that a Slice makes."""
    along = b.axes(range(len(firsts)) if axes is None else axes, x.type.rank)
    strides = [1] * len(firsts) if steps is None else b.ints(steps)
    if not len(firsts) == len(lasts) == len(along) == len(strides) or 0 in strides:
        raise Error("it needs a start, an end and a step other than 0 for each axis")
    return zip(along, firsts, lasts, strides, strict=True)


@converts("Expand")
def expand(b: OnnxBuilder, x: Value, shape: Value) -> Value:
    if min(extents := b.ints(shape), default=0) < 0:
        raise Error(f"{extents} is not a shape")
    return b.broadcast(x, broadcast(x.shape, tuple(extents)))


@converts("Tile")
def tile(b: OnnxBuilder, x: Value, repeats: Value) -> Value:
    counts = b.ints(repeats)
    if len(counts) != x.type.rank or min(counts, default=0) < 0:
        raise Error(f"cannot repeat {x.type} by {counts}")
    pairs = list(zip(counts, x.shape, strict=True))
    spaced = b.reshape(x, (n for extent in x.shape for n in (1, extent)))
    return b.reshape(b.broadcast(spaced, (n for pair in pairs for n in pair)), map(math.prod, pairs))


def repeat(b: OnnxBuilder, x: Value, axis: int, times: int) -> Value:
    """Each element several times over, as np.repeat does."""
    if times == 1:
        return x
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = b.broadcast(b.reshape(x, (*before, extent, 1, *after)), (*before, extent, times, *after))
    return b.reshape(copies, (*before, extent * times, *after))


@converts("Pad")
def pad(
    b: OnnxBuilder,
    x: Value,
    pads: Operand,
    value: Value | float | None = None,
    axes: Operand | None = None,
    *,
    mode: str = "constant",
) -> Value:
    check_choice("padding mode", mode, ("constant", "edge", "reflect", "wrap"))
    amounts, along = b.ints(pads), b.axes(range(x.type.rank) if axes is None else axes, x.type.rank)
    if len(amounts) != 2 * len(along):
        raise Error(f"{amounts} are not two pads for each of {len(along)} axes")
    filler = b.reshape(value, ()) if isinstance(value, Value) else b.constant(value or 0, x.dtype)
    for axis, low, high in zip(along, amounts, amounts[len(along) :], strict=False):
        if min(low, high) < 0:
            if (extent := low + x.shape[axis] + high) < 0:
                raise Error(f"cannot crop axis {axis} of {x.type} by {-low - high}")
            x = b.slice(x, axis, range(max(-low, 0), x.shape[axis] - max(-high, 0)))
            low, high = min(low, extent), min(high, extent)  # a crop may reach into the other side's padding
        if max(low, high) > 0:
            before = [_margin(b, x, axis, range(-low, 0), mode, filler)] if low > 0 else []
            beyond = range(x.shape[axis], x.shape[axis] + high)
            after = [_margin(b, x, axis, beyond, mode, filler)] if high > 0 else []
            x = b(ops.Concat(axis), *before, x, *after)
    return x


def _margin(b: OnnxBuilder, x: Value, axis: int, outside: range, mode: str, filler: Value) -> Value:
    """What padding puts at the positions `outside`, all on one side of x."""
    extent, shape = x.shape[axis], resized(x.shape, axis, len(outside))
    if mode == "constant":
        return b.broadcast(filler, shape)
    if mode == "edge" or extent <= 1:
        edge = 0 if outside.start < 0 else extent - 1
        return b.broadcast(b.slice(x, axis, range(edge, edge + 1)), shape)
    # Both other modes are periodic: x itself, or x and then its inside backwards.
    period = x if mode == "wrap" else b(ops.Concat(axis), x, b.slice(x, axis, range(extent - 2, 0, -1)))
    start = outside.start % period.shape[axis]
    if (copies := -(-(start + len(outside)) // period.shape[axis])) > 1:
        period = tile(b, period, b.constant([copies if i == axis else 1 for i in range(x.type.rank)]))
    return b.slice(period, axis, range(start, start + len(outside)))


@converts("DepthToSpace")
def depth_to_space(b: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, h, w = _image_shape(x, blocksize, mode)
    k, c = blocksize, c // blocksize**2
    if mode == "DCR":
        blocks = b.transpose(b.reshape(x, (n, k, k, c, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = b.transpose(b.reshape(x, (n, c, k, k, h, w)), (0, 1, 4, 2, 5, 3))
    return b.reshape(blocks, (n, c, h * k, w * k))


@converts("SpaceToDepth")
def space_to_depth(b: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), k = _image_shape(x, blocksize, mode), blocksize
    perm = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = b.transpose(b.reshape(x, (n, c, h // k, k, w // k, k)), perm)
    return b.reshape(blocks, (n, c * k * k, h // k, w // k))


def _image_shape(x: Value, blocksize: int, mode: str) -> tuple[int, ...]:
    check_choice("mode", mode, ("DCR", "CRD"))
    if x.type.rank != 4 or blocksize < 1:
        raise Error(f"cannot cut {x.type} into blocks of {blocksize}; it needs 4 axes")
    return x.shape
