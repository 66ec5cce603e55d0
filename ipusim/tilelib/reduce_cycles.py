"""Cycles of reductions, after PopLibs' cycle estimators."""

import numpy as np

from ipusim.dtypes import Array, DType, device_bytes
from ipusim.target import Target

_ROW_WORKER_CYCLES = 49  # for a result, its one region and its accumulator


def row_cycles(target: Target, dtype: DType, rows: Array, length: Array) -> Array:
    """A worker takes whole rows. Or all share each row, and a second vertex adds up their results."""
    workers = target.workers
    per_element = 2 * device_bytes(dtype) / target.vector_bytes  # a float takes a cycle, in Jia et al.
    rounds = np.ceil(rows / workers)
    whole = workers * rounds * (_ROW_WORKER_CYCLES + length * per_element)
    shared = rows * (workers * _ROW_WORKER_CYCLES + length * per_element)
    second = (
        target.launch_cycles + target.reduce_setup_cycles + workers * rounds * (_ROW_WORKER_CYCLES + workers)
    )
    return np.asarray(target.reduce_setup_cycles + np.minimum(whole, shared + second))


def column_cycles(target: Target, dtype: DType, outputs: Array, depth: Array) -> Array:
    """Of adding up `depth` contiguous rows, two vectors at a time."""
    rounds = np.ceil(outputs * device_bytes(dtype) / (2 * target.vector_bytes * target.workers))
    return np.asarray(target.workers * (32 + rounds * (2 * depth + 7)))


def cast_cycles(target: Target, elements: Array) -> Array:
    """What is left of a reduction of one term."""
    return np.asarray(
        12 + target.workers * (37 + np.ceil(4 * elements / (target.vector_bytes * target.workers)))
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
