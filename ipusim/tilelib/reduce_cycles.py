"""Cycles of reductions, after PopLibs' cycle estimators."""

import numpy as np

from ipusim.dtypes import Array, DType, device_bytes
from ipusim.target import Target
from ipusim.tile.mapping import finest_grain
from ipusim.tilelib.spread import Share, exchange_cycles


def row_cycles(target: Target, dtype: DType, rows: Array, length: Array) -> Array:
    """A worker takes whole rows. Or all share each row, and a second vertex adds up their results."""
    workers, vertex = target.workers, target.vertex["reduce_rows"]
    looping = vertex["vector"] * length * device_bytes(dtype) / target.vector_bytes
    rounds = np.ceil(rows / workers)
    whole = workers * rounds * (vertex["row"] + looping)
    shared = rows * (workers * vertex["row"] + looping)
    second = target.launch_cycles + target.reduce_setup_cycles + workers * rounds * (vertex["row"] + workers)
    return np.asarray(target.reduce_setup_cycles + np.minimum(whole, shared + second))


def column_cycles(target: Target, dtype: DType, outputs: Array, depth: Array) -> Array:
    """Of adding up `depth` contiguous rows, two vectors at a time."""
    vertex = target.vertex["reduce_columns"]
    rounds = np.ceil(outputs * device_bytes(dtype) / (2 * target.vector_bytes * target.workers))
    return np.asarray(target.workers * (vertex["setup"] + rounds * (vertex["term"] * depth + vertex["pair"])))


def cast_cycles(target: Target, elements: Array) -> Array:
    """What is left of a reduction of one term."""
    looping = np.ceil(2 * target.vertex["cast"]["float"] * elements / (target.vector_bytes * target.workers))
    return np.asarray(
        target.supervisor_cycles + target.workers * (target.vertex["map_setup"]["cast"] + looping)
    )


def vertex_cycles(target: Target, dtype: DType, outputs: Array, depth: Array, along_rows: bool) -> Array:
    if along_rows:
        return row_cycles(target, dtype, outputs, depth)
    return np.where(depth == 1, cast_cycles(target, outputs), column_cycles(target, dtype, outputs, depth))


def step_overhead(target: Target) -> int:
    """Of an exchange and a compute set, however small."""
    return int(exchange_cycles(target, np.array(0))) + target.launch_cycles


def reduction_cycles(
    target: Target, terms: DType, partials: DType, share: Share, is_scalar: bool = False
) -> Array:
    """An estimate of all the stages. The tiles that share a row also share its results."""
    rows, length, pieces, along_rows = share
    first = target.launch_cycles + vertex_cycles(target, terms, rows, length, along_rows or is_scalar)
    outputs = _outputs(partials, rows, pieces)
    gathering = np.minimum(*gathering_cycles(target, partials, outputs, pieces, rows, is_scalar))
    return np.asarray(first * ((length > 1) | (pieces == 1)) + gathering * (pieces > 1))


def gathering_cycles(
    target: Target, dtype: DType, outputs: Array, depth: Array, held: Array, is_scalar: bool = False
) -> tuple[Array, Array]:
    """Of one stage and of two, if each tile holds `held` partials and is to finish `outputs` results."""

    def stage(held: Array, outputs: Array, depth: Array, along_rows: bool) -> Array:
        shortest = target.message_cycles * target.exchange_bytes_per_cycle  # a message takes as long as these
        received = depth * np.maximum(outputs * device_bytes(dtype), shortest)
        fetching = exchange_cycles(target, np.maximum(held * device_bytes(dtype), received))
        adding = (row_cycles if along_rows else column_cycles)(target, dtype, outputs, depth)
        return np.asarray(fetching + target.launch_cycles + adding)

    groups = np.floor(np.sqrt(depth))
    between = _outputs(dtype, held, depth // groups)
    two = stage(held, between, np.ceil(depth / groups), False) + stage(between, outputs, groups, is_scalar)
    return stage(held, outputs, depth, is_scalar), two


def _outputs(dtype: DType, results: Array, tiles: Array) -> Array:
    """Of the fullest tile, when these share the results."""
    grain = finest_grain(dtype)
    return np.asarray(np.minimum(np.ceil(results / (tiles * grain)) * grain, results))
