"""Cycles of reductions, after PopLibs' cycle estimators."""

import numpy as np

from ipusim.dtypes import Array, DType, device_bytes
from ipusim.target import Target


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


def step_overhead(target: Target) -> int:
    """Of an exchange and a compute set, however small."""
    latency = target.exchange_latency_cycles + target.exchange_turnaround_cycles
    return target.sync_cycles + latency + target.launch_cycles


def gathering_cycles(
    target: Target, dtype: DType, outputs: Array, depth: Array, held: Array
) -> tuple[Array, Array]:
    """Of one stage and of two, if each tile holds `held` partials and is to finish `outputs` results."""

    def stage(outputs: Array, depth: Array) -> Array:
        fetching = outputs * depth * device_bytes(dtype) / target.exchange_bytes_per_cycle
        return np.asarray(step_overhead(target) + fetching + column_cycles(target, dtype, outputs, depth))

    root = np.ceil(np.sqrt(depth))
    return stage(outputs, depth), stage(np.ceil(held / root), root) + stage(outputs, root)
