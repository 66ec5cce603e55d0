"""Writes at indices."""

import math
from collections.abc import Sequence

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, INT64, is_float
from ipusim.errors import Error
from ipusim.ir import Op, Value
from ipusim.kernels.indexing import Combiner
from ipusim.onnx_io.converters.indexing import (
    WholeRows,
    element_coordinates,
    flattened,
    listed_coordinates,
    within_short_rows,
)
from ipusim.onnx_io.registry import OnnxBuilder, check_choice, check_shape, converts

_COMBINERS: dict[str, Combiner] = {
    "none": "replace",
    "add": "add",
    "mean": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


def _scatter(
    b: OnnxBuilder, kind: type[ops.Scatter], table: Value, indices: Value, updates: Value, reduction: str
) -> Value:
    check_choice("reduction", reduction, _COMBINERS)
    op: Op = kind(_COMBINERS[reduction])
    op = ops.ScatterAdd(0) if op == ops.Scatter("add") else op
    result = b(op, table, indices, updates)
    if reduction != "mean":
        return result
    dtype = FLOAT if is_float(table.dtype) else INT64  # the table's own element is one of the terms
    counts = b(op, b.full(table.shape, 1, dtype), indices, b.full(updates.shape, 1, dtype))
    return b.apply("divide" if is_float(dtype) else "floor_divide", result, b.cast(counts, table.dtype))


def scatter_at(
    b: OnnxBuilder, table: Value, coordinates: Sequence[Value], updates: Value, reduction: str = "none"
) -> Value:
    return b.reshape(
        _scatter(b, ops.Scatter, *flattened(b, table, coordinates), updates, reduction), table.shape
    )


@converts("Scatter", "ScatterElements")
def scatter_elements(
    b: OnnxBuilder, table: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    check_shape(updates, indices.shape)
    if whole := WholeRows.of(b, table, indices, axis := b.axis(axis, table)):
        table, updates = (b.transpose(x, whole.order) for x in (table, updates))
        return whole.restored(b, scatter_at(b, table, whole.coordinates, updates, reduction))
    if not within_short_rows(table, indices, axis):
        return scatter_at(b, table, element_coordinates(b, table, indices, axis), updates, reduction)
    table, indices, updates = (b.move_axis(x, axis, -1) for x in (table, indices, updates))
    return b.move_axis(_scatter(b, ops.ScatterInRows, table, indices, updates, reduction), -1, axis)


@converts("ScatterND")
def scatter_nd(
    b: OnnxBuilder, table: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    if indices.shape[-1:] == (0,):  # no coordinates, so each update is the whole table
        whole = b.reshape(table, (1, *table.shape))
        result = scatter_at(b, whole, [b.full(indices.shape[:-1], 0, INT64)], updates, reduction)
        return b.reshape(result, table.shape)
    return scatter_at(b, table, listed_coordinates(b, table, indices), updates, reduction)


@converts("TensorScatter")
def tensor_scatter(
    b: OnnxBuilder,
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    check_choice("mode", mode, ("linear", "circular"))
    if not (axis := b.axis(axis, cache)) or update.type.rank != cache.type.rank:
        raise Error(f"{update.type} cannot be written along axis {axis} of {cache.type}")
    cache, update = b.move_axis(cache, axis, 1), b.move_axis(update, axis, 1)
    (batch, length), times = cache.shape[:2], b.positions(update.shape[:2], 1)
    if write_indices:
        times = b(ops.Add(), times, b.reshape(b.cast(write_indices, INT64), (batch, 1)))
    times = b.map(lambda t: t % length, times) if mode == "circular" else b(ops.CheckIndices(length), times)
    return b.move_axis(scatter_at(b, cache, [b.positions(cache.shape[:2], 0), times], update), 1, axis)


@converts("MaxUnpool")
def max_unpool(
    b: OnnxBuilder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    check_shape(indices, x.shape)
    rank = x.type.rank - 2
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    if not rank == len(kernel_shape) == len(strides) == len(pads) / 2:
        raise Error(f"the kernel, strides and pads must cover the spatial axes of {x.type}")
    field = (np.array(x.shape[2:]) - 1) * strides + kernel_shape - pads[:rank] - pads[rank:]
    shape = b.ints(output_shape) if output_shape else [*x.shape[:2], *field.tolist()]
    return b.reshape(b(ops.Scatter(), b.full([math.prod(shape)], 0, x.dtype), indices, x), shape)
