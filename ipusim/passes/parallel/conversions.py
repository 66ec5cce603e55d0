"""The nodes that change how a value is shared."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT32, resized
from ipusim.ir import Builder, Value
from ipusim.ops.elementwise import mapped
from ipusim.ops.views import reshaped
from ipusim.passes.parallel.division import Division


def gathered(b: Builder, part: Value, division: Division) -> Value:
    """The whole, on every shard."""

    def join(x: Value, axis: int, copies: int) -> Value:
        every = b(ops.ShardAllGather(division.shards, axis), x)
        return _sliced(b, every, axis, range(0, division.units, copies))

    if _is_even(division):
        return b(ops.ShardAllGather(division.shards, division.axis), part)
    return _by_units(b, part, division, lambda _: division.own_units, join)


def own_part(b: Builder, whole: Value, division: Division) -> Value:
    """This shard's part of a value that every shard has whole. Nothing crosses a link."""

    def pick(x: Value, axis: int, copies: int) -> Value:
        if copies > 1:
            units = [_sliced(b, x, axis, range(unit, unit + 1)) for unit in range(x.shape[axis])]
            x = b(ops.Concat(axis), *(unit for unit in units for _ in range(copies)))
        if division.padding:
            last = _sliced(b, x, axis, range(division.units - 1, division.units))
            padding = b(ops.Broadcast(resized(x.shape, axis, division.padding)), last)
            x = b(ops.Concat(axis), x, padding)
        return b(ops.ShardSlice(division.shards, axis), x)

    if _is_alike_along(whole, division.axis):
        return _sliced(b, whole, division.axis, range(division.local(whole.shape[division.axis])))
    if _is_even(division):
        return b(ops.ShardSlice(division.shards, division.axis), whole)
    return _by_units(b, whole, division, lambda copies: division.units // copies, pick)


def without_padding(b: Builder, part: Value, division: Division, neutral: float = 0) -> Value:
    """The part, with its padding set to a number that changes no sum or maximum."""
    holders = division.holders().reshape(-1, *[1] * (part.type.rank - 1 - division.axis))
    is_real = b(ops.Less(), b(ops.ShardIndex()), b.constant(holders, INT32))
    return b(ops.Where(), is_real, part, neutral)


def as_term(b: Builder, whole: Value) -> Value:
    """The value on the first shard and zeros on the others, so that their sum is the value."""
    return mapped(b, lambda x, shard: np.where(shard == 0, x, 0), whole, b(ops.ShardIndex()))


def own_places(b: Builder, indices: Value, division: Division) -> Value:
    """Where on this shard these indices of the whole are, or -1."""

    def place(index: Any, shard: Any) -> Any:
        index = index.astype(INT32)
        found: Any = -1
        for start, stop in pairwise(accumulate(division.segments, initial=0)):
            within = index - (start + shard * division.local(stop - start))
            is_here = (within >= 0) & (within < division.local(stop - start)) & (index < stop)
            found = np.where(is_here, within + division.local(start), found)
        return found

    return mapped(b, place, indices, b(ops.ShardIndex()))


def _is_even(division: Division) -> bool:
    return len(division.segments) == 1 and not division.padding and not division.copies


def _by_units(
    b: Builder,
    x: Value,
    division: Division,
    units_given: Callable[[int], int],
    convert: Callable[[Value, int, int], Value],
) -> Value:
    """Convert each run of equal segments, seen with its units along an axis of their own.

    Both functions are given the run's copies.
    """
    axis, parts, start = division.axis, [], 0
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    for count, width, copies in division.runs():
        units = units_given(copies)
        run = _sliced(b, x, axis, range(start, start := start + count * units * width))
        done = convert(b(ops.Reshape((*before, count, units, width, *after)), run), axis + 1, copies)
        parts.append(reshaped(b, done, (*before, count * done.shape[axis + 1] * width, *after)))
    return b(ops.Concat(axis), *parts) if parts[1:] else parts[0]


def _sliced(b: Builder, x: Value, axis: int, kept: range) -> Value:
    return x if len(kept) == x.shape[axis] else b(ops.Slice.along(x.shape, axis, kept), x)


def _is_alike_along(x: Value, axis: int) -> bool:
    if not (x.producer and isinstance(x.producer.op, ops.Broadcast)):
        return False
    [source] = x.producer.inputs
    return (*[1] * (x.type.rank - source.type.rank), *source.shape)[axis] == 1
